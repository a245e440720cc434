//! What Salt adds to a template: `grains`, `pillar`, `opts`, and the `salt` functions on those.

use std::collections::HashMap;

use indexmap::IndexMap;
use minijinja::machinery::ast::Expr;
use saltern_common::{Map, Value, glob, python, target};
use saltern_config::{Support, sdb, support};

use super::arguments::{Arguments, flag, given, text_or};
use super::merging::Lists;
use super::object::Object;
use super::{Evaluator, GLOBALS, has_function, matching};
use crate::error::{Error, Result, unsupported};
use crate::helpers::PieceKind;

/// The settings that saltern holds in the same form as Salt's `opts`.
const SHARED_OPTS: [&str; 7] =
    ["cachedir", "pki_dir", "root_dir", "interface", "publish_port", "ret_port", "file_roots"];

/// These look like free-form settings, but in Salt they are methods of `opts` or are filled in.
const COMPUTED_OPTS: [&str; 8] =
    ["minion_id", "pillar", "environment", "get", "items", "keys", "values", "token_dir"];

pub(super) const DATA_FUNCTIONS: [&str; 4] =
    ["grains.get", "grains.item", "grains.filter_by", "pillar.get"];

/// The data behind Salt's own template variables.
pub(crate) struct Salt<'a> {
    /// The minion's grains. A reaction has none: in Salt it gets the master's, which only Python
    /// can gather.
    pub(crate) grains: Option<&'a Value>,
    pub(crate) settings: &'a Map,
    /// The options that Salt sets for this minion's pillar.
    pub(crate) own_opts: Map,
}

impl Salt<'_> {
    pub(super) fn add_globals(
        &self,
        variables: &mut HashMap<String, Object>,
        is_reachable: impl Fn(&str) -> bool,
    ) {
        if let Some(grains) = self.grains {
            if is_reachable("grains") || is_reachable("salt") {
                variables.insert("grains".into(), grains.into());
            }
            // A pillar file sees an empty pillar, because the pillar is still being made.
            variables.insert("pillar".into(), Object::dict([]));
        }
        variables.insert("opts".into(), Object::Opts);
        variables.insert("salt".into(), Object::Salt("".into()));
    }

    fn opt(&self, name: &str) -> Result<Option<Object>> {
        if let Some(value) = self.own_opts.get(name) {
            return Ok(Some(value.into()));
        }

        let is_free_form = support(name) == Support::FreeForm && !name.starts_with('_');
        let is_same_as_in_salt = (SHARED_OPTS.contains(&name) || is_free_form)
            && sdb::references(self.settings.field(name)).is_empty()
            && !COMPUTED_OPTS.contains(&name);
        if !is_same_as_in_salt {
            return unsupported(format!("`opts['{name}']`"));
        }
        Ok(self.settings.get(name).map(Into::into))
    }

    /// Returns the setting that makes Salt's loader leave out this function's module, or take
    /// another module for it.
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

