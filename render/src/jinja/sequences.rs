//! Indexing and slicing, and the filters that work on collections.

use std::cmp::Ordering;

use minijinja::machinery::ast::BinOpKind;

use super::arguments::{Arguments, flag, given, text_or};
use super::budget::check_size;
use super::cursor::Cursor;
use super::object::{Object, key_in};
use super::{filters, methods, operators, predicates};
use crate::error::{Result, outside};

const MAX_SORTED_LISTS: usize = 4096;
const MAX_IN_SETS: usize = 8192;

/// For work that compares each item with every other.
fn check_pairwise(count: usize, most: usize) -> Result<()> {
    if count > most { outside(format!("this filter on more than {most} items")) } else { Ok(()) }
}

/// `holder[key]`.
pub(super) fn item(holder: &Object, key: &Object) -> Result<Object> {
    let at = |index: i128, len: usize| {
        usize::try_from(if index < 0 { index + len as i128 } else { index }).ok()
    };
    let found = match (holder, key) {
        (Object::Dict(entries) | Object::Namespace(entries), _) => {
            let entries = entries.borrow();
            entries.get(&key_in(&entries, key.as_key()?)).cloned()
        }
        (Object::List(items), Object::Int(index)) => {
            at(*index, holder.len()?).and_then(|index| items.borrow().get(index).cloned())
        }
        (Object::Tuple(items), Object::Int(index)) => {
            at(*index, items.len()).and_then(|index| items.get(index).cloned())
        }
        (Object::Text(text), Object::Int(index)) => at(*index, holder.len()?)
            .and_then(|index| text.chars().nth(index))
            .map(|c| c.to_string().into()),
        (Object::None | Object::Text(_) | Object::List(_) | Object::Tuple(_), Object::Text(_)) => {
            None
        }
        _ => return holder.refuse("a lookup"),
    };
    match (found, key) {
        (Some(found), _) => Ok(found),
        (None, Object::Text(name)) if methods::exists(holder, name) => {
            outside(format!("the attribute `{name}`, other than to call it"))
        }
        (None, _) => Ok(Object::Undefined(format!("the key or index `{}`", key.to_text()?).into())),
    }
}

pub(super) fn stride(start: i128, stop: i128, step: i128) -> impl Iterator<Item = i128> {
    std::iter::successors(Some(start), move |at| at.checked_add(step))
        .take_while(move |at| if step > 0 { *at < stop } else { *at > stop })
}

pub(super) fn slice(
    subject: &Object,
    start: Option<i128>,
    stop: Option<i128>,
    step: i128,
) -> Result<Object> {
    if step == 0 || !matches!(subject, Object::Text(_) | Object::List(_) | Object::Tuple(_)) {
        return subject.refuse("this slice");
    }
    let items = subject.items()?;
    let len = items.len() as i128;
    let (first, last) = if step > 0 { (0, len) } else { (len - 1, -1) };
    let clamp = |bound: i128| {
        if bound < 0 { bound + len } else { bound }.clamp(first.min(last), first.max(last))
    };
    let picked = stride(start.map_or(first, clamp), stop.map_or(last, clamp), step)
        .map(|index| items[index as usize].clone());
    match subject {
        Object::Text(_) => join(&picked.collect::<Vec<_>>(), ""),
        Object::Tuple(_) => Ok(Object::Tuple(picked.collect())),
        _ => Ok(Object::list(picked)),
    }
}

pub(super) fn join(items: &[Object], separator: &str) -> Result<Object> {
    let texts = items.iter().map(Object::to_text).collect::<Result<Vec<_>>>()?;
    check_size(texts.iter().map(|text| text.len() + separator.len()).sum())?;
    Ok(texts.join(separator).into())
}

