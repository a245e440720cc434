//! What Salt's `reactor` runner has changed. This does no I/O.
//!
//! Its rules hold until the master stops, or a reload changes the setting `reactor`.

use bytes::Bytes;
use saltern_common::{Map, Value, map, msgpack};
use saltern_config::reactor::ReactorMap;
use saltern_config::settings::Setting;

use crate::format::v1::ReactorEdits;

const MAX_BYTES: usize = 64 << 10;

#[derive(Default)]
pub(super) struct Edits {
    /// In Salt's words, this reactor is not the leader.
    pub(super) is_paused: bool,
    rules: Option<Rules>,
}

pub(super) struct Rules {
    /// The setting as it was when it was edited.
    configured: Value,
    pub(super) map: ReactorMap,
    pub(super) packed: Bytes,
}

impl Rules {
    fn new(configured: Value, edited: &Value) -> Option<Self> {
        let map = ReactorMap::parse(edited).ok()?;
        Some(Self { configured, map, packed: msgpack::encode(edited).into() })
    }
}

pub(super) fn outcome(is_done: bool, comment: &str) -> Map {
    map! { "status" => is_done, "comment" => comment }
}

impl Edits {
    /// Returns the rules that take the place of `configured`, if there are any.
    pub(super) fn rules(&mut self, configured: &Value) -> Option<&Rules> {
        self.rules.take_if(|rules| rules.configured != *configured);
        self.rules.as_ref()
    }

    pub(super) fn list(&mut self, configured: &Value) -> Vec<Value> {
        let edited = self.rules(configured).and_then(|rules| msgpack::decode(&rules.packed).ok());
        edited.as_ref().unwrap_or(configured).as_list().unwrap_or_default().into()
    }

    // Scripts go by Salt's comments, so these are the same.
    pub(super) fn add(&mut self, configured: &Value, tag: &str, files: &Value) -> Map {
        let mut list = self.list(configured);
        if list.iter().any(|rule| is_for(rule, tag)) {
            return outcome(false, "Reactor already exists.");
        }
        list.push(map! { tag => files }.into());
        let most = msgpack::encode(configured).len() + MAX_BYTES;
        match Rules::new(configured.clone(), &list.into()) {
            Some(rules) if rules.packed.len() <= most => self.rules = Some(rules),
            Some(_) => return outcome(false, "Too many have been added; put them in `reactor`."),
            None => return outcome(false, "The reactors must be a list of files."),
        }
        outcome(true, "Reactor added.")
    }

    pub(super) fn delete(&mut self, configured: &Value, tag: &str) -> Map {
        let mut list = self.list(configured);
        let Some(index) = list.iter().position(|rule| is_for(rule, tag)) else {
            return outcome(false, "Reactor does not exists.");
        };
        list.remove(index);
        self.rules = Rules::new(configured.clone(), &list.into());
        outcome(true, "Reactor deleted.")
    }

    pub(super) fn pack(&self) -> Option<ReactorEdits> {
        let pack =
            |rules: &Rules| (msgpack::encode(&rules.configured).into(), rules.packed.clone());
        let rules = self.rules.as_ref().map(pack);
        (self.is_paused || rules.is_some())
            .then_some(ReactorEdits { is_paused: self.is_paused, rules })
    }

    pub(super) fn unpack(ReactorEdits { is_paused, rules }: ReactorEdits) -> Self {
        let unpack = |(configured, edited): (Bytes, Bytes)| {
            Rules::new(msgpack::decode(&configured).ok()?, &msgpack::decode(&edited).ok()?)
        };
        Self { is_paused, rules: rules.and_then(unpack) }
    }
}

fn is_for(rule: &Value, tag: &str) -> bool {
    rule.as_map().and_then(|tags| tags.keys().next()?.as_str()) == Some(tag)
}
