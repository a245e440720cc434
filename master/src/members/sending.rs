//! The way of a job or a probe from [`delivery`](super::delivery), past [`rekeying`](super::rekeying), to the publisher.

use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::ipc::{Keys, Publication};
use saltern_common::{Jid, Map, MinionId, Value, map, msgpack, probe};
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::rekeying::Outgoing;
use super::{ConnectionId, Members, SAVE_INTERVAL};
use crate::clock;
use crate::control::protocol::MemberStatus;

/// Each is signed on the hub's thread, which does other work between two lots.
pub(super) const PROBES_AT_ONCE: usize = 16;
/// Stock `salt` sends its job again after 5 s.
const QUEUEING_DEADLINE: Duration = Duration::from_secs(4);

impl Members {
    /// Says which of the expected minions were not sent it, if that is wanted, and whether it was queued.
    pub(crate) fn publish(&self, publication: &Publication) -> Result<(Map, bool)> {
        let route = self
            .delivery
            .borrow_mut()
            .route(publication, clock::now())
            .context("too many jobs are queued")?;
        self.is_unsaved.set(self.is_unsaved.get() || route.is_queued);
        self.send(Outgoing {
            job: publication.job.clone(),
            topics: publication.topics.clone(),
            connections: route.connections,
        })?;
        self.shared.metrics.jobs.inc();
        let (delivery, table) = (self.delivery.borrow(), self.table.borrow());
        let unsent = |id: &MinionId| {
            let MemberStatus { status, since, reason, .. } = table.describe(id);
            let may_have_it =
                status.is_present() || !self.probes() || delivery.may_be_back(id, since);
            let report =
                map! { "status" => status.name(), "reason" => reason, "queued" => route.is_queued };
            (route.is_queued || !may_have_it).then(|| (id.into(), report.into()))
        };
        let absent = publication
            .expected
            .iter()
            .filter(|id| publication.wants_report && !delivery.is_connected(id));
        Ok((absent.filter_map(unsent).collect(), route.is_queued))
    }

    /// For a job that no other minion may read. It goes down no connection that has yet to say whose
    /// it is, unless probes are off, since then none ever does.
    pub(crate) fn send_privately(&self, minion: &MinionId, job: &Map) {
        let job = msgpack::encode_map(job).into();
        let topics = self.broadcast_topic();
        if self.probes() {
            let connections = self.delivery.borrow().connections_of(minion).to_vec();
            log_failure(self.send(Outgoing { job, topics, connections }));
            self.shared.metrics.jobs.inc();
            return;
        }
        let publication = Publication {
            job,
            topics,
            expected: vec![minion.clone()],
            possible: Vec::new(),
            queue: None,
            wants_report: false,
        };
        log_failure(self.publish(&publication).map(drop));
    }

    /// Stores a job that was just queued. If that fails, it is taken back, and `unsent` says why.
    pub(crate) async fn store_queued(&self, job: &Bytes, unsent: &mut Map) {
        let cause = match timeout(QUEUEING_DEADLINE, self.save()).await {
            Ok(Ok(())) => return,
            Ok(Err(error)) => format!("{error:#}"),
            Err(_) => "the disk does not answer".into(),
        };
        log::error!("cannot queue a job: {cause}");
        self.is_unsaved.set(true);
        for id in self.delivery.borrow_mut().withdraw(job) {
            if let Some(Value::Map(report)) = unsent.get_mut(id.as_str()) {
                report.extend(map! { "queued" => false, "error" => &cause });
            }
        }
    }

    pub(crate) fn rotate(&self, keys: &Keys) -> Result<()> {
        self.publisher.rotate(keys)?;
        let first_new = self.delivery.borrow().next_id();
        let unanswered = self.rekeying.borrow_mut().rotated(first_new, clock::now());
        self.probe_for_key(&unanswered);
        Ok(())
    }

