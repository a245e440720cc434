//! Whose each connection is, which of them a job goes down, and the jobs that wait for one.
//! This does no I/O.
//!
//! A job is held for a minion only while the minion is certain to lack it, so no job runs twice.

mod held;
mod moves;
mod release;
mod stored;
#[cfg(test)]
mod tests;
mod unidentified;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use saltern_common::ipc::Publication;
use saltern_common::{MinionId, crypto};

use held::{Held, HeldJob};
pub(super) use release::ReleasedJob;
use unidentified::{FIRST_RETRY, Strangers, Unidentified};

use crate::net::ConnectionId;

/// The longest that is expected between a sign-in and the subscription that follows it.
const SIGN_IN_GAP: Duration = Duration::from_secs(15);
/// A held job waits this much longer for a connection that was opened in time to be identified.
const TIME_TO_IDENTIFY: Duration = Duration::from_secs(120);

#[derive(Default)]
pub(super) struct Delivery {
    next_id: ConnectionId,
    unidentified: Strangers,
    /// The first minion to answer on each connection, and when the connection was opened.
    identified: HashMap<ConnectionId, (MinionId, Timestamp)>,
    by_minion: HashMap<MinionId, Vec<ConnectionId>>,
    /// The identified connections that belong to proxy minions.
    proxies: HashMap<ConnectionId, Proxy>,
    /// The minions that have signed in, and have no identified connection yet.
    arriving: HashMap<MinionId, Arrival>,
    pub(super) held: Held,
    /// The minions that have connected while jobs were held for them.
    back: BTreeSet<MinionId>,
    /// The connections that this master is about to close, as it leaves its cluster.
    closing: BTreeSet<ConnectionId>,
}

/// A deltaproxy has many minions on one connection. Each answers the same probe, in its own time.
struct Proxy {
    secret: String,
    minions: BTreeSet<MinionId>,
}

#[derive(Clone, Copy)]
struct Arrival {
    signed_in: Timestamp,
    /// The minion's connection has this id, or a higher one.
    first_connection: ConnectionId,
}

#[derive(Default)]
pub(super) struct Route {
    pub(super) connections: Vec<ConnectionId>,
    pub(super) is_queued: bool,
}

impl Delivery {
    pub(super) fn next_id(&self) -> ConnectionId {
        self.next_id
    }

    pub(super) fn opened(&mut self, secret: String, now: Timestamp) -> ConnectionId {
        let id = self.next_id;
        self.next_id += 1;
        let connection = Unidentified { opened: now, secret, next_probe: None, probes_sent: 0 };
        self.unidentified.insert(id, connection);
        id
    }

    pub(super) fn subscribed(&mut self, id: ConnectionId, now: Timestamp) {
        self.unidentified.subscribed(id, now);
    }

    /// Returns the minions whose last connection this was.
    pub(super) fn closed(&mut self, connection: ConnectionId) -> Vec<MinionId> {
        let mut minions = self.minions_of(connection);
        let is_proxy = self.proxies.remove(&connection).is_some();
        if self.unidentified.remove(connection).is_some() || is_proxy {
            self.drop_waits_behind(connection);
        }
        self.identified.remove(&connection);
        self.closing.remove(&connection);
        for minion in &minions {
            let others = self.by_minion.entry(minion.clone()).or_default();
            others.retain(|other| *other != connection);
            if others.is_empty() {
                self.by_minion.remove(minion);
            }
        }
        minions.retain(|minion| !self.is_connected(minion));
        minions
    }

    /// It will never be known which minions had their jobs through this connection. A queued job
    /// went down none that was in doubt.
    fn drop_waits_behind(&mut self, connection: ConnectionId) {
        let mut waits = Vec::new();
        for (number, held) in self.held.iter().filter(|(_, held)| !held.is_queued) {
            let behind = held.minions.iter().filter(|(_, sent)| sent.contains(&connection));
            waits.extend(behind.map(|(minion, _)| (number, minion.clone())));
        }
        for (number, minion) in waits {
            self.held.remove_wait(number, &minion);
        }
    }

    fn minions_of(&self, connection: ConnectionId) -> Vec<MinionId> {
        match self.proxies.get(&connection) {
            Some(proxy) => proxy.minions.iter().cloned().collect(),
            None => {
                Vec::from_iter(self.identified.get(&connection).map(|(first, _)| first.clone()))
            }
        }
    }

    /// Ends the minion's wait for each job that `is_over` picks.
    fn end_waits(&mut self, minion: &MinionId, is_over: impl Fn(&HeldJob) -> bool) {
        let over = self.held.of(minion).filter(|(_, held)| is_over(held));
        for number in Vec::from_iter(over.map(|(number, _)| number)) {
            self.held.remove_wait(number, minion);
        }
    }

    pub(super) fn signed_in(&mut self, minion: MinionId, now: Timestamp) {
        if !self.is_connected(&minion) {
            let arrival = Arrival { signed_in: now, first_connection: self.next_id };
            self.arriving.entry(minion).or_insert(arrival).signed_in = now;
        }
    }

    /// Returns a connection to probe now, with its nonce.
    pub(super) fn next_probe(&mut self, now: Timestamp) -> Option<(ConnectionId, String)> {
        self.unidentified.next_probe(now)
    }

    pub(super) fn has_unprobed(&self) -> bool {
        self.unidentified.has_unprobed()
    }

