//! Remembers the returns whose events have fired.
//!
//! A minion resends a return that went unanswered. The job cache cannot say whether its event
//! fired, since a worker may have died after storing it.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};

use saltern_common::{Jid, MinionId};

/// At least this many returns are remembered, and at most twice as many.
const REMEMBERED_RETURNS: usize = 500_000;

#[derive(Default)]
pub(super) struct SeenReturns {
    hasher: RandomState,
    recent: HashSet<u64>,
    older: HashSet<u64>,
}

impl SeenReturns {
    pub(super) fn is_first(&mut self, jid: &Jid, minion: &MinionId) -> bool {
        if self.recent.len() >= REMEMBERED_RETURNS {
            self.older = std::mem::take(&mut self.recent);
        }
        let hash = self.hasher.hash_one((jid, minion));
        !self.older.contains(&hash) && self.recent.insert(hash)
    }
}