impl Evaluator<'_> {
    pub(super) fn opt(&mut self, name: &str) -> Result<Option<Object>> {
        self.inherited.opt(name, || self.renderer.salt.opt(name))
    }

    pub(super) fn opts_method(&mut self, arguments: Arguments) -> Result<Object> {
        if arguments.callee != "get" {
            return unsupported(format!("`opts.{}`", arguments.callee));
        }
        let ([name], [default]) = arguments.bind([""], [""])?;
        Ok(self.opt(name.as_text()?)?.or(default).unwrap_or(Object::None))
    }

    /// `callee` is where the template names the function.
    pub(super) fn call_salt(&mut self, arguments: Arguments, callee: &Expr<'_>) -> Result<Object> {
        let name = arguments.callee.clone();
        let Some(grains) = self.renderer.salt.grains else {
            return unsupported(format!("`salt['{name}']` in a reaction"));
        };
        let refusal = if let Some(setting) = self.renderer.salt.setting_that_replaces(&name) {
            Error::unsupported(format!("`salt['{name}']` under `{setting}`"))
        } else if !has_function(&name) {
            Error::unsupported(format!("`salt['{name}']`"))
        } else if self.is_replaced(&name) {
            Error::unsupported(format!("the site's own `salt['{name}']`"))
        } else if DATA_FUNCTIONS.contains(&name.as_str()) {
            return self.call_on_data(grains, arguments);
        } else if let Some(result) = self.call_if_plain(grains, arguments.clone())? {
            return Ok(result);
        } else {
            Error::unsupported(format!("`salt['{name}']` with these arguments"))
        };
        self.ask_python(PieceKind::Call, arguments, self.at_line_of(refusal, callee))
    }

    fn is_replaced(&self, function: &str) -> bool {
        let module = function.split('.').next().unwrap_or_default();
        // Salt keeps `log` in a file of another name.
        self.renderer.is_replaced("modules", module)
            || (module == "log" && self.renderer.is_replaced("modules", "logmod"))
            || (module == "match" && self.renderer.has_own_matchers())
    }

    /// Returns `None`, having changed nothing, if only Python can make this call.
    fn call_if_plain(&mut self, grains: &Value, arguments: Arguments) -> Result<Option<Object>> {
        if matching::NAMES.contains(&arguments.callee.as_str()) {
            self.call_matcher(grains, arguments)
        } else {
            self.call_function(arguments)
        }
    }

    fn call_on_data(&mut self, original: &Value, arguments: Arguments) -> Result<Object> {
        let grains = self.scopes[GLOBALS].variables.get("grains");
        let grains = grains.ok_or_else(|| Error::unsupported("`salt` under another name"))?;
        match arguments.callee.as_str() {
            "grains.get" => {
                let ([key], [default, delimiter]) =
                    arguments.bind(["key"], ["default", "delimiter"])?;
                let found = traverse(grains, key.as_text()?, &text_or(delimiter, ":")?)?;
                Ok(found.or(default).unwrap_or_else(|| "".into()))
            }
            "grains.item" if arguments.named.is_empty() => {
                let mut entries = Vec::new();
                for path in &arguments.positional {
                    let key = path.as_key()?;
                    let found = traverse(grains, path.as_text()?, ":")?;
                    entries.push((key, found.unwrap_or_else(|| "".into())));
                }
                Ok(Object::dict(entries))
            }
            "grains.filter_by" => self.filter_by(original, arguments),
            "pillar.get" => self.pillar_get(arguments),
            name => unsupported(format!("`salt['{name}']`")),
        }
    }

    /// The pillar is still empty, so the result is always the default.
    fn pillar_get(&mut self, arguments: Arguments) -> Result<Object> {
        let ([key], [default, merge, _, delimiter]) =
            arguments.bind(["key"], ["default", "merge", "merge_nested_lists", "delimiter"])?;
        // The lookup finds nothing, but it rejects the same arguments as in Salt.
        traverse(&Object::dict([]), key.as_text()?, &text_or(delimiter, ":")?)?;
        match default {
            None if self.renderer.config.pillar_raise_on_missing => Err(Error::new(
                "`pillar.get` has no default, and `pillar_raise_on_missing` is set; a pillar file \
                 sees an empty pillar",
            )),
            None => Ok("".into()),
            Some(default @ Object::Undefined(_)) => default.refuse("`pillar.get`"),
            Some(default) if flag(merge)? => self.deep_copy(&default),
            Some(default) => Ok(default),
        }
    }

    /// As in Salt, the result is the table's own row, and `merge` changes the row in the table,
    /// unless `base` has made a copy.
    fn filter_by(&mut self, grains: &Value, arguments: Arguments) -> Result<Object> {
        let ([table], [grain, merge, default, base]) =
            arguments.bind(["lookup_dict"], ["grain", "merge", "default", "base"])?;
        table.check_limits()?;
        let table = table.as_dict()?.borrow().clone();
        let row_named = |name: &Object| Ok(python::dict_get(&table, &name.as_key()?).cloned());

        let grain = target::traverse(grains, &text_or(grain, "os_family")?, ":");
        let fallback = row_named(&default.unwrap_or_else(|| "default".into()))?;
        let mut chosen = matching_row(&table, grain)?.or(given(fallback));

        let base_row = match base {
            Some(name) if name.truth()? => row_named(&name)?,
            _ => None,
        };
        if let Some(base) = given(base_row) {
            chosen = Some(match chosen {
                Some(row) => {
                    let copy = self.deep_copy(&base)?;
                    self.overlay(&copy, &row, Lists::Replace)?;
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
            self.overlay(row, &copy, Lists::Replace)?;
        }
        Ok(chosen.unwrap_or(Object::None))
    }
}

/// Returns the first row whose key is a glob that matches the grain, or one of the grain's items.
fn matching_row(table: &IndexMap<Value, Object>, grain: Option<&Value>) -> Result<Option<Object>> {
    let Some(grain) = grain else { return Ok(None) };
    let candidates = grain.as_list().unwrap_or(std::slice::from_ref(grain));
    for candidate in candidates.iter().map(python::str) {
        for (key, row) in table {
            let key = python::str(key);
            match (glob::matches(&key, &candidate), row) {
                (true, Object::None) => break,
                (true, _) => return Ok(Some(row.clone())),
                (false, _) if key == candidate => {
                    return unsupported(
                        "`grains.filter_by` with brackets in a grain, on which Salt's series \
                         differ",
                    );
                }
                (false, _) => {}
            }
        }
    }
    Ok(None)
}

/// Looks up a path such as `a:b:0`, as Salt's `traverse_dict_and_list` does.
pub(super) fn traverse(data: &Object, path: &str, delimiter: &str) -> Result<Option<Object>> {
    if delimiter.is_empty() {
        return Err(Error::new("the delimiter is empty"));
    }

    // Most paths lead through dicts alone, and need no copy of the data.
    let direct = path
        .split(delimiter)
        .try_fold(data.clone(), |here, step| here.as_dict().ok()?.get(step.into()));
    if direct.is_some() {
        return Ok(direct);
    }

    let copy = data.to_value()?;
    Ok(target::traverse(&copy, path, delimiter).and_then(|part| find_original(data, &copy, part)))
}

/// Finds the value inside `whole` from which `part` of `copy` was made. As in Python, a change to
/// the result must show in `whole`.
fn find_original(whole: &Object, copy: &Value, part: &Value) -> Option<Object> {
    let inside = |(item, copy): (&Object, &Value)| find_original(item, copy, part);
    match (whole, copy) {
        _ if std::ptr::eq(copy, part) => Some(whole.clone()),
        (Object::Dict(entries), Value::Map(map)) => {
            entries.borrow().values().zip(map.values()).find_map(inside)
        }
        (_, Value::List(copies)) => whole.items().ok()?.iter().zip(copies).find_map(inside),
        _ => None,
    }
}
