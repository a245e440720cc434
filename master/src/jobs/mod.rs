//! The one way out for a job, whoever starts it.
//!
//! | Step | File |
//! |---|---|
//! | Find out whose each connection is | [`connections`] |
//! | Choose a job's connections, and hold it for minions that are away | [`delivery`], [`queue`] |
//! | In a cluster, pass it to the other masters | [`shared`], [`locations`] |
//! | Hold it back from minions that have yet to fetch a new publish key | [`rekeying`] |
//! | Give it its serial, seal it and write it | [`publisher`], [`signer`] |
//!
//! The master's own jobs for whole targets begin in [`own`] and [`pillar_refresh`].

mod connections;
mod delivery;
mod locations;
pub(crate) mod own;
mod pillar_refresh;
mod publisher;
mod queue;
mod rekeying;
mod shared;
mod signer;
#[cfg(test)]
pub(crate) mod testing;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
pub(crate) use connections::ProbeAnswer;
use delivery::Delivery;
use jiff::Timestamp;
pub(crate) use locations::Locations;
pub(crate) use pillar_refresh::PillarRefresher;
pub(crate) use publisher::Publisher;
use rekeying::{Outgoing, Rekeying};
use saltern_common::ipc::{Keys, Publication};
use saltern_common::{Jid, JidSequence, Map, MinionId, msgpack, topic};
use saltern_config::cluster::MAX_MASTERS;
pub(crate) use shared::ToQueue;
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::events::Bus;
use crate::format::v1::jobs as wire;
use crate::metrics::Metrics;
use crate::peers::Peers;
use crate::shared::{LiveConfig, UpgradeGate};
use crate::sys::clock;

const TICK: Duration = Duration::from_millis(200);

pub(crate) struct Jobs {
    live: LiveConfig,
    metrics: Metrics,
    gate: UpgradeGate,
    bus: Bus,
    publisher: Publisher,
    jids: RefCell<JidSequence>,
    delivery: RefCell<Delivery>,
    rekeying: RefCell<Rekeying>,
    /// When queued jobs may next be taken off the disk. It is `None` while that is being done.
    next_release: Cell<Option<Instant>>,
    /// This is notified when a connection is ready for its probe.
    wake: Notify,
    pub(crate) peers: Option<Rc<Peers>>,
    pub(crate) locations: RefCell<Locations>,
    /// Whether this master is leaving its cluster, so that jobs had better go through another.
    pub(crate) is_leaving: Cell<bool>,
    /// The jobs that were just sent, and have yet to be put in the cluster's queue.
    to_queue: RefCell<Vec<ToQueue>>,
}

/// What [`Jobs::publish`] did with a job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Published {
    /// It was sent to the minions that are connected.
    Sent,
    /// It was also queued for at least one minion that is not.
    SentAndQueued,
}

impl Jobs {
    pub(crate) fn new(
        live: LiveConfig,
        metrics: Metrics,
        gate: UpgradeGate,
        bus: Bus,
        publisher: Publisher,
        peers: Option<Rc<Peers>>,
    ) -> Rc<Self> {
        Rc::new(Self {
            live,
            metrics,
            gate,
            bus,
            publisher,
            jids: RefCell::default(),
            delivery: RefCell::default(),
            rekeying: RefCell::default(),
            next_release: Cell::new(Some(Instant::now())),
            wake: Notify::new(),
            peers,
            locations: RefCell::default(),
            is_leaving: Cell::new(false),
            to_queue: RefCell::default(),
        })
    }

    /// Probes new connections, and sends or drops the jobs that wait. This never returns.
    ///
    /// `save_queue` stores the changes of the queue, and says whether it could.
    pub(crate) async fn run(self: Rc<Self>, save_queue: impl AsyncFn() -> bool + Clone + 'static) {
        let mut last_tick = Instant::now();
        loop {
            let has_more_probes = self.send_probes();
            let until_tick = TICK.saturating_sub(last_tick.elapsed());
            if has_more_probes {
                let _ = timeout(until_tick, self.publisher.until_backlog_is_short()).await;
            } else {
                let _ = timeout(until_tick, self.wake.notified()).await;
            }
            if last_tick.elapsed() >= TICK {
                last_tick = Instant::now();
                self.release_rekeyed(clock::now());
                self.release_held(&save_queue);
                self.expire_held();
                self.locations.borrow_mut().expire(clock::now());
            }
        }
    }

    /// Writes each job to its connections, once it is sealed. This never returns.
    pub(crate) async fn keep_writing(self: Rc<Self>) {
        self.publisher.run().await;
    }

    /// Whoever has many jobs to send waits for this between lots, and so delays no operator's job.
    pub(crate) async fn until_backlog_is_short(&self) {
        self.publisher.until_backlog_is_short().await;
    }

