//! Keeps event data from changing the structure of a reaction.
//!
//! Jinja pastes text into YAML, and a minion chooses what is in its events. So whatever is printed
//! must hold no special character that the event has, or have been quoted by a filter and stand
//! where its quotes count.

use std::cell::RefCell;
use std::collections::HashSet;

use minijinja::machinery::ast::Expr;
use saltern_common::{Map, Value};
use saltern_config::yaml;

use super::object::Object;
use crate::error::{Error, Result};

const QUOTING_FILTERS: [&str; 6] =
    ["json", "tojson", "yaml", "yaml_dquote", "yaml_encode", "yaml_squote"];
const YAML_SYNTAX: &str = "\"'\\[]{},#&*!|>%`?";
const PLACEHOLDER: &str = "saltern-placeholder";

pub(crate) struct Guard {
    /// Every character of the event, or `None` if it can stand for any.
    characters: Option<HashSet<char>>,
    /// The texts that were printed, each with those of its characters that can have come from the event.
    inserted: RefCell<Vec<(String, String)>>,
    /// What filters have quoted, and would be syntax otherwise.
    quoted: RefCell<Vec<String>>,
}

impl Guard {
    pub(crate) fn new(tag: &str, data: &Map, template: &[u8]) -> Self {
        let mut characters: HashSet<_> = tag.chars().collect();
        for_each_text(&data.clone().into(), &mut |text| characters.extend(text.chars()));
        // Through `load_json`, a backslash can stand for any character.
        let template = String::from_utf8_lossy(template);
        let may_decode = characters.contains(&'\\')
            && ["load_", "import", "include"].iter().any(|word| template.contains(word));
        Self {
            characters: (!may_decode).then_some(characters),
            inserted: RefCell::default(),
            quoted: RefCell::default(),
        }
    }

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
        self.check_printed(&value.to_value()?, is_quoted)
    }

    pub(crate) fn check_printed(&self, value: &Value, is_quoted: bool) -> Result<()> {
        // What a filter has quoted is judged, as a target, by what it will be read back as.
        let quoted = value.as_str().filter(|_| is_quoted);
        let read_back = quoted.and_then(|text| yaml::parse(text).ok());
        let mut is_inert = true;
        for_each_text(read_back.as_ref().unwrap_or(value), &mut |text| {
            let is_suspect =
                |c: &char| self.characters.as_ref().is_none_or(|known| known.contains(c));
            let suspects: String = text.chars().filter(is_suspect).collect();
            let is_syntax = |c: char| {
                YAML_SYNTAX.contains(c) || (c.is_whitespace() && c != ' ') || c.is_control()
            };
            let opens_entry = text.contains(": ")
                || text.ends_with(':')
                || text.trim_start().starts_with("- ")
                || text.trim() == "-";
            let adds_entry = opens_entry && suspects.contains([':', '-']);
            is_inert &= !suspects.contains(is_syntax) && !adds_entry;
            self.inserted.borrow_mut().push((text.trim().into(), suspects));
        });
        match quoted {
            _ if is_inert => Ok(()),
            Some(text) => {
                self.quoted.borrow_mut().push(text.into());
                Ok(())
            }
            None => Err(Error::new(
                "event data that is printed here would be read as YAML; write it as `{{ ... | json }}`, with no quotes around it",
            )),
        }
    }

    /// Quotes protect nothing inside other quotes. So the text must read the same as it would with
    /// something harmless in place of each quoted value.
    pub(crate) fn check_document(&self, text: &str, document: &Value) -> Result<()> {
        let (mut harmless, mut rest) = (String::new(), text);
        for quoted in self.quoted.borrow().iter() {
            if let Some((before, after)) = rest.split_once(quoted.as_str()) {
                harmless.extend([before, "\"", PLACEHOLDER, "\""]);
                rest = after;
            }
        }
        if harmless.is_empty()
            || yaml::parse(&(harmless + rest)).is_ok_and(|model| follows(document, &model))
        {
            return Ok(());
        }
        Err(Error::new(
            "event data would be read as YAML in spite of its filter; `{{ ... | json }}` must be a whole value, with no quotes around it",
        ))
    }
}

fn follows(document: &Value, model: &Value) -> bool {
    match (document, model) {
        (_, Value::Text(text)) if text == PLACEHOLDER => true,
        (Value::Text(_), Value::Text(text)) if text.contains(PLACEHOLDER) => true,
        (Value::List(items), Value::List(models)) => {
            items.len() == models.len()
                && items.iter().zip(models).all(|(item, model)| follows(item, model))
        }
        (Value::Map(map), Value::Map(models)) => {
            let mut pairs = map.iter().zip(models.iter());
            map.len() == models.len()
                && pairs
                    .all(|(entry, model)| follows(entry.0, model.0) && follows(entry.1, model.1))
        }
        _ => document == model,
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
