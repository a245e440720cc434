//! Counts the members by status, a slice at a time.

use std::ops::Bound;

use saltern_common::MinionId;
use saltern_protocol::Presence;

use super::Members;
use crate::sys::turns::SLICE;

const MAX_NAMED: usize = 5;

#[derive(Default)]
pub(crate) struct Census {
    counts: [usize; Presence::ALL.len()],
    /// The first few of the members that have failed.
    pub(crate) some_failed: Vec<MinionId>,
}

impl Census {
    pub(crate) fn count(&self, status: Presence) -> usize {
        self.counts[status as usize]
    }
}

impl Members {
    pub(crate) async fn census(&self) -> Census {
        let mut census = Census::default();
        let mut last = None;
        while let Some(id) = self.count_slice(last.as_ref(), &mut census) {
            last = Some(id);
            tokio::task::yield_now().await;
        }
        census
    }

    /// Returns the last member that it has counted.
    fn count_slice(&self, after: Option<&MinionId>, census: &mut Census) -> Option<MinionId> {
        let keys = self.keys.borrow();
        let start = after.map_or(Bound::Unbounded, Bound::Excluded);
        let mut last = None;
        for (id, _) in keys.range((start, Bound::Unbounded)).take(SLICE) {
            let status = self.status(id);
            census.counts[status as usize] += 1;
            if status == Presence::Failed && census.some_failed.len() < MAX_NAMED {
                census.some_failed.push(id.clone());
            }
            last = Some(id);
        }
        last.cloned()
    }
}