    /// Returns the time at which the connection was opened, if the nonce is that of one.
    pub(super) fn identify(
        &mut self,
        minion: &MinionId,
        nonce: &str,
        is_proxy: bool,
    ) -> Option<Timestamp> {
        let (id, secret) = nonce.strip_prefix("probe-")?.split_once('-')?;
        let id = id.parse().ok()?;
        let is_right = |known: &str| crypto::same_bytes(known.as_bytes(), secret.as_bytes());
        if let Some(proxy) = self.proxies.get_mut(&id) {
            let is_new =
                is_proxy && is_right(&proxy.secret) && proxy.minions.insert(minion.clone());
            if !is_new {
                return None;
            }
        } else {
            self.unidentified.get(id).filter(|connection| is_right(&connection.secret))?;
            let Unidentified { opened, secret, .. } = self.unidentified.remove(id)?;
            self.identified.insert(id, (minion.clone(), opened));
            if is_proxy {
                self.proxies.insert(id, Proxy { secret, minions: [minion.clone()].into() });
            }
        }
        self.by_minion.entry(minion.clone()).or_default().push(id);
        self.arriving.remove(minion);
        self.end_waits(minion, |held| {
            held.proxies.contains(&id) || held.minions.get(minion).is_some_and(|sent| id < sent.end)
        });
        if self.held.of(minion).next().is_some() {
            self.back.insert(minion.clone());
        }
        self.identified.get(&id).map(|(_, opened)| *opened)
    }

    /// Drops the minion's jobs, and makes its connections unidentified again.
    pub(super) fn forget(&mut self, minion: &MinionId, secret: &str, now: Timestamp) {
        self.end_waits(minion, |_| true);
        for id in self.by_minion.remove(minion).unwrap_or_default() {
            if let Some(proxy) = self.proxies.get_mut(&id).filter(|proxy| proxy.minions.len() > 1) {
                proxy.minions.remove(minion);
                continue;
            }
            self.proxies.remove(&id);
            self.identified.remove(&id);
            let next_probe = Some(now + FIRST_RETRY);
            self.unidentified.insert(
                id,
                Unidentified { opened: now, secret: secret.into(), next_probe, probes_sent: 1 },
            );
        }
    }

    /// Chooses the connections for a job, and holds it for the minions that are to have it later.
    /// Returns `None` if the job is to be queued, and there is no room.
    pub(super) fn route(&mut self, publication: &Publication, now: Timestamp) -> Option<Route> {
        let connections = self.connections_for(publication);
        let minions = self.minions_to_hold_for(publication);
        let is_queued = publication.queue.is_some() && !minions.is_empty();
        if !minions.is_empty() && self.held.has_room() {
            let proxies = connections.iter().filter(|id| self.proxies.contains_key(id)).copied();
            self.held.insert(HeldJob {
                job: publication.job.clone(),
                until: now + publication.queue.unwrap_or(SIGN_IN_GAP),
                is_queued,
                minions,
                proxies: proxies.collect(),
            });
        } else if is_queued {
            return None;
        }
        Some(Route { connections, is_queued })
    }

    pub(super) fn connections_for(&self, publication: &Publication) -> Vec<ConnectionId> {
        let concerned = || publication.expected.iter().chain(&publication.possible);
        let known = concerned().flat_map(|minion| self.connections_of(minion));
        let mut connections: Vec<_> = known.copied().collect();
        // A job to be queued goes only where it is known to be wanted. So a minion that is not
        // known to have it is known not to have it.
        if publication.queue.is_none() {
            connections.extend(self.unidentified.iter().map(|(id, _)| id));
            // A minion that is not known to be anywhere may be behind any proxy.
            if !self.proxies.is_empty() && concerned().any(|minion| !self.is_connected(minion)) {
                connections.extend(self.proxies.keys());
            }
        }
        if !self.proxies.is_empty() {
            connections.sort_unstable();
            connections.dedup();
        }
        connections
    }

    /// Each minion comes with the connections that are sent the job now, and may be its own.
    fn minions_to_hold_for(
        &self,
        publication: &Publication,
    ) -> BTreeMap<MinionId, Range<ConnectionId>> {
        let Publication { expected, possible, queue, .. } = publication;
        if queue.is_some() {
            let absent = expected.iter().filter(|minion| !self.is_connected(minion));
            return absent.map(|minion| (minion.clone(), 0..0)).collect();
        }
        let if_arriving = |minion: &MinionId| {
            let arrival = self.arriving.get(minion)?;
            Some((minion.clone(), arrival.first_connection..self.next_id))
        };
        expected.iter().chain(possible).filter_map(if_arriving).collect()
    }

    pub(super) fn is_identified(&self, connection: ConnectionId) -> bool {
        self.identified.contains_key(&connection)
    }

    pub(super) fn connections_of(&self, minion: &MinionId) -> &[ConnectionId] {
        self.by_minion.get(minion).map_or(&[], Vec::as_slice)
    }

    pub(super) fn is_connected(&self, minion: &MinionId) -> bool {
        self.by_minion.contains_key(minion)
    }

    pub(super) fn has_place(&self, minion: &MinionId) -> bool {
        self.is_connected(minion) || self.arriving.contains_key(minion)
    }

    /// Returns the minions that are connected, or have just signed in.
    pub(super) fn places(&self) -> impl Iterator<Item = &MinionId> {
        self.by_minion.keys().chain(self.arriving.keys())
    }

    pub(super) fn place_count(&self) -> usize {
        self.by_minion.len() + self.arriving.len()
    }

    /// Whether a minion that went away at `since` might be back, though that is not known yet.
    pub(super) fn may_be_back(&self, minion: &MinionId, since: Option<Timestamp>) -> bool {
        // A minion counts as gone only a moment after its old connection has closed.
        let is_new = |(_, connection): (_, &Unidentified)| {
            since.is_none_or(|since| connection.opened + Duration::from_secs(1) >= since)
        };
        self.arriving.contains_key(minion)
            || self.unidentified.iter().next_back().is_some_and(is_new)
    }
}
