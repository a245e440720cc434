//! The jobs that are held for absent minions.
//!
//! A job is held briefly for a minion that is just connecting, and for as long as `--queue` says
//! for any other. Only the latter are called queued, and are stored with the members.

use std::rc::Rc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use saltern_common::{MinionId, Value, map, msgpack};
use tokio::task::spawn_local;

use super::Jobs;
use super::ToQueue;
use super::delivery::{Delivery, ReleasedJob};
use super::rekeying::Outgoing;
use crate::format::v1::jobs as wire;
use crate::format::v2::MemberRecord;
use crate::state::Change;
use crate::sys::clock;

const SAVE_RETRY: Duration = Duration::from_secs(1);

impl Jobs {
    pub(crate) fn restore_queued(&self, queued: Vec<wire::HeldJob>) {
        self.delivery.replace(Delivery::with_queued(queued));
    }

    pub(crate) fn mark_queue_changed(&self) {
        self.delivery.borrow_mut().held.mark_all_changed();
    }

    /// Adds a slice of the queue's changes to `changes`, and returns whether there are more.
    pub(crate) fn take_queue_changes(&self, changes: &mut Vec<Change<MemberRecord>>) -> bool {
        self.delivery.borrow_mut().held.take_changes(changes)
    }

    /// Takes a job out of the queue, and returns the minions that still waited for it.
    pub(crate) fn withdraw(&self, job: &Bytes) -> Vec<MinionId> {
        self.delivery.borrow_mut().held.withdraw(job)
    }

    pub(crate) fn queue(&self, ToQueue { job, until, minions }: ToQueue) {
        self.delivery.borrow_mut().queue(job, until, minions);
    }

    pub(crate) fn unqueue_for(&self, job: &Bytes, minion: &MinionId) {
        self.delivery.borrow_mut().unqueue_for(job, minion);
    }

    pub(crate) fn is_queued_for(&self, job: &Bytes, minion: &MinionId) -> bool {
        self.delivery.borrow().is_queued_for(job, minion)
    }

    pub(crate) fn queued(&self) -> Vec<ToQueue> {
        self.delivery.borrow().queued()
    }

    pub(crate) fn clear_queue(&self) {
        self.delivery.borrow_mut().clear_queue();
    }

    /// Returns each queued job that is about to be sent, with the minion that it goes to.
    pub(crate) fn releasing(&self) -> Vec<(Bytes, MinionId)> {
        self.delivery.borrow().releasing()
    }

    /// Sends the held jobs whose minions are back. A queued job goes off the disk first, because
    /// after a crash a job that may have been sent must not go again.
    pub(super) fn release_held(
        self: &Rc<Self>,
        save_queue: &(impl AsyncFn() -> bool + Clone + 'static),
    ) {
        let may_save = self.next_release.get().is_some_and(|next| Instant::now() >= next);
        let needs_save = may_save && self.delivery.borrow_mut().begin_release();
        if !needs_save {
            return self.release_unqueued();
        }
        self.next_release.set(None);
        let jobs = Rc::clone(self);
        let save_queue = save_queue.clone();
        let guard = self.gate.guard();
        spawn_local(async move {
            let is_saved = save_queue().await;
            let released = jobs.delivery.borrow_mut().finish_release(is_saved);
            jobs.send_released(released);
            jobs.release_unqueued();
            let pause = if is_saved { Duration::ZERO } else { SAVE_RETRY };
            jobs.next_release.set(Some(Instant::now() + pause));
            drop(guard);
        });
    }

    fn release_unqueued(&self) {
        let released = self.delivery.borrow_mut().release_unqueued();
        self.send_released(released);
    }

    /// Drops the held jobs whose time is up.
    pub(super) fn expire_held(&self) {
        let expired = self.delivery.borrow_mut().expire(clock::now());
        for held in expired.iter().filter(|held| held.is_queued && self.is_speaker()) {
            let jid = msgpack::peek(&held.job, &["jid"]).unwrap_or_default();
            let jid = String::from_utf8_lossy(jid);
            let minions: Value = held.minions.keys().collect();
            let data = map! { "jid" => &*jid, "minions" => minions };
            self.bus.fire(&format!("saltern/job/{jid}/expired"), data);
        }
    }

    fn send_released(&self, released: Vec<ReleasedJob>) {
        for (job, connections) in released {
            self.send(Outgoing { job, topics: self.broadcast_topic(), connections });
        }
    }
}
