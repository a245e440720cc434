//! Remembers the returns whose events have fired.
//!
//! A minion resends a return that went unanswered. The job cache cannot say whether its event
//! fired, since a worker may have died after storing it.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

/// At least this many returns are remembered, and at most twice as many.
const REMEMBERED_RETURNS: usize = 500_000;

#[derive(Default)]
pub(crate) struct SeenReturns {
    hasher: RandomState,
    recent: HashSet<u64>,
    older: HashSet<u64>,
}

impl SeenReturns {
    /// Whether another master's event is not that of a return which was sent here too.
    pub(crate) fn is_news(&mut self, tag: &str) -> bool {
        match tag.strip_prefix("salt/job/").and_then(|rest| rest.split_once("/ret/")) {
            // Every scheduled job that is not kept has this jid.
            None | Some(("nocache", _)) => true,
            Some((jid, minion)) => self.is_first(jid, minion),
        }
    }

    pub(crate) fn is_first(&mut self, jid: &str, minion: &str) -> bool {
        if self.recent.len() >= REMEMBERED_RETURNS {
            self.older = std::mem::take(&mut self.recent);
        }
        let hash = self.hasher.hash_one((jid, minion));
        !self.older.contains(&hash) && self.recent.insert(hash)
    }
}
