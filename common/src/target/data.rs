//! Matching `key:subkey:pattern` against grains or pillar.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;

use super::Error;
use crate::regex::Regex;
use crate::{Map, Value, glob, python};

const MAX_SEGMENTS: usize = 64;
/// Every split of key and pattern is tried at every depth, which can grow exponentially.
const MAX_STEPS: usize = 100_000;

/// How a pattern is compared with a value.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Glob,
    Regex,
    Exact,
}

/// A target such as `os:Deb*`, which is matched against grains or pillar.
#[derive(Debug)]
pub struct DataPattern {
    expression: String,
    delimiter: String,
    mode: Mode,
    regexes: RefCell<HashMap<String, Option<Regex>>>,
    steps_left: Cell<usize>,
}

impl DataPattern {
    pub(super) fn new(expression: &str, delimiter: &str, mode: Mode) -> Result<Self, Error> {
        if delimiter.is_empty() || expression.split(delimiter).count() > MAX_SEGMENTS {
            return Err(Error::Syntax(format!(
                "a grain or pillar target needs a delimiter, and at most {MAX_SEGMENTS} parts"
            )));
        }
        Ok(Self {
            expression: expression.into(),
            delimiter: delimiter.into(),
            mode,
            regexes: RefCell::default(),
            steps_left: Cell::new(0),
        })
    }

    /// Returns the only top-level key that is looked at, or `None` if any key may be.
    pub(super) fn top_key(&self) -> Option<&str> {
        self.expression.split(&self.delimiter).next().filter(|key| *key != "*")
    }

    /// Returns a text that only patterns with the same meaning share.
    pub(super) fn signature(&self) -> String {
        format!("{:?} {:?} {:?}", self.mode, self.delimiter, self.expression)
    }

    pub fn matches(&self, data: &Value) -> bool {
        self.steps_left.set(MAX_STEPS);
        self.matches_path(data, &self.expression, &self.delimiter)
    }

    /// Nothing marks where the key ends and the pattern begins, so any delimiter may.
    fn matches_path(&self, data: &Value, expression: &str, delimiter: &str) -> bool {
        let Some(steps_left) = self.steps_left.get().checked_sub(1) else { return false };
        self.steps_left.set(steps_left);
        expression.match_indices(delimiter).any(|(at, _)| {
            let (found, pattern) = match &expression[..at] {
                "*" => (Some(data), expression),
                key => (traverse(data, key, delimiter), &expression[at + delimiter.len()..]),
            };
            match found {
                None => false,
                Some(found @ Value::Map(map)) => {
                    !map.is_empty() && self.matches_map(found, pattern)
                }
                Some(Value::List(items)) => items.iter().any(|item| {
                    self.matches_map(item, pattern) || self.matches_leaf(item, pattern)
                }),
                Some(found) => self.matches_leaf(found, pattern),
            }
        })
    }

    fn matches_map(&self, data: &Value, pattern: &str) -> bool {
        let Value::Map(map) = data else { return false };
        let (any_key, pattern) =
            pattern.strip_prefix("*:").map_or((false, pattern), |rest| (true, rest));
        let in_child = |child: &Value| match child {
            Value::Map(_) => self.matches_map(child, pattern),
            Value::List(items) => items.iter().any(|item| self.matches_leaf(item, pattern)),
            _ => self.matches_leaf(child, pattern),
        };
        pattern == "*"
            || map.contains_key(pattern)
            || map.keys().any(|key| self.matches_leaf(key, pattern))
            // Salt goes back to the default delimiter here.
            || self.matches_path(data, pattern, ":")
            || (any_key && map.values().any(in_child))
    }

    fn matches_leaf(&self, value: &Value, pattern: &str) -> bool {
        let text = python::str(value).to_lowercase();
        let pattern = pattern.to_lowercase();
        match self.mode {
            Mode::Exact => text == pattern,
            Mode::Glob => glob::matches(&pattern, &text),
            Mode::Regex => {
                let mut regexes = self.regexes.borrow_mut();
                let regex = regexes
                    .entry(pattern)
                    .or_insert_with_key(|pattern| Regex::prefix(pattern).ok());
                regex.as_ref().is_some_and(|regex| regex.matches(&text))
            }
        }
    }
}

/// Follows a delimited path through maps and lists, as `grains.get` and `pillar.get` do.
pub fn traverse<'a>(data: &'a Value, path: &str, delimiter: &str) -> Option<&'a Value> {
    path.split(delimiter).try_fold(data, |here, segment| match here {
        Value::Map(map) => map.get(segment).or_else(|| by_typed_key(map, segment)),
        Value::List(items) => in_list(items, segment),
        _ => None,
    })
}

/// Looks for `segment` as a key of the maps in a list, and then as an index, which may be negative.
fn in_list<'a>(items: &'a [Value], segment: &str) -> Option<&'a Value> {
    let index = segment.trim().parse::<i64>().ok();
    let key = index.map_or_else(|| Value::from(segment), Value::from);
    if let Some(found) = items.iter().find_map(|item| item.as_map()?.get(&key)) {
        return Some(found);
    }

    let index = index?;
    let from_start = if index < 0 { index + items.len() as i64 } else { index };
    items.get(usize::try_from(from_start).ok()?)
}

/// A segment is text, but may name a key that YAML read as a number, a truth value or null.
fn by_typed_key<'a>(map: &'a Map, segment: &str) -> Option<&'a Value> {
    let key = match segment {
        "true" | "True" | "TRUE" | "yes" | "Yes" | "YES" | "on" | "On" | "ON" => Value::Bool(true),
        "false" | "False" | "FALSE" | "no" | "No" | "NO" | "off" | "Off" | "OFF" => {
            Value::Bool(false)
        }
        "None" | "null" | "Null" | "NULL" | "~" => Value::Nil,
        _ if segment.contains('.') => Value::Float(segment.parse().ok()?),
        _ => Value::Int(segment.parse().ok()?),
    };
    python::dict_get(map, &key)
}