/// A stable sort. Jinja's filters ignore case unless told not to; Python's `sort` does not.
pub(super) fn sorted(
    items: Vec<Object>,
    key: impl Fn(&Object) -> Result<Object>,
    exact_case: bool,
    reverse: bool,
) -> Result<Vec<Object>> {
    let fold = |key: Object| {
        if let (Object::Text(text), false) = (&key, exact_case) {
            text.to_lowercase().into()
        } else {
            key
        }
    };
    let mut keyed =
        items.into_iter().map(|item| Ok((fold(key(&item)?), item))).collect::<Result<Vec<_>>>()?;
    // Sorting needs an order that cannot fail, so each key must be comparable with every other.
    let is_flat = |key: &Object| !matches!(key, Object::List(_) | Object::Tuple(_));
    let fraction = keyed.iter().map(|(key, _)| key).find(|key| matches!(key, Object::Float(_)));
    for (index, (key, _)) in keyed.iter().enumerate() {
        fraction.map(|fraction| operators::compare(key, fraction)).transpose()?;
        let others = &keyed[..if is_flat(key) { index.min(1) } else { index }];
        check_pairwise(others.len(), MAX_SORTED_LISTS)?;
        others.iter().try_for_each(|(other, _)| operators::compare(key, other).map(drop))?;
    }
    let order = |a: &Object, b: &Object| operators::compare(a, b).unwrap_or(Ordering::Equal);
    keyed.sort_by(|(a, _), (b, _)| if reverse { order(b, a) } else { order(a, b) });
    Ok(keyed.into_iter().map(|(_, item)| item).collect())
}

/// Follows a filter's `attribute`, such as `address.0`.
fn attribute(subject: &Object, path: Option<&Object>) -> Result<Object> {
    let Some(path) = path else { return Ok(subject.clone()) };
    let step = |here: Object, step: &str| {
        item(&here, &step.parse::<usize>().map_or_else(|_| step.into(), Object::from))
    };
    path.to_text()?.split('.').try_fold(subject.clone(), step)
}

fn attributes(input: &Object, path: Option<Object>) -> Result<Vec<Object>> {
    let path = given(path);
    input.items()?.iter().map(|item| attribute(item, path.as_ref())).collect()
}

/// What `map`, `select` or one of their kin does with each item.
#[derive(Clone)]
pub(super) enum Stage {
    Attribute { path: Option<Object>, default: Option<Object> },
    Filter(Arguments),
    Select { path: Option<Object>, test: Option<Arguments>, keeps: bool },
}

impl Stage {
    /// `None` for an item that is left out.
    pub(super) fn apply(&self, item: Object) -> Result<Option<Object>> {
        match self {
            Self::Attribute { path, default } => {
                let found = attribute(&item, path.as_ref())?;
                Ok(Some(default.clone().filter(|_| !found.is_defined()).unwrap_or(found)))
            }
            Self::Filter(arguments) => filters::apply(&item, arguments.clone()).map(Some),
            Self::Select { path, test, keeps } => {
                let subject = attribute(&item, path.as_ref())?;
                let passes = match test {
                    Some(test) => predicates::apply(&subject, test.clone())?,
                    None => subject.truth()?,
                };
                Ok((passes == *keeps).then_some(item))
            }
        }
    }
}

fn through(input: &Object, stage: Stage) -> Result<Object> {
    Cursor::over(input)?.through(stage).map(Object::stream)
}

