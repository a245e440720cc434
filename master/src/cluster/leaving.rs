//! This master's own leave: it fails its health check, and moves its minions a few at a time.

use std::collections::BTreeSet;
use std::rc::Rc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use saltern_cluster::links::Lane;
use saltern_common::MinionId;
use tokio::time::{sleep, timeout};

use super::Cluster;
use super::masters::{is_leaving_for_good, is_on_leave};
use crate::format::v1::cluster::messages::Message;
use crate::members;

/// A load balancer needs this long to see that the health check fails.
const BALANCER_TIME: Duration = Duration::from_millis(1500);
/// Minions go in lots of this size. A large fleet has larger lots, so that it needs no more of
/// them.
const SMALLEST_LOT: usize = 20;
const MOST_LOTS: usize = 100;
const LOT_INTERVAL: Duration = Duration::from_millis(100);
/// A command or a stop waits no longer than this for its minions to be moved.
pub(super) const MOVE_DEADLINE: Duration = Duration::from_secs(25);
/// A connection can be moved only once its minion is known, and a leave waits this long for that.
const IDENTIFYING_TIME: Duration = Duration::from_secs(5);
const LOOK_INTERVAL: Duration = Duration::from_secs(1);
const FLUSH_DEADLINE: Duration = Duration::from_secs(2);
const FLUSH_INTERVAL: Duration = Duration::from_millis(5);

#[derive(Clone, Copy, Default)]
pub(super) struct Departure {
    pub(super) is_stopping: bool,
    pub(super) is_drained: bool,
}

impl Cluster {
    /// The leave that a master has come back from does not count.
    pub(super) fn is_leaving(&self) -> bool {
        let masters = self.masters.borrow();
        let own = masters.record(&self.peers.name);
        let is_on_leave = own.is_some_and(|record| is_on_leave(record, Timestamp::now()));
        self.departure.get().is_stopping || (is_on_leave && self.peers.agreement.has_enlisted.get())
    }

    pub(super) async fn follow_own_leave(self: Rc<Self>) {
        loop {
            while !self.peers.wait_until(LOOK_INTERVAL, || self.is_leaving()).await {}
            self.parts.jobs.is_leaving.set(true);
            self.send_heartbeat();
            self.drain().await;
            self.parts.jobs.is_leaving.set(false);
            self.set_drained(false);
        }
    }

    /// Returns when the leave ends. Until then, it moves each minion that it comes to know of.
    async fn drain(&self) {
        if self.parts.jobs.connection_count() > 0 && self.has_staying_peer() {
            sleep(BALANCER_TIME).await;
        }
        let began = Instant::now();
        let mut moved = BTreeSet::new();
        while self.is_leaving() {
            let is_done = self.move_minions(&mut moved).await;
            let may_learn_of_more = self.has_staying_peer()
                && self.parts.jobs.has_unidentified_connections()
                && began.elapsed() < IDENTIFYING_TIME;
            if is_done && !may_learn_of_more && !self.departure.get().is_drained {
                log::info!("{} minions were moved to other masters", moved.len());
                self.set_drained(true);
            }
            let is_drained = self.departure.get().is_drained;
            let pause = if is_drained { LOOK_INTERVAL } else { LOT_INTERVAL };
            self.peers.wait_until(pause, || !self.is_leaving()).await;
            if is_drained && self.is_leaving_for_good() {
                self.parts.stop_request.cancel();
            }
        }
    }

    fn set_drained(&self, is_drained: bool) {
        self.departure.update(|departure| Departure { is_drained, ..departure });
        self.send_heartbeat();
        self.peers.changed.notify_waiters();
    }

    fn has_staying_peer(&self) -> bool {
        self.peers.linked.borrow().values().any(|peer| !peer.heartbeat.is_leaving)
    }

    fn is_leaving_for_good(&self) -> bool {
        self.masters.borrow().record(&self.peers.name).is_some_and(is_leaving_for_good)
    }

    /// Each minion is moved once. One that comes back has no other way in, and so it stays.
    /// Returns whether there was none to move.
    async fn move_minions(&self, moved: &mut BTreeSet<MinionId>) -> bool {
        let mut minions = self.parts.jobs.own_minions();
        minions.retain(|minion| !moved.contains(minion) && !self.has_other_master(minion));
        for lot in minions.chunks(SMALLEST_LOT.max(minions.len() / MOST_LOTS)) {
            if !self.is_leaving() || !self.has_staying_peer() {
                return self.is_leaving();
            }
            let guard = self.parts.gate.guard();
            self.parts.members.let_go(&self.peers, lot).await;
            drop(guard);
            moved.extend(lot.iter().cloned());
            sleep(LOT_INTERVAL).await;
        }
        minions.is_empty()
    }

    /// A minion with a list of masters need not move, because its jobs go through the others.
    fn has_other_master(&self, minion: &MinionId) -> bool {
        self.parts.jobs.locations.borrow().has(minion)
    }

    /// Takes a leave for a stop, which nothing can refuse. Returns when the master may stop.
    pub(crate) async fn leave_for_stop(&self) {
        self.departure.update(|departure| Departure { is_stopping: true, ..departure });
        self.peers.changed.notify_waiters();
        let notice = self.stop_notice.borrow().clone();
        let is_plain = notice.seconds.is_none() && notice.reason.is_none() && !notice.permanent;
        let announce = self.change_master(&self.peers.name, |record, _| {
            let now = Timestamp::now();
            if !is_plain || !is_on_leave(record, now) {
                record.leave = Some(members::new_leave(notice.clone(), now));
            }
            record.is_stopping = true;
            true
        });
        if let Err(error) = announce.await {
            log::warn!("the other masters will take this one for failed: {error}");
        }
        let is_done = || {
            let has_yielded = self.peers.agreement.term().is_none() || self.successor().is_none();
            self.departure.get().is_drained && has_yielded
        };
        self.peers.wait_until(MOVE_DEADLINE, is_done).await;
    }

    /// Gives the others what they still lack, and tells them not to wait for this master.
    pub(crate) async fn say_goodbye(&self) {
        let links = &self.peers.links;
        let flush = async {
            while !self.peers.copier.is_idle() || !links.is_flushed(Lane::Data) {
                sleep(FLUSH_INTERVAL).await;
            }
        };
        let _ = timeout(FLUSH_DEADLINE, flush).await;
        self.heartbeats.borrow_mut().is_over = true;
        self.peers.broadcast(&Message::Goodbye);
        let last = async { tokio::join!(self.give_up_lease(), self.save_membership()) };
        let _ = timeout(FLUSH_DEADLINE, last).await;
    }
}
