//! The jobs that are held for absent minions.
//!
//! A job is held briefly for a minion that is just connecting, and for as long as `--queue` says
//! for any other. Only the latter are called queued, and are stored with the members.

use bytes::Bytes;
use saltern_common::{MinionId, Value, map, msgpack};

use super::delivery::{Delivery, ReleasedJob};
use super::rekeying::Outgoing;
use super::{Jobs, log_failure};
use crate::format::v1::jobs as wire;
use crate::sys::clock;

impl Jobs {
    /// The queued jobs, as they are to be stored.
    pub(crate) fn queued(&self) -> Vec<wire::HeldJob> {
        self.delivery.borrow().queued()
    }

    pub(crate) fn restore_queued(&self, queued: Vec<wire::HeldJob>) {
        self.delivery.replace(Delivery::with_queued(queued));
    }

    /// Whether the queue has changed since this was last called.
    pub(crate) fn take_queue_change(&self) -> bool {
        self.has_queue_changed.take()
    }

    /// Takes a job out of the queue, and returns the minions that still waited for it.
    pub(crate) fn withdraw(&self, job: &Bytes) -> Vec<MinionId> {
        self.delivery.borrow_mut().withdraw(job)
    }

    /// Sends the held jobs that can go now and were never stored.
    pub(crate) fn release_unqueued(&self) {
        let released = self.delivery.borrow_mut().release_unqueued();
        self.send_released(released);
    }

    /// Leaves the minions that are back out of [`queued`](Self::queued), and says if there are any.
    /// If so, the caller stores the queue and then calls [`finish_release`](Self::finish_release).
    pub(crate) fn begin_release(&self) -> bool {
        self.delivery.borrow_mut().begin_release()
    }

    /// Sends their jobs to those minions, but only if the queue `is_saved` without them.
    pub(crate) fn finish_release(&self, is_saved: bool) {
        let released = self.delivery.borrow_mut().finish_release(is_saved);
        self.send_released(released);
    }

    /// Drops the held jobs whose time is up.
    pub(crate) fn expire_held(&self) {
        let expired = self.delivery.borrow_mut().expire(clock::now());
        for held in expired.iter().filter(|held| held.is_queued) {
            let jid = msgpack::peek(&held.job, &["jid"]).unwrap_or_default();
            let jid = String::from_utf8_lossy(jid);
            let minions: Value = held.minions.keys().collect();
            let data = map! { "jid" => &*jid, "minions" => minions };
            self.bus.fire(&format!("saltern/job/{jid}/expired"), data);
            self.has_queue_changed.set(true);
        }
    }

    fn send_released(&self, released: Vec<ReleasedJob>) {
        for (job, connections) in released {
            log_failure(self.send(Outgoing { job, topics: self.broadcast_topic(), connections }));
        }
    }
}
