//! Finds out whose each connection to the publish port is.
//!
//! A subscriber never says who it is. So each is sent a probe, a job with a nonce that only it
//! receives, and the authenticated return of that job names the minion.

use std::io;
use std::net::IpAddr;

use anyhow::Result;
use jiff::Timestamp;
use saltern_common::{MinionId, crypto, msgpack, probe};

use super::Jobs;
use super::rekeying::Outgoing;
use super::rekeying::Rekeying;
use crate::net::ConnectionId;
use crate::sys::clock;

/// A minion's answer to a probe.
pub(crate) struct ProbeAnswer {
    pub(crate) minion: MinionId,
    pub(crate) nonce: String,
    /// A proxy minion may share its connection with others.
    pub(crate) is_proxy: bool,
}

impl Jobs {
    pub(crate) fn opened(&self) -> io::Result<ConnectionId> {
        let secret = crypto::nonce().map_err(io::Error::other)?;
        Ok(self.delivery.borrow_mut().opened(secret, clock::now()))
    }

    pub(crate) fn subscribed(&self, connection: ConnectionId) {
        self.delivery.borrow_mut().subscribed(connection, clock::now());
        self.wake.notify_one();
    }

    /// Returns the minions whose last connection this was.
    pub(crate) fn closed(&self, connection: ConnectionId) -> Vec<MinionId> {
        self.rekeying.borrow_mut().closed(connection, clock::now());
        self.delivery.borrow_mut().closed(connection)
    }

    pub(crate) fn signed_in(&self, minion: &MinionId) {
        let mut delivery = self.delivery.borrow_mut();
        self.rekeying.borrow_mut().signed_in(delivery.connections_of(minion), clock::now());
        if self.uses_probes() && !self.locations.borrow().has(minion) {
            delivery.signed_in(minion.clone(), clock::now());
        }
    }

    /// Returns the time at which the connection was opened, if the answer identifies one.
    pub(crate) fn identify(&self, answer: &ProbeAnswer) -> Option<Timestamp> {
        let mut delivery = self.delivery.borrow_mut();
        let mut rekeying = self.rekeying.borrow_mut();
        if answer.nonce == self.key_nonce(&rekeying) {
            rekeying.answered(delivery.connections_of(&answer.minion), clock::now());
            return None;
        }
        let opened = delivery.identify(&answer.minion, &answer.nonce, answer.is_proxy)?;
        self.locations.borrow_mut().arrived(&answer.minion);
        Some(opened)
    }

    /// Returns the address of the minion's newest connection to this master.
    pub(crate) fn address_of(&self, minion: &MinionId) -> Option<IpAddr> {
        let connection = *self.delivery.borrow().connections_of(minion).last()?;
        self.publisher.publish_port.address_of(connection)
    }

    /// The minion's key is gone. The next holder of its id inherits no connection and no job.
    pub(crate) fn forget(&self, minion: &MinionId) -> Result<()> {
        self.delivery.borrow_mut().forget(minion, &crypto::nonce()?, clock::now());
        Ok(())
    }

    /// Whether the minion is connected to any master, and is not being let go.
    pub(crate) fn is_connected(&self, minion: &MinionId) -> bool {
        self.connected_here_since(minion).is_some() || self.locations.borrow().has(minion)
    }

    /// Whether the minion may sign in under `max_minions`. One that has just signed in holds its
    /// place until it has connected.
    pub(crate) fn has_room_for(&self, minion: &MinionId) -> bool {
        let limit = self.live.running().config().max_minions.count();
        let delivery = self.delivery.borrow();
        let locations = self.locations.borrow();
        if limit == 0 || delivery.has_place(minion) || locations.has(minion) {
            return true;
        }
        if delivery.place_count() + locations.count() < limit {
            return true;
        }
        // In a cluster, a minion may be connected to several masters.
        let is_shared = locations.count() > 0;
        is_shared
            && delivery.places().filter(|id| !locations.has(id)).count() + locations.distinct()
                < limit
    }

    /// Whether a minion that went away at `since` may be behind a connection that is unidentified.
    pub(crate) fn may_be_back(&self, minion: &MinionId, since: Option<Timestamp>) -> bool {
        !self.uses_probes() || self.delivery.borrow().may_be_back(minion, since)
    }

    pub(crate) fn has_unidentified_connections(&self) -> bool {
        self.delivery.borrow().has_unidentified()
    }

    pub(crate) fn has_unprobed_connections(&self) -> bool {
        self.delivery.borrow().has_unprobed()
    }

    /// Sends the probes that are due while the signer has time, and says whether more may be due.
    pub(super) fn send_probes(&self) -> bool {
        if !self.uses_probes() {
            return false;
        }
        while self.publisher.is_backlog_short() {
            let probe = self.delivery.borrow_mut().next_probe(clock::now());
            let Some((connection, nonce)) = probe else { return false };
            self.probe(&nonce, vec![connection]);
        }
        true
    }

    /// Sends a probe that minions can only answer once they have fetched the new publish key.
    pub(super) fn probe_for_key(&self, connections: Vec<ConnectionId>) {
        if !connections.is_empty() {
            self.probe(&self.key_nonce(&self.rekeying.borrow()), connections);
        }
    }

    /// The answer may come through any master, so in a cluster the nonce says whose probe it was.
    fn key_nonce(&self, rekeying: &Rekeying) -> String {
        let own = self.peers.as_ref().map(|peers| format!("-{}", peers.slot));
        rekeying.nonce() + &own.unwrap_or_default()
    }

    fn probe(&self, nonce: &str, connections: Vec<ConnectionId>) {
        let has_syndics = self.live.running().config().order_masters;
        let make = if has_syndics { probe::job_above_syndics } else { probe::job };
        let job = msgpack::encode_map(&make(&self.next_jid(), nonce)).into();
        let topics = self.broadcast_topic();
        self.publisher.submit(Outgoing { job, topics, connections });
    }
}
