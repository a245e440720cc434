//! The way from any part of this master to the other masters of its cluster, and to etcd.
//!
//! This module only sends, and keeps what the parts need to know. `cluster` receives, and keeps
//! that knowledge up to date. A master that is in no cluster has no [`Peers`].

mod agreement;
pub(crate) mod cache_files;
mod calls;
mod copier;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

pub(crate) use agreement::Agreement;
use bytes::Bytes;
pub(crate) use calls::Responder;
use copier::Copier;
use saltern_cluster::links::{Lane, Links};
use saltern_cluster::{ClusterSecret, Records};
use saltern_common::MinionId;
use serde::Serialize;
use tokio::sync::Notify;

use crate::format::v1::cluster as wire;
use crate::format::v1::cluster::messages::{Heartbeat, Message};
use crate::metrics::Metrics;
use crate::shared::{Lead, LiveConfig};

/// A master that has missed this much of its heartbeats is not chosen for what another can do.
const DOUBT_AFTER: Duration = Duration::from_millis(750);

pub(crate) struct Peers {
    pub(crate) name: String,
    /// The slot of time from which this master takes its jids.
    pub(crate) slot: u32,
    /// A number that no other process has.
    pub(crate) process: u64,
    pub(crate) links: Links,
    pub(crate) agreement: Agreement,
    pub(crate) copier: Copier,
    /// The masters whose heartbeats come.
    pub(crate) linked: RefCell<BTreeMap<String, Linked>>,
    /// Whether this master fires the events that every master could, such as a member's failure.
    /// That is the leader, and a stand-in while there is none.
    pub(crate) is_speaker: Cell<bool>,
    /// This is notified when a heartbeat has come, a master has gone, or a record has changed.
    pub(crate) changed: Notify,
    calls: calls::Calls,
    secret: ClusterSecret,
}

pub(crate) struct Linked {
    pub(crate) heartbeat: Heartbeat,
    pub(crate) heard: Instant,
    /// The stream that its messages come in.
    pub(crate) stream: u64,
}

/// What a master has once it has joined.
#[derive(Clone)]
pub(crate) struct Connections {
    pub(crate) name: String,
    pub(crate) slot: u32,
    pub(crate) links: Links,
    pub(crate) records: Records,
    pub(crate) secret: ClusterSecret,
}

pub(crate) fn encode(value: &impl Serialize) -> Bytes {
    rmp_serde::to_vec_named(value).expect("messages always serialize").into()
}

impl Peers {
    pub(crate) fn new(
        Connections { name, slot, links, records, secret }: Connections,
        live: &LiveConfig,
        metrics: &Metrics,
        lead: Lead,
    ) -> io::Result<Rc<Self>> {
        let process = RandomState::new().hash_one(());
        Ok(Rc::new(Self {
            name,
            slot,
            process,
            copier: Copier::start(live.running().config(), links.clone(), metrics.clone())?,
            links,
            agreement: Agreement::new(records, lead),
            linked: RefCell::default(),
            is_speaker: Cell::new(false),
            changed: Notify::new(),
            calls: calls::Calls::after(process),
            secret,
        }))
    }

    pub(crate) fn broadcast(&self, message: &Message) {
        self.links.broadcast(Lane::Control, &encode(message), None);
    }

    pub(crate) fn send(&self, name: &str, message: &Message) {
        self.links.send(name, Lane::Control, encode(message));
    }

    pub(crate) fn linked_names(&self) -> Vec<String> {
        self.linked.borrow().keys().cloned().collect()
    }

    pub(crate) fn heartbeat_of(&self, name: &str) -> Option<Heartbeat> {
        Some(self.linked.borrow().get(name)?.heartbeat.clone())
    }

    /// Returns the other masters that are known to be well just now, and are staying.
    pub(crate) fn dependable(&self) -> Vec<String> {
        let is_connected = |name: &str| {
            self.links.status(name, Lane::Control).is_some_and(|link| link.error.is_none())
        };
        let linked = self.linked.borrow();
        let dependable = linked.iter().filter(|(name, peer)| {
            peer.heard.elapsed() < DOUBT_AFTER && !peer.heartbeat.is_leaving && is_connected(name)
        });
        dependable.map(|(name, _)| name.clone()).collect()
    }

    /// Returns once `holds`, or false after `limit`.
    pub(crate) async fn wait_until(&self, limit: Duration, holds: impl Fn() -> bool) -> bool {
        let wait = async {
            while !holds() {
                self.changed.notified().await;
            }
        };
        tokio::time::timeout(limit, wait).await.is_ok()
    }

    pub(crate) fn pack(
        &self,
        locations: wire::Locations,
        unshared: BTreeSet<MinionId>,
    ) -> wire::HandOver {
        let agreement = &self.agreement;
        let own_writes = agreement.term().map_or(0, |_| agreement.written.get());
        let linked = self.linked.borrow();
        let pack = |peer: &Linked| (peer.stream, peer.heartbeat.clone());
        wire::HandOver {
            secret: self.secret.clone(),
            slot: self.slot,
            links: self.links.pack(),
            lease: self.agreement.lease.get(),
            has_enlisted: self.agreement.has_enlisted.get(),
            is_speaker: self.is_speaker.get(),
            linked: linked.iter().map(|(name, peer)| (name.clone(), pack(peer))).collect(),
            locations,
            members_known: own_writes
                .max(agreement.followed.get())
                .max(agreement.members_known.get()),
            unshared,
        }
    }

    pub(crate) fn unpack(&self, packed: &wire::HandOver) {
        self.agreement.lease.set(packed.lease);
        self.agreement.has_enlisted.set(packed.has_enlisted);
        self.is_speaker.set(packed.is_speaker);
        self.agreement.members_known.set(packed.members_known);
        for (name, (stream, heartbeat)) in packed.linked.clone() {
            let peer = Linked { heartbeat, heard: Instant::now(), stream };
            self.linked.borrow_mut().insert(name, peer);
        }
    }
}
