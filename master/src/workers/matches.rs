//! The minions that a target matches, and how they change from one look to the next.

use std::sync::Arc;

use saltern_common::{MinionId, Value};

/// Clones share their ids.
#[derive(Clone, Default)]
pub(crate) struct Matches {
    /// The ids are sorted.
    pub(crate) ids: Arc<[MinionId]>,
    /// The workers' name for exactly these ids.
    digest: String,
}

pub(crate) struct MatchesUpdate {
    pub(crate) matches: Matches,
    pub(crate) joined: Vec<MinionId>,
    pub(crate) left: Vec<MinionId>,
}

impl Matches {
    pub(crate) fn contains(&self, id: &MinionId) -> bool {
        self.ids.binary_search(id).is_ok()
    }

    pub(super) fn digest(&self) -> &str {
        &self.digest
    }

    /// Takes a worker's answer, which has no list if nothing has changed.
    pub(super) fn updated(self, answer: &Value) -> MatchesUpdate {
        let Some(names) = answer.field("minions").as_list() else {
            return MatchesUpdate { matches: self, joined: Vec::new(), left: Vec::new() };
        };
        let ids = names.iter().filter_map(|name| MinionId::parse(name.as_str()?).ok());
        let mut update = self.replaced_by(ids);
        update.matches.digest = answer.field("digest").as_str().unwrap_or_default().into();
        update
    }

    /// `ids` must be sorted.
    pub(crate) fn replaced_by(&self, ids: impl IntoIterator<Item = MinionId>) -> MatchesUpdate {
        let mut before = self.ids.iter().cloned().peekable();
        let mut all = Vec::new();
        let mut joined = Vec::new();
        let mut left = Vec::new();
        for id in ids {
            left.extend(std::iter::from_fn(|| before.next_if(|old| *old < id)));
            // The earlier copy of an id is kept, because others share it already.
            let known = before.next_if(|old| *old == id);
            if known.is_none() {
                joined.push(id.clone());
            }
            all.push(known.unwrap_or(id));
        }
        left.extend(before);
        MatchesUpdate { matches: Self { ids: all.into(), digest: String::new() }, joined, left }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(names: &str) -> Vec<MinionId> {
        names.split_whitespace().map(|name| MinionId::parse(name).unwrap()).collect()
    }

    #[test]
    fn an_update_names_those_that_came_and_those_that_went() {
        let before = Matches::default().replaced_by(ids("a c d f")).matches;
        let MatchesUpdate { matches, joined, left } = before.replaced_by(ids("b c e"));
        assert_eq!([matches.ids.to_vec(), joined, left], ["b c e", "b e", "a d f"].map(ids));
    }
}