pub(super) fn filter(input: &Object, mut arguments: Arguments) -> Result<Object> {
    let name = arguments.callee.clone();
    let missing = || Object::Undefined(format!("the {name} item of an empty list").into());
    Ok(match name.as_str() {
        "length" | "count" => arguments.none().and_then(|()| input.len())?.into(),
        "list" => Object::list(arguments.none().and_then(|()| input.items())?),
        "first" => {
            arguments.none()?;
            Cursor::over(input)?.advance()?.unwrap_or_else(missing)
        }
        "last" => arguments
            .none()
            .and_then(|()| input.len())
            .and_then(|_| input.items())?
            .pop()
            .unwrap_or_else(missing),
        "reverse" if matches!(input, Object::Text(_)) => {
            arguments.none().and_then(|()| slice(input, None, None, -1))?
        }
        "reverse" => Object::stream(arguments.none().and_then(|()| Cursor::backward_over(input))?),
        "items" if !input.is_defined() => {
            Object::stream(arguments.none().and_then(|()| Cursor::over(&Object::list([])))?)
        }
        "items" => Object::stream(Cursor::over(&methods::call(input, arguments)?)?),
        "join" => {
            let [separator, path] = arguments.optional(["d", "attribute"])?;
            join(&attributes(input, path)?, &text_or(separator, "")?)?
        }
        "sum" => {
            let [path, start] = arguments.optional(["attribute", "start"])?;
            let add = |sum: Object, item: &Object| match item {
                // Python 3.12 began to add fractions more exactly than 3.11.
                Object::Float(_) | Object::Text(_) => item.refuse("`sum`"),
                _ => operators::binary(&BinOpKind::Add, &sum, item)
                    .and_then(|sum| check_size(sum.shallow_size()).map(|()| sum)),
            };
            attributes(input, path)?.iter().try_fold(start.unwrap_or(Object::Int(0)), add)?
        }
        "sort" => {
            let [reverse, exact_case, path] =
                arguments.optional(["reverse", "case_sensitive", "attribute"])?;
            let path = given(path);
            if path.as_ref().is_some_and(|path| path.as_text().is_ok_and(|path| path.contains(',')))
            {
                return outside("`sort` by several attributes");
            }
            Object::list(sorted(
                input.items()?,
                |item| attribute(item, path.as_ref()),
                flag(exact_case)?,
                flag(reverse)?,
            )?)
        }
        "dictsort" => {
            let [exact_case, by, reverse] =
                arguments.optional(["case_sensitive", "by", "reverse"])?;
            let column = Object::Int((text_or(by, "key")? == "value").into());
            let pairs = input
                .as_dict()?
                .borrow()
                .iter()
                .map(|(key, value)| Object::pair(key, value))
                .collect();
            Object::list(sorted(
                pairs,
                |pair| item(pair, &column),
                flag(exact_case)?,
                flag(reverse)?,
            )?)
        }
        // Salt replaces Jinja's `min`, `max` and `unique` with its own, which mind the case.
        "min" | "max" => match arguments
            .none()
            .and_then(|()| sorted(input.items()?, |item| Ok(item.clone()), true, name == "max"))?
            .first()
        {
            Some(extreme) => extreme.clone(),
            None => return outside(format!("`{name}` of nothing")),
        },
        "unique" | "union" | "intersect" | "difference" => set_operation(input, arguments)?,
        "map" if arguments.positional.is_empty() => {
            let ([path], [default]) = arguments.bind(["attribute"], ["default"])?;
            let default = given(default);
            if default.is_some() && path.to_text()?.contains('.') {
                return outside("`map` with a default and a nested attribute");
            }
            through(input, Stage::Attribute { path: given(Some(path)), default })?
        }
        "map" => {
            arguments.callee = arguments.positional.remove(0).as_text()?.into();
            through(input, Stage::Filter(arguments))?
        }
        "select" | "reject" | "selectattr" | "rejectattr" => {
            let mut rest = arguments.positional.into_iter();
            let path = if name.ends_with("attr") { rest.next() } else { None };
            let test = rest.next().map(|test| test.as_text().map(String::from)).transpose()?;
            let test = test.map(|callee| Arguments {
                callee,
                positional: rest.collect(),
                named: arguments.named,
            });
            through(input, Stage::Select { path, test, keeps: name.starts_with("select") })?
        }
        _ => return outside(format!("the filter `{name}`")),
    })
}

/// Of lists only: for anything hashable Salt makes a set, whose order differs from run to run.
fn set_operation(input: &Object, arguments: Arguments) -> Result<Object> {
    let name = arguments.callee.clone();
    let list = |object: &Object| {
        if matches!(object, Object::List(_)) {
            object.items()
        } else {
            object.refuse(&format!("`{name}`"))
        }
    };
    let other = if name == "unique" {
        arguments.none().map(|()| Vec::new())?
    } else {
        list(&arguments.required(["lst2"])?[0])?
    };
    let mut items = list(input)?;
    items.extend(if name == "union" { &other[..] } else { &[] }.to_vec());
    check_pairwise(items.len() + other.len(), MAX_IN_SETS)?;
    let mut kept = Vec::new();
    for item in items {
        let is_wanted = matches!(&*name, "unique" | "union")
            || operators::position(&other, &item)?.is_some() == (name == "intersect");
        if is_wanted && operators::position(&kept, &item)?.is_none() {
            kept.push(item);
        }
    }
    Ok(Object::list(kept))
}
