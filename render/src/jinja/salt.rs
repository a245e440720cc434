//! What Salt adds to a template: `grains`, `pillar`, `opts`, and a few of the `salt` functions.

use saltern_common::{Map, Value, glob, python, target};
use saltern_config::{Support, sdb, support};

use super::arguments::{Arguments, given, text_or};
use super::object::{Object, key_in, set_entry};
use crate::error::{Error, Result, outside};

/// Settings that we hold in the same form as Salt's `opts`.
const SHARED_OPTS: [&str; 7] =
    ["cachedir", "pki_dir", "root_dir", "interface", "publish_port", "ret_port", "file_roots"];

pub(crate) struct Salt<'a> {
    /// A reaction has none: in Salt it gets the master's, which only Python can gather.
    pub(crate) grains: Option<&'a Value>,
    pub(crate) settings: &'a Map,
    /// The options that Salt sets for this minion's pillar.
    pub(crate) own_opts: Map,
}

impl Salt<'_> {
    /// A pillar file sees no pillar: that is still being made.
    pub(super) fn globals(
        &self,
        is_reachable: impl Fn(&str) -> bool,
    ) -> impl Iterator<Item = (String, Object)> {
        let grains = self.grains.filter(|_| is_reachable("grains") || is_reachable("salt"));
        let pillar = self.grains.map(|_| ("pillar", Object::dict([])));
        grains
            .map(|grains| ("grains", grains.into()))
            .into_iter()
            .chain(pillar)
            .chain([("opts", Object::Opts), ("salt", Object::Salt("".into()))])
            .map(|(name, value)| (name.into(), value))
    }

    pub(super) fn opt(&self, name: &str) -> Result<Option<Object>> {
        let is_ours = SHARED_OPTS.contains(&name)
            || (support(name) == Support::FreeForm && !name.starts_with('_'));
        match self.own_opts.get(name) {
            Some(value) => Ok(Some(value.into())),
            None if is_ours
                && sdb::references(self.settings.field(name)).is_empty()
                && !["pillar", "environment", "get", "items", "keys", "values", "token_dir"]
                    .contains(&name) =>
            {
                Ok(self.settings.get(name).map(Into::into))
            }
            None => outside(format!("`opts['{name}']`")),
        }
    }

    pub(super) fn opts_method(&self, arguments: Arguments) -> Result<Object> {
        if arguments.callee != "get" {
            return outside(format!("`opts.{}`", arguments.callee));
        }
        let ([name], [default]) = arguments.bind([""], [""])?;
        Ok(self.opt(name.as_text()?)?.or(default).unwrap_or(Object::None))
    }

    pub(super) fn call(&self, grains: Option<&Object>, arguments: Arguments) -> Result<Object> {
        let Some((grains, original)) = grains.zip(self.grains) else {
            return outside(format!("`salt['{}']` in a reaction", arguments.callee));
        };
        if grains.to_value().ok().as_ref() != Some(original) {
            return outside("a `salt` function after the template has changed `grains`");
        }
        match arguments.callee.as_str() {
            "grains.get" => {
                let ([key], [default, delimiter]) =
                    arguments.bind(["key"], ["default", "delimiter"])?;
                Ok(traverse(grains, key.as_text()?, &text_or(delimiter, ":")?)?
                    .or(default)
                    .unwrap_or_else(|| "".into()))
            }
            "grains.item" if arguments.named.is_empty() => {
                let entry = |key: &Object| {
                    Ok((
                        key.as_key()?,
                        traverse(grains, key.as_text()?, ":")?.unwrap_or_else(|| "".into()),
                    ))
                };
                Ok(Object::dict(
                    arguments.positional.iter().map(entry).collect::<Result<Vec<_>>>()?,
                ))
            }
            "grains.filter_by" => filter_by(original, arguments),
            "pillar.get" => {
                let ([key], [default, _, _, _]) = arguments
                    .bind(["key"], ["default", "merge", "merge_nested_lists", "delimiter"])?;
                key.as_text()?;
                // Salt hands back a copy.
                Ok((&default.map_or(Ok("".into()), |default| default.to_value())?).into())
            }
            name => outside(format!("`salt['{name}']`")),
        }
    }
}

