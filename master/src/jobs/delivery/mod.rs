//! Whose each connection is, which of them a job goes down, and the jobs that wait for one.
//! This does no I/O.
//!
//! A job is held for a minion only while the minion is certain to lack it, so no job runs twice.

mod held;
mod stored;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;
use saltern_common::ipc::Publication;
use saltern_common::{MinionId, crypto};

use held::HeldJob;
pub(super) use held::ReleasedJob;

use crate::net::ConnectionId;

/// The longest that is expected between a sign-in and the subscription that follows it.
const SIGN_IN_GAP: Duration = Duration::from_secs(15);
/// A held job waits this much longer for a connection that was opened in time to be identified.
const TIME_TO_IDENTIFY: Duration = Duration::from_secs(120);
const FIRST_RETRY: Duration = Duration::from_secs(15);
/// When a whole fleet signs in, answers are slow, and second probes would only add to that.
const RETRY_PER_UNIDENTIFIED: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct Delivery {
    next_id: ConnectionId,
    unidentified: BTreeMap<ConnectionId, Unidentified>,
    /// The first minion to answer on each connection, and when the connection was opened.
    identified: HashMap<ConnectionId, (MinionId, Timestamp)>,
    by_minion: HashMap<MinionId, Vec<ConnectionId>>,
    /// The identified connections that belong to proxy minions.
    proxies: HashMap<ConnectionId, Proxy>,
    /// The minions that have signed in, and have no identified connection yet.
    arriving: HashMap<MinionId, Arrival>,
    held: Vec<HeldJob>,
}

struct Unidentified {
    opened: Timestamp,
    secret: String,
    /// There is no probe until the peer has subscribed.
    next_probe: Option<Timestamp>,
    probes_sent: u32,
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
        if let Some(connection) = self.unidentified.get_mut(&id) {
            connection.next_probe.get_or_insert(now);
        }
    }

    /// Returns the minions whose last connection this was.
    pub(super) fn closed(&mut self, connection: ConnectionId) -> Vec<MinionId> {
        let proxy = self.proxies.remove(&connection);
        if self.unidentified.remove(&connection).is_some() || proxy.is_some() {
            // It will never be known which minions had their jobs through this connection.
            for held in &mut self.held {
                held.minions.retain(|_, sent| !sent.contains(&connection));
            }
        }
        let Some((first, _)) = self.identified.remove(&connection) else { return Vec::new() };
        let mut minions = proxy.map_or_else(|| vec![first], |proxy| Vec::from_iter(proxy.minions));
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

    pub(super) fn signed_in(&mut self, minion: MinionId, now: Timestamp) {
        if !self.is_connected(&minion) {
            let arrival = Arrival { signed_in: now, first_connection: self.next_id };
            self.arriving.entry(minion).or_insert(arrival).signed_in = now;
        }
    }

    /// Returns up to `limit` connections to probe now, each with its nonce.
    pub(super) fn probes(&mut self, now: Timestamp, limit: usize) -> Vec<(ConnectionId, String)> {
        let first_retry = FIRST_RETRY.max(RETRY_PER_UNIDENTIFIED * self.unidentified.len() as u32);
        let all = self.unidentified.iter_mut();
        let due = all.filter(|(_, connection)| connection.next_probe.is_some_and(|due| due <= now));
        let mut probes = Vec::new();
        for (id, connection) in due.take(limit) {
            let backoff = first_retry * 2u32.pow(connection.probes_sent.min(8));
            connection.next_probe = Some(now + backoff.min(LONGEST_RETRY));
            connection.probes_sent += 1;
            probes.push((*id, format!("probe-{id}-{}", connection.secret)));
        }
        probes
    }

    pub(super) fn has_unprobed(&self) -> bool {
        self.unidentified
            .values()
            .any(|connection| connection.next_probe.is_some() && connection.probes_sent == 0)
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
            self.unidentified.get(&id).filter(|connection| is_right(&connection.secret))?;
            let Unidentified { opened, secret, .. } = self.unidentified.remove(&id)?;
            self.identified.insert(id, (minion.clone(), opened));
            if is_proxy {
                self.proxies.insert(id, Proxy { secret, minions: [minion.clone()].into() });
            }
        }
        self.by_minion.entry(minion.clone()).or_default().push(id);
        self.arriving.remove(minion);
        for held in &mut self.held {
            let was_sent = |sent: &Range<_>| id < sent.end || held.proxies.contains(&id);
            if held.minions.get(minion).is_some_and(was_sent) {
                held.minions.remove(minion);
            }
        }
        self.identified.get(&id).map(|(_, opened)| *opened)
    }

    /// Drops the minion's jobs, and makes its connections unidentified again.
    pub(super) fn forget(&mut self, minion: &MinionId, secret: &str, now: Timestamp) {
        for held in &mut self.held {
            held.minions.remove(minion);
        }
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
        if !minions.is_empty() && self.has_room() {
            let proxies = connections.iter().filter(|id| self.proxies.contains_key(id)).copied();
            self.held.push(HeldJob {
                job: publication.job.clone(),
                until: now + publication.queue.unwrap_or(SIGN_IN_GAP),
                is_queued,
                minions,
                proxies: proxies.collect(),
                releasing: BTreeSet::new(),
            });
        } else if is_queued {
            return None;
        }
        Some(Route { connections, is_queued })
    }

    fn connections_for(&self, publication: &Publication) -> Vec<ConnectionId> {
        let concerned = || publication.expected.iter().chain(&publication.possible);
        let known = concerned().flat_map(|minion| self.connections_of(minion));
        let mut connections: Vec<_> = known.copied().collect();
        // A job to be queued goes only where it is known to be wanted. So a minion that is not
        // known to have it is known not to have it.
        if publication.queue.is_none() {
            connections.extend(self.unidentified.keys());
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

    /// Whether a minion that went away at `since` might be back, though that is not known yet.
    pub(super) fn may_be_back(&self, minion: &MinionId, since: Option<Timestamp>) -> bool {
        // A minion counts as gone only a moment after its old connection has closed.
        let is_new = |connection: &Unidentified| {
            since.is_none_or(|since| connection.opened + Duration::from_secs(1) >= since)
        };
        self.arriving.contains_key(minion)
            || self.unidentified.values().next_back().is_some_and(is_new)
    }
}
