//! The filters that work on collections.

use std::rc::Rc;

use minijinja::machinery::ast::BinOpKind;

use super::arguments::{Arguments, given, text_or};
use super::budget::check_size;
use super::object::{Cursor, Object, Stage};
use super::sequences::{self, Case, Direction};
use super::{lookup, methods, operators, predicates};
use crate::error::{Result, unsupported};

/// The most items that `unique`, `union`, `intersect` and `difference` take.
const MAX_SET_ITEMS: usize = 8192;

type Filter = fn(&Object, Arguments) -> Result<Object>;

/// Follows a filter's `attribute`, such as `address.0`.
fn attribute(subject: &Object, path: Option<&Object>) -> Result<Object> {
    let mut found = subject.clone();
    let Some(path) = path else { return Ok(found) };
    for step in path.to_text()?.split('.') {
        let key = match step.parse::<usize>() {
            Ok(index) => Object::from(index),
            Err(_) => Object::from(step),
        };
        found = lookup::item(&found, &key)?;
    }
    Ok(found)
}

fn attributes(input: &Object, path: Option<Object>) -> Result<Vec<Object>> {
    let path = given(path);
    input.items()?.iter().map(|item| attribute(item, path.as_ref())).collect()
}

fn generator(input: &Object, stage: Stage) -> Result<Object> {
    Cursor::over(input)?.with_stage(stage).map(Object::generator)
}

/// `apply` runs the filter that `map` names.
pub(super) fn filter(input: &Object, arguments: Arguments, apply: Filter) -> Result<Object> {
    let name = arguments.callee.clone();
    match name.as_str() {
        "length" | "count" | "list" | "first" | "last" | "reverse" | "min" | "max" => {
            arguments.none()?;
            filter_without_arguments(input, &name)
        }
        "items" if !input.is_defined() => {
            arguments.none()?;
            Cursor::over(&Object::list([])).map(Object::generator)
        }
        "items" => Cursor::over(&methods::call(input, arguments)?).map(Object::generator),
        "join" => {
            let [separator, path] = arguments.optional(["d", "attribute"])?;
            sequences::join(&attributes(input, path)?, &text_or(separator, "")?)
        }
        "sum" => sum(input, arguments),
        "sort" => sort(input, arguments),
        "dictsort" => dictsort(input, arguments),
        "unique" | "union" | "intersect" | "difference" => set_operation(input, arguments),
        "map" => map(input, arguments, apply),
        "select" | "reject" | "selectattr" | "rejectattr" => select(input, arguments),
        _ => unsupported(format!("the filter `{name}`")),
    }
}

fn filter_without_arguments(input: &Object, name: &str) -> Result<Object> {
    let missing = || Object::Undefined(format!("the {name} item of an empty list").into());
    match name {
        "length" | "count" => input.len().map(Object::from),
        "list" => input.items().map(Object::list),
        "first" => Ok(Cursor::over(input)?.advance()?.unwrap_or_else(missing)),
        "last" => {
            // Python cannot take the last item of a generator, which has no length.
            input.len()?;
            Ok(input.items()?.pop().unwrap_or_else(missing))
        }
        "reverse" if matches!(input, Object::Text(_)) => sequences::slice(input, None, None, -1),
        "reverse" => Cursor::backward_over(input).map(Object::generator),
        _ => min_or_max(input, name),
    }
}

/// Salt replaces Jinja's `min` and `max` with its own, which are case-sensitive.
fn min_or_max(input: &Object, name: &str) -> Result<Object> {
    let direction = if name == "max" { Direction::Descending } else { Direction::Ascending };
    let items = input.items()?;
    let sorted = sequences::sorted(items, |item| Ok(item.clone()), Case::Sensitive, direction)?;
    match sorted.into_iter().next() {
        Some(extreme) => Ok(extreme),
        None => unsupported(format!("`{name}` of nothing")),
    }
}

fn sum(input: &Object, arguments: Arguments) -> Result<Object> {
    let [path, start] = arguments.optional(["attribute", "start"])?;
    let mut sum = start.unwrap_or(Object::Int(0));
    for item in attributes(input, path)? {
        // Python 3.12 adds floats more exactly than 3.11, so their sum depends on the version.
        if matches!(item, Object::Float(_) | Object::Text(_)) {
            return item.refuse("`sum`");
        }
        sum = operators::binary(&BinOpKind::Add, &sum, &item)?;
        check_size(sum.shallow_size())?;
    }
    Ok(sum)
}

