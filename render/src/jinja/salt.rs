//! What Salt adds to a template: `grains`, `pillar`, `opts`, and a few of the `salt` functions.

use indexmap::IndexMap;
use saltern_common::{Map, Value, glob, python, target};
use saltern_config::{Support, sdb, support};

use super::arguments::{Arguments, flag, given, text_or};
use super::object::{Object, key_in, set_entry};
use super::{Evaluator, GLOBALS};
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

    fn opt(&self, name: &str) -> Result<Option<Object>> {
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

    /// The setting by which Salt's loader leaves out this function's module, or takes another for it.
    fn setting_that_replaces(&self, function: &str) -> Option<&'static str> {
        let module = function.split('.').next().unwrap_or_default();
        let lists_module = |value: &Value| match value {
            Value::List(names) => Some(names.iter().any(|name| name.as_str() == Some(module))),
            Value::Map(names) => Some(names.contains_key(module)),
            _ => None,
        };
        [("disable_modules", false), ("providers", false), ("whitelist_modules", true)]
            .into_iter()
            .find(|(setting, must_list)| {
                let value = self.settings.field(setting);
                value.is_truthy() && lists_module(value) != Some(*must_list)
            })
            .map(|(setting, _)| setting)
    }
}

impl Evaluator<'_, '_> {
    pub(super) fn opt(&mut self, name: &str) -> Result<Option<Object>> {
        self.inherited.opt(name, || self.renderer.salt.opt(name))
    }

    pub(super) fn opts_method(&mut self, arguments: Arguments) -> Result<Object> {
        if arguments.callee != "get" {
            return outside(format!("`opts.{}`", arguments.callee));
        }
        let ([name], [default]) = arguments.bind([""], [""])?;
        Ok(self.opt(name.as_text()?)?.or(default).unwrap_or(Object::None))
    }

    pub(super) fn call_salt(&mut self, arguments: Arguments) -> Result<Object> {
        let salt = &self.renderer.salt;
        let grains = self.scopes[GLOBALS].variables.get("grains");
        let Some((grains, original)) = grains.zip(salt.grains) else {
            return outside(format!("`salt['{}']` in a reaction", arguments.callee));
        };
        if let Some(setting) = salt.setting_that_replaces(&arguments.callee) {
            return outside(format!("`salt['{}']` under `{setting}`", arguments.callee));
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
            "grains.filter_by" => self.filter_by(original, arguments),
            "pillar.get" => self.pillar_get(arguments),
            name => outside(format!("`salt['{name}']`")),
        }
    }

    /// The pillar is still empty, so the result is always the default.
    fn pillar_get(&mut self, arguments: Arguments) -> Result<Object> {
        let ([key], [default, merge, _, delimiter]) =
            arguments.bind(["key"], ["default", "merge", "merge_nested_lists", "delimiter"])?;
        traverse(&Object::dict([]), key.as_text()?, &text_or(delimiter, ":")?)?;
        match default {
            None if self.renderer.config.pillar_raise_on_missing => Err(Error::new(
                "`pillar.get` has no default, and `pillar_raise_on_missing` is set; a pillar file sees an empty pillar",
            )),
            None => Ok("".into()),
            Some(default @ Object::Undefined(_)) => default.refuse("`pillar.get`"),
            Some(default) if flag(merge)? => self.deep_copy(&default),
            Some(default) => Ok(default),
        }
    }

    /// As in Salt, the result is the table's own row, and `merge` changes it there, unless `base` made a copy.
    fn filter_by(&mut self, grains: &Value, arguments: Arguments) -> Result<Object> {
        let ([table], [grain, merge, default, base]) =
            arguments.bind(["lookup_dict"], ["grain", "merge", "default", "base"])?;
        table.measure(None)?;
        let table = table.as_dict()?.borrow().clone();
        let row_named = |name: &Object| Ok(table.get(&key_in(&table, name.as_key()?)).cloned());
        let grain = target::traverse(grains, &text_or(grain, "os_family")?, ":");
        let fallback = row_named(&default.unwrap_or_else(|| "default".into()))?;
        let mut chosen = matching_row(&table, grain)?.or(given(fallback));
        if let Some(base) = given(given(base).as_ref().map_or(Ok(None), row_named)?) {
            chosen = Some(match chosen {
                Some(row) => {
                    let copy = self.deep_copy(&base)?;
                    self.overlay(&copy, &row)?;
                    copy
                }
                None => base,
            });
        }
        if let Some(merge) = merge
            && merge.truth()?
        {
            merge.as_dict()?;
            let Some(row) = &chosen else { return Ok(merge) };
            let copy = self.deep_copy(&merge)?;
            self.overlay(row, &copy)?;
        }
        Ok(chosen.unwrap_or(Object::None))
    }

    /// Changes `under` in place, at every depth.
    fn overlay(&mut self, under: &Object, over: &Object) -> Result<()> {
        let (Object::Dict(ours), Object::Dict(theirs)) = (under, over) else {
            return outside("`grains.filter_by` merging anything but dicts");
        };
        let keys: Vec<_> = theirs.borrow().keys().cloned().collect();
        for key in keys {
            let present = ours.borrow().get(&key).cloned();
            let incoming = theirs.borrow()[&key].clone();
            if let (Some(inner @ Object::Dict(_)), Object::Dict(_)) = (&present, &incoming) {
                self.nested(|this| this.overlay(inner, &incoming))?;
                continue;
            }
            self.inherited.check_change(under)?;
            incoming.measure(Some(under))?;
            self.changes += 1;
            set_entry(&mut ours.borrow_mut(), key, incoming);
        }
        Ok(())
    }

    fn deep_copy(&mut self, value: &Object) -> Result<Object> {
        self.inherited.check_copy(value)?;
        value.deep_copy()
    }
}

/// The first row whose key is a glob for the grain, or for one of its items.
fn matching_row(table: &IndexMap<Value, Object>, grain: Option<&Value>) -> Result<Option<Object>> {
    let candidates =
        grain.map_or(&[][..], |grain| grain.as_list().unwrap_or(std::slice::from_ref(grain)));
    for candidate in candidates.iter().map(python::str) {
        for (key, row) in table {
            let key = python::str(key);
            match (glob::matches(&key, &candidate), row) {
                (true, Object::None) => break,
                (true, _) => return Ok(Some(row.clone())),
                (false, _) if key == candidate => {
                    return outside(
                        "`grains.filter_by` with brackets in a grain, on which Salt's series differ",
                    );
                }
                (false, _) => {}
            }
        }
    }
    Ok(None)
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
