//! Which maps of a document are one and the same.
//!
//! The loader gives each alias a copy, while Python gives it the very map that has the anchor. To
//! tell them apart afterwards, the loader numbers maps with an extra last entry, which each copy
//! takes along, and which is removed here.

use std::collections::HashMap;

use saltern_common::{Map, Value};

use super::{Error, Loader};

/// A document, and what its aliases and merge keys share.
#[derive(Clone)]
pub struct SharedDocument {
    pub value: Value,
    /// An identity for each map, parents before their children. Identities count up from 0, and
    /// a map that occurs again repeats its identity, with none for the maps inside it. This is
    /// empty if no map occurs twice.
    pub identities: Vec<usize>,
}

impl From<Value> for SharedDocument {
    fn from(value: Value) -> Self {
        Self { value, identities: Vec::new() }
    }
}

pub fn parse_shared(text: &str) -> Result<SharedDocument, Error> {
    let mut loader = Loader::new(text, None);
    loader.numbering = Numbering::AwaitingAnchor;
    let mut value = loader.document()?;
    if !matches!(loader.numbering, Numbering::Next(_)) {
        return Ok(value.into());
    }
    let mut identifier = Identifier::default();
    identifier.visit(&mut value, true);
    let has_repeats = identifier.identities.len() > identifier.distinct;
    Ok(SharedDocument {
        value,
        identities: if has_repeats { identifier.identities } else { Vec::new() },
    })
}

/// Whether the loader numbers the maps that it reads, and the next number if it does.
pub(super) enum Numbering {
    Off,
    /// No map can be shared before the first anchor, so most documents are never numbered.
    AwaitingAnchor,
    Next(u64),
}

impl Numbering {
    pub(super) fn meet_anchor(&mut self) {
        if matches!(self, Self::AwaitingAnchor) {
            *self = Self::Next(0);
        }
    }

    pub(super) fn number(&mut self, map: &mut Map) {
        if let Self::Next(number) = self {
            // No YAML can spell this key.
            map.set(Value::Ext(0, Box::default()), *number);
            *number += 1;
        }
    }
}

/// Turns the loader's numbers into [`SharedDocument::identities`].
#[derive(Default)]
struct Identifier {
    identities: Vec<usize>,
    distinct: usize,
    by_number: HashMap<Value, usize>,
}

impl Identifier {
    /// Removes the numbers from `value`. `counts` is false inside a map that has been seen before,
    /// since the maps in there get no identities.
    fn visit(&mut self, value: &mut Value, counts: bool) {
        match value {
            Value::List(items) => {
                for item in items {
                    self.visit(item, counts);
                }
            }
            Value::Map(map) => {
                let is_numbered = matches!(map.last(), Some((Value::Ext(..), _)));
                let number = if is_numbered { map.pop().map(|(_, number)| number) } else { None };
                let is_new = counts && self.record(number);
                for inner in map.values_mut() {
                    self.visit(inner, is_new);
                }
            }
            _ => {}
        }
    }

    /// Records a map's identity, and returns whether this is its first occurrence.
    fn record(&mut self, number: Option<Value>) -> bool {
        let next = self.distinct;
        let identity = number.map_or(next, |number| *self.by_number.entry(number).or_insert(next));
        self.identities.push(identity);
        let is_new = identity == next;
        if is_new {
            self.distinct += 1;
        }
        is_new
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn identities(text: &str) -> Vec<usize> {
        let shared = parse_shared(text).unwrap();
        assert_eq!(shared.value, super::super::parse(text).unwrap());
        shared.identities
    }

    #[test]
    fn an_alias_shares_a_map_and_a_merge_key_shares_what_is_inside_it() {
        assert_eq!(identities("a: &a {x: {}}\nb: [*a]"), [0, 1, 2, 1]);
        assert_eq!(identities("z: {}\na: &a {x: {}}\nb: {<<: *a}"), [0, 1, 2, 3, 4, 3]);
    }

    #[test]
    fn anchors_that_share_no_map_leave_a_plain_tree() {
        assert_eq!(identities("a: &a {x: 1}\nb: {<<: *a}\nc: &c [1]\nd: *c"), [0; 0]);
    }
}