fn sort(input: &Object, arguments: Arguments) -> Result<Object> {
    let [reverse, case, path] = arguments.optional(["reverse", "case_sensitive", "attribute"])?;
    let path = given(path);
    if let Some(Object::Text(path)) = &path
        && path.contains(',')
    {
        return unsupported("`sort` by several attributes");
    }

    let items = input.items()?;
    let case = Case::from_argument(case)?;
    let direction = Direction::from_argument(reverse)?;
    let key = |item: &Object| attribute(item, path.as_ref());
    sequences::sorted(items, key, case, direction).map(Object::list)
}

fn dictsort(input: &Object, arguments: Arguments) -> Result<Object> {
    let [case, by, reverse] = arguments.optional(["case_sensitive", "by", "reverse"])?;
    let column = Object::Int(if text_or(by, "key")? == "value" { 1 } else { 0 });
    let entries = input.as_dict()?;
    let pairs = entries.borrow().iter().map(|(key, value)| Object::pair(key, value)).collect();

    let case = Case::from_argument(case)?;
    let direction = Direction::from_argument(reverse)?;
    let key = |pair: &Object| lookup::item(pair, &column);
    sequences::sorted(pairs, key, case, direction).map(Object::list)
}

fn map(input: &Object, mut arguments: Arguments, apply: Filter) -> Result<Object> {
    if !arguments.positional.is_empty() {
        // The first argument names a filter, and the others are for that filter.
        arguments.callee = arguments.positional.remove(0).as_text()?.into();
        let apply = Rc::new(move |item| apply(&item, arguments.clone()).map(Some));
        return generator(input, Stage { apply, makes_items: true });
    }

    let ([path], [default]) = arguments.bind(["attribute"], ["default"])?;
    let default = given(default);
    if default.is_some() && path.to_text()?.contains('.') {
        return unsupported("`map` with a default and a nested attribute");
    }
    let path = given(Some(path));
    let apply = Rc::new(move |item| {
        let found = attribute(&item, path.as_ref())?;
        match &default {
            Some(default) if !found.is_defined() => Ok(Some(default.clone())),
            _ => Ok(Some(found)),
        }
    });
    generator(input, Stage { apply, makes_items: false })
}

fn select(input: &Object, arguments: Arguments) -> Result<Object> {
    let Arguments { callee: name, positional, named } = arguments;
    let mut positional = positional.into_iter();
    let path = if name.ends_with("attr") { positional.next() } else { None };
    let test = match positional.next() {
        Some(test) => {
            let callee = test.as_text()?.into();
            Some(Arguments { callee, positional: positional.collect(), named })
        }
        None => None,
    };
    let keeps = name.starts_with("select");
    let apply = Rc::new(move |item| {
        let subject = attribute(&item, path.as_ref())?;
        let passes = match &test {
            Some(test) => predicates::apply(&subject, test.clone())?,
            None => subject.truth()?,
        };
        Ok((passes == keeps).then_some(item))
    });
    generator(input, Stage { apply, makes_items: false })
}

/// Takes only lists, because for anything hashable Salt makes a set, whose order differs from run
/// to run. Salt's `unique` replaces Jinja's, and is case-sensitive.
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
        arguments.none()?;
        Vec::new()
    } else {
        let [other] = arguments.required(["lst2"])?;
        list(&other)?
    };
    let mut items = list(input)?;
    if name == "union" {
        items.extend_from_slice(&other);
    }
    sequences::check_pairwise(items.len() + other.len(), MAX_SET_ITEMS)?;

    let mut kept = Vec::new();
    for item in items {
        let is_wanted = match name.as_str() {
            "intersect" => operators::position(&other, &item)?.is_some(),
            "difference" => operators::position(&other, &item)?.is_none(),
            _ => true,
        };
        if is_wanted && operators::position(&kept, &item)?.is_none() {
            kept.push(item);
        }
    }
    Ok(Object::list(kept))
}