    /// Sends what has waited for a new publish key, and is due by `time`.
    pub(crate) fn release_rekeyed_jobs(&self, time: Timestamp) {
        let released = self.rekeying.borrow_mut().release(time);
        for outgoing in released {
            log_failure(self.write(&outgoing));
        }
    }

    pub(super) fn send_probes(&self) -> usize {
        let limit = if self.probes() { PROBES_AT_ONCE } else { 0 };
        let probes = self.delivery.borrow_mut().probes(clock::now(), limit);
        for (connection, nonce) in &probes {
            self.probe(nonce, vec![*connection]);
        }
        probes.len()
    }

    pub(super) fn expire_held_jobs(&self) {
        let expired = self.delivery.borrow_mut().expire(clock::now());
        for held in expired.iter().filter(|held| held.is_queued) {
            let jid =
                String::from_utf8_lossy(msgpack::peek(&held.job, &["jid"]).unwrap_or_default());
            self.bus.fire(
                &format!("saltern/job/{jid}/expired"),
                map! { "jid" => &*jid, "minions" => held.minions.keys().collect::<Value>() },
            );
            self.is_unsaved.set(true);
        }
    }

    /// A queued job goes off the disk first: after a crash, one that may have been sent must not go again.
    pub(super) fn release_held_jobs(self: &Rc<Self>) {
        let may_save = self.next_release.get().is_some_and(|next| Instant::now() >= next);
        let needs_save = may_save && self.delivery.borrow_mut().begin_release();
        if !needs_save {
            return self.send_held_jobs();
        }
        self.next_release.set(None);
        let (members, unfinished) = (Rc::clone(self), self.shared.unfinished());
        spawn_local(async move {
            let _unfinished = unfinished;
            let is_saved = members.save().await.is_ok();
            let due = members.delivery.borrow_mut().finish_release(is_saved);
            members.send_all(due);
            members.send_held_jobs();
            // What was not sent after all must go back on the disk.
            members.is_unsaved.set(true);
            let pause = if is_saved { Duration::ZERO } else { SAVE_INTERVAL };
            members.next_release.set(Some(Instant::now() + pause));
        });
    }

    fn send_held_jobs(&self) {
        let due = self.delivery.borrow_mut().release_unqueued();
        self.send_all(due);
    }

    fn send_all(&self, due: Vec<(Bytes, Vec<ConnectionId>)>) {
        for (job, connections) in due {
            log_failure(self.send(Outgoing { job, topics: self.broadcast_topic(), connections }));
        }
    }

    fn send(&self, mut outgoing: Outgoing) -> Result<()> {
        if self.probes() {
            let delivery = self.delivery.borrow();
            let is_identified = |connection| delivery.is_identified(connection);
            let unasked =
                self.rekeying.borrow_mut().hold_back(&mut outgoing, is_identified, clock::now());
            self.probe_for_key(&unasked);
        }
        self.write(&outgoing)
    }

    fn probe_for_key(&self, connections: &[ConnectionId]) {
        if !connections.is_empty() {
            self.probe(&self.rekeying.borrow().nonce(), connections.to_vec());
        }
    }

    fn probe(&self, nonce: &str, connections: Vec<ConnectionId>) {
        let jid = Jid::at(self.jids.borrow_mut().reserve(Timestamp::now(), 1));
        let job = msgpack::encode_map(&probe::job(&jid, nonce)).into();
        log_failure(self.write(&Outgoing { job, topics: self.broadcast_topic(), connections }));
    }

    fn write(&self, Outgoing { job, topics, connections }: &Outgoing) -> Result<()> {
        if connections.is_empty() {
            return Ok(());
        }
        self.publisher.publish(msgpack::decode_map(job)?, topics.as_deref(), connections)
    }

    fn broadcast_topic(&self) -> Option<Vec<String>> {
        self.shared.running().config().zmq_filtering.then(|| vec!["broadcast".into()])
    }
}

fn log_failure(sent: Result<()>) {
    if let Err(error) = sent {
        log::error!("cannot publish a job: {error:#}");
    }
}
