//! Keeps event data from changing the structure of a reaction.
//!
//! Jinja pastes text into YAML, and a minion chooses what is in its events. So whatever is printed
//! must have been through a filter that quotes it, or hold no special character that the event has.

use std::cell::RefCell;
use std::collections::HashSet;

use minijinja::machinery::ast::Expr;
use saltern_common::Value;

use super::object::Object;
use crate::error::{Error, Result};

const QUOTING_FILTERS: [&str; 6] =
    ["json", "tojson", "yaml", "yaml_dquote", "yaml_encode", "yaml_squote"];
const YAML_SYNTAX: &str = "\"'\\[]{},#&*!|>%`?";

pub(crate) struct Guard {
    /// Every character of the event.
    characters: HashSet<char>,
    /// The texts that were printed, less the characters that cannot have come from the event.
    inserted: RefCell<Vec<(String, String)>>,
}

impl Guard {
    pub(crate) fn new(event: &Value) -> Self {
        let mut characters = HashSet::new();
        for_each_text(event, &mut |text| characters.extend(text.chars()));
        Self { characters, inserted: RefCell::default() }
    }

    /// Each printed text, with those of its characters that the event has.
    pub(crate) fn into_inserted(self) -> Vec<(String, String)> {
        self.inserted.into_inner()
    }

    pub(super) fn check(&self, expression: &Expr<'_>, value: &Object) -> Result<()> {
        if matches!(expression, Expr::Const(_))
            || last_filter(expression) == Some("safe")
            || !value.is_defined()
        {
            return Ok(());
        }
        let is_quoted = matches!(value, Object::Markup(_))
            || last_filter(expression).is_some_and(|name| QUOTING_FILTERS.contains(&name));
        // What a filter has quoted is judged, as a target, by what it will be read back as.
        let value = value.to_value()?;
        let read_back = value
            .as_str()
            .filter(|_| is_quoted)
            .and_then(|text| saltern_config::yaml::parse(text).ok());
        let mut is_inert = true;
        for_each_text(read_back.as_ref().unwrap_or(&value), &mut |text| {
            // Through `load_json`, a backslash can stand for any character.
            let suspects: String = text
                .chars()
                .filter(|c| self.characters.contains(c) || self.characters.contains(&'\\'))
                .collect();
            let is_syntax = |c: char| {
                YAML_SYNTAX.contains(c) || (c.is_whitespace() && c != ' ') || c.is_control()
            };
            let opens_entry = text.contains(": ")
                || text.ends_with(':')
                || text.trim_start().starts_with("- ")
                || text.trim() == "-";
            is_inert &=
                !suspects.contains(is_syntax) && !(opens_entry && suspects.contains([':', '-']));
            self.inserted.borrow_mut().push((text.into(), suspects));
        });
        if is_quoted || is_inert {
            return Ok(());
        }
        Err(Error::new(
            "event data that is printed here would be read as YAML; quote it with `| json`",
        ))
    }
}

/// Looks past the filters that only lay text out.
fn last_filter<'a>(expression: &Expr<'a>) -> Option<&'a str> {
    let Expr::Filter(filter) = expression else { return None };
    if matches!(filter.name, "indent" | "trim") {
        last_filter(filter.expr.as_ref()?)
    } else {
        Some(filter.name)
    }
}

fn for_each_text(value: &Value, visit: &mut impl FnMut(&str)) {
    match value {
        Value::Text(text) => visit(text),
        Value::List(items) => items.iter().for_each(|item| for_each_text(item, visit)),
        Value::Map(map) => map
            .iter()
            .flat_map(|(key, value)| [key, value])
            .for_each(|item| for_each_text(item, visit)),
        _ => {}
    }
}