    /// Puts every job that has a serial in its connections' outboxes, for an upgrade. Returns
    /// false, and does nothing, if that would take long.
    pub(crate) fn try_flush(&self) -> bool {
        let is_short = self.publisher.is_backlog_short();
        if is_short {
            self.publisher.write_all_now();
        }
        is_short
    }

    /// Reserves `count` jids, a microsecond apart, and returns the time of the first.
    pub(crate) fn reserve_jids(&self, count: u32) -> Timestamp {
        let mut jids = self.jids.borrow_mut();
        match &self.peers {
            Some(peers) => {
                jids.reserve_in_slot(Timestamp::now(), count, peers.slot, MAX_MASTERS as u32)
            }
            None => jids.reserve(Timestamp::now(), count),
        }
    }

    pub(crate) fn next_jid(&self) -> Jid {
        Jid::at(self.reserve_jids(1))
    }

    /// Sends a job that a worker has checked and recorded.
    pub(crate) fn publish(
        &self,
        publication: &Publication,
        reaction_depth: Option<u32>,
    ) -> Result<Published> {
        ensure!(self.publisher.has_room(), "too many jobs are waiting to be signed; try again");
        if let Some(peers) = &self.peers {
            ensure!(
                publication.queue.is_none() || self.delivery.borrow().held.has_room(),
                "too many jobs are queued"
            );
            return Ok(self.publish_to_all(peers, publication, reaction_depth));
        }
        let route = self.delivery.borrow_mut().route(publication, clock::now());
        let route = route.context("too many jobs are queued")?;
        self.send(Outgoing {
            job: publication.job.clone(),
            topics: publication.topics.clone(),
            connections: route.connections,
        });
        self.metrics.jobs.inc();
        Ok(if route.is_queued { Published::SentAndQueued } else { Published::Sent })
    }

    /// Sends a job that no other minion may read. It goes down no unidentified connection, unless
    /// probes are off, since then no connection is ever identified.
    pub(crate) fn send_privately(&self, minion: &MinionId, job: &Map) {
        let job = msgpack::encode_map(job).into();
        if let Some(peers) = &self.peers {
            return self.send_as_leader(peers, minion, job);
        }
        let topics = self.broadcast_topic();
        if self.uses_probes() {
            let connections = self.delivery.borrow().connections_of(minion).to_vec();
            self.send(Outgoing { job, topics, connections });
            self.metrics.jobs.inc();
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
        if let Err(error) = self.publish(&publication, None) {
            log::error!("cannot publish a job: {error:#}");
        }
    }

    /// Seals every later job with the new publish key.
    pub(crate) fn rotate(&self, keys: &Keys) -> Result<()> {
        self.publisher.rotate(keys)?;
        let first_new = self.delivery.borrow().next_id();
        let unanswered = self.rekeying.borrow_mut().rotated(first_new, clock::now());
        self.probe_for_key(unanswered);
        Ok(())
    }

    /// Sends a slice of the jobs that have waited for a new publish key, and are due by `time`.
    /// Returns whether there were any.
    pub(crate) fn release_rekeyed(&self, time: Timestamp) -> bool {
        let released = self.rekeying.borrow_mut().release(time);
        let is_any = !released.is_empty();
        for outgoing in released {
            self.publisher.submit(outgoing);
        }
        is_any
    }

    /// Whether this master fires the events that each master of a cluster could.
    pub(crate) fn is_speaker(&self) -> bool {
        self.peers.as_ref().is_none_or(|peers| peers.is_speaker.get())
    }

    pub(crate) fn uses_probes(&self) -> bool {
        self.live.running().config().saltern.probes
    }

    pub(crate) fn connection_count(&self) -> usize {
        self.publisher.publish_port.len()
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.publisher.is_flushed()
    }

    fn send(&self, mut outgoing: Outgoing) {
        if self.uses_probes() {
            let delivery = self.delivery.borrow();
            let is_identified = |connection| delivery.is_identified(connection);
            let to_probe =
                self.rekeying.borrow_mut().hold_back(&mut outgoing, is_identified, clock::now());
            self.probe_for_key(to_probe);
        }
        self.publisher.submit(outgoing);
    }

    fn broadcast_topic(&self) -> Option<Vec<String>> {
        self.live.running().config().zmq_filtering.then(topic::broadcast)
    }

    pub(crate) fn pack(&self) -> (wire::Delivery, wire::Rekeying, wire::Jids) {
        let jids = wire::Jids { last_microsecond: self.jids.borrow().last_microsecond() };
        (self.delivery.borrow().pack(), self.rekeying.borrow().pack(), jids)
    }

    pub(crate) fn unpack(
        &self,
        delivery: wire::Delivery,
        rekeying: wire::Rekeying,
        jids: &wire::Jids,
    ) {
        self.delivery.replace(Delivery::unpack(delivery));
        self.rekeying.replace(Rekeying::unpack(rekeying));
        self.jids.replace(JidSequence::after(jids.last_microsecond));
    }
}
