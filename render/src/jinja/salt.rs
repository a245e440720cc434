//! What Salt adds to a template: `grains`, `pillar`, `opts`, and a few of the `salt` functions.

use saltern_common::{Map, Value, glob, python, target};
use saltern_config::{Support, sdb, support};

use super::arguments::{Arguments, given, text_or};
use super::object::Object;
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

pub(super) fn traverse(data: &Object, path: &str, delimiter: &str) -> Result<Option<Object>> {
    if delimiter.is_empty() {
        return Err(Error::new("the delimiter is empty"));
    }
    // The common case keeps the value shared, as Python does; the rest goes by way of a copy.
    let direct = path
        .split(delimiter)
        .try_fold(data.clone(), |here, step| here.as_dict().ok()?.borrow().get(step).cloned());
    direct.map_or_else(
        || Ok(target::traverse(&data.to_value()?, path, delimiter).map(Into::into)),
        |found| Ok(Some(found)),
    )
}

fn filter_by(grains: &Value, arguments: Arguments) -> Result<Object> {
    let ([table], [grain, merge, default, base]) =
        arguments.bind(["lookup_dict"], ["grain", "merge", "default", "base"])?;
    let table = table.as_dict().and_then(|_| table.to_value())?.into_map().unwrap_or_default();
    let grain = target::traverse(grains, &text_or(grain, "os_family")?, ":");
    let candidates =
        grain.map_or(&[][..], |grain| grain.as_list().unwrap_or(std::slice::from_ref(grain)));
    let row_for = |candidate: &Value| {
        table
            .iter()
            .find(|(key, _)| glob::matches(&python::str(key), &python::str(candidate)))
            .map(|(_, row)| row)
    };
    let default = default.map_or(Ok("default".into()), |default| default.as_key())?;
    let mut chosen = candidates
        .iter()
        .filter_map(row_for)
        .find(|row| !row.is_nil())
        .or(table.get(&default))
        .cloned()
        .unwrap_or_default();
    let overlay = |under: Value, over: Value| match (under, over) {
        (under, Value::Nil) => Ok(under),
        (Value::Nil, over) => Ok(over),
        (Value::Map(mut under), Value::Map(over)) => {
            under.merge(over, false);
            Ok(under.into())
        }
        _ => outside("`grains.filter_by` merging anything but dicts"),
    };
    if let Some(base) =
        given(base).map(|base| base.as_key()).transpose()?.and_then(|base| table.get(&base))
    {
        chosen = overlay(base.clone(), chosen)?;
    }
    if let Some(merge) = merge.map(|merge| merge.to_value()).transpose()?.filter(Value::is_truthy) {
        chosen = overlay(chosen, merge)?;
    }
    Ok((&chosen).into())
}
