//! The memory of large replies that their minions have yet to read.
//!
//! A lane whose replies take too much is paused, so its requests wait while they are still small.
//! Each lane has a budget of its own, so that slow downloads hold up no pillar.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;
use saltern_common::ipc::{Lane, SMALL_MESSAGE};
use tokio::sync::Notify;

/// The lanes that have a budget. The replies of the others are small, or go to an operator.
const LANES: [Lane; 4] = [Lane::Files, Lane::Downloads, Lane::Pillars, Lane::Mine];
const BYTES_PER_LANE: usize = 48 << 20;

#[derive(Clone, Default)]
pub(super) struct ReplyBudget(Arc<Accounts>);

#[derive(Default)]
struct Accounts {
    unread: [AtomicUsize; Lane::ALL.len()],
    freed: Notify,
}

/// A reply that is charged to its lane until it has been written, or its connection has ended.
struct Charged {
    reply: Bytes,
    lane: Lane,
    accounts: Arc<Accounts>,
}

impl ReplyBudget {
    pub(super) fn charge(&self, lane: Lane, reply: Bytes) -> Bytes {
        let lane = lane.entrance();
        if reply.len() <= SMALL_MESSAGE || !LANES.contains(&lane) {
            return reply;
        }
        self.0.unread[lane as usize].fetch_add(reply.len(), Ordering::Relaxed);
        Bytes::from_owner(Charged { reply, lane, accounts: Arc::clone(&self.0) })
    }

    pub(super) fn is_spent(&self, lane: Lane) -> bool {
        self.0.unread[lane as usize].load(Ordering::Relaxed) >= BYTES_PER_LANE
    }

    /// Returns when a lane that was paused may have room again.
    pub(super) async fn freed(&self) {
        self.0.freed.notified().await;
    }
}

impl AsRef<[u8]> for Charged {
    fn as_ref(&self) -> &[u8] {
        &self.reply
    }
}

impl Drop for Charged {
    fn drop(&mut self) {
        let unread = &self.accounts.unread[self.lane as usize];
        if unread.fetch_sub(self.reply.len(), Ordering::Relaxed) >= BYTES_PER_LANE {
            self.accounts.freed.notify_one();
        }
    }
}