/// Only `grains.filter_by` does, with its third argument.
pub(super) fn may_change(call: &Arguments) -> bool {
    call.callee == "grains.filter_by"
        && (call.positional.len() > 2 || call.named.iter().any(|(name, _)| name == "merge"))
}

pub(super) fn traverse(data: &Object, path: &str, delimiter: &str) -> Result<Option<Object>> {
    if delimiter.is_empty() {
        return Err(Error::new("the delimiter is empty"));
    }
    let direct = path
        .split(delimiter)
        .try_fold(data.clone(), |here, step| here.as_dict().ok()?.borrow().get(step).cloned());
    if direct.is_some() {
        return Ok(direct);
    }
    let copy = data.to_value()?;
    Ok(target::traverse(&copy, path, delimiter).and_then(|part| original(data, &copy, part)))
}

/// What `part`, which is inside `copy`, was copied from. As in Python, a change to it must show in `whole`.
fn original(whole: &Object, copy: &Value, part: &Value) -> Option<Object> {
    let inside = |(item, copy): (&Object, &Value)| original(item, copy, part);
    match (whole, copy) {
        _ if std::ptr::eq(copy, part) => Some(whole.clone()),
        (Object::Dict(entries), Value::Map(map)) => {
            entries.borrow().values().zip(map.values()).find_map(inside)
        }
        (_, Value::List(copies)) => whole.items().ok()?.iter().zip(copies).find_map(inside),
        _ => None,
    }
}

/// As in Salt, the result is the table's own row, and `merge` changes it there, unless `base` made a copy.
fn filter_by(grains: &Value, arguments: Arguments) -> Result<Object> {
    let ([table], [grain, merge, default, base]) =
        arguments.bind(["lookup_dict"], ["grain", "merge", "default", "base"])?;
    table.measure(None)?;
    let table = table.as_dict()?.borrow().clone();
    let row_named = |name: &Object| Ok(table.get(&key_in(&table, name.as_key()?)).cloned());
    let grain = target::traverse(grains, &text_or(grain, "os_family")?, ":");
    let candidates =
        grain.map_or(&[][..], |grain| grain.as_list().unwrap_or(std::slice::from_ref(grain)));
    let row_for = |candidate: &Value| {
        let is_match = |key: &Value| glob::matches(&python::str(key), &python::str(candidate));
        given(table.iter().find(|(key, _)| is_match(key)).map(|(_, row)| row.clone()))
    };
    let fallback = row_named(&default.unwrap_or_else(|| "default".into()))?;
    let mut chosen = candidates.iter().find_map(row_for).or(given(fallback));
    let copy = |object: &Object| object.to_value().map(|value| Object::from(&value));
    if let Some(base) = given(given(base).as_ref().map_or(Ok(None), row_named)?) {
        chosen = Some(match chosen {
            Some(row) => overlay(copy(&base)?, &row)?,
            None => base,
        });
    }
    if let Some(merge) = merge
        && merge.to_value()?.is_truthy()
    {
        chosen = Some(match chosen {
            Some(row) => overlay(row, &copy(&merge)?)?,
            None => merge,
        });
    }
    Ok(chosen.unwrap_or(Object::None))
}

/// Changes `under`, which has nothing in common with `over`.
fn overlay(under: Object, over: &Object) -> Result<Object> {
    let (Object::Dict(ours), Object::Dict(theirs)) = (&under, over) else {
        return outside("`grains.filter_by` merging anything but dicts");
    };
    for (key, incoming) in theirs.borrow().clone() {
        let present = ours.borrow().get(&key).cloned();
        match (present, incoming) {
            (Some(inner @ Object::Dict(_)), incoming @ Object::Dict(_)) => {
                _ = overlay(inner, &incoming)?
            }
            (_, incoming) => set_entry(&mut ours.borrow_mut(), key, incoming),
        }
    }
    Ok(under)
}
