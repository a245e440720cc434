//! Whose each connection is, which of them a job goes down, and the jobs that wait for one. No I/O.
//!
//! A job is held for a minion only while it is certain not to have reached it, so none runs twice.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::ipc::Publication;
use saltern_common::{MinionId, crypto};
use serde::{Deserialize, Serialize};

/// They rise in the order in which connections are opened.
pub(crate) type ConnectionId = u64;

/// From a sign-in to the subscription that follows it.
const SIGN_IN_GAP: Duration = Duration::from_secs(15);
/// For a connection that was opened in time to say whose it is.
const IDENTIFYING: Duration = Duration::from_secs(120);
const FIRST_RETRY: Duration = Duration::from_secs(15);
/// When a whole fleet signs in, answers are slow, and a second probe for each would only add to that.
const RETRY_PER_STRANGER: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_secs(300);
const MAX_HELD_JOBS: usize = 10_000;
const MAX_HELD_BYTES: usize = 32 << 20;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Delivery {
    next_id: ConnectionId,
    unidentified: BTreeMap<ConnectionId, Stranger>,
    identified: HashMap<ConnectionId, (MinionId, Timestamp)>,
    by_minion: HashMap<MinionId, Vec<ConnectionId>>,
    /// Those of the identified that belong to proxy minions.
    #[serde(default)]
    proxies: HashMap<ConnectionId, Proxy>,
    /// Those that have signed in and have no connection yet: when, and the first id that it can have.
    arriving: HashMap<MinionId, (Timestamp, ConnectionId)>,
    held: Vec<Held>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Stranger {
    opened: Timestamp,
    secret: String,
    /// `None` until it has subscribed.
    next_probe: Option<Timestamp>,
    probes_sent: u32,
}

/// A deltaproxy has many minions on one connection. Each answers the same probe, in its own time.
#[derive(Clone, Serialize, Deserialize)]
struct Proxy {
    secret: String,
    minions: BTreeSet<MinionId>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Held {
    pub(crate) job: Bytes,
    /// A minion must have opened its connection by then.
    until: Timestamp,
    /// By `--queue`, so it outlives the master.
    pub(crate) is_queued: bool,
    /// Each with the connections that were sent the job, and might turn out to be its own.
    pub(crate) minions: BTreeMap<MinionId, Range<ConnectionId>>,
    /// The proxies' connections that were sent the job, and so gave it to all their minions.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    proxies: BTreeSet<ConnectionId>,
    /// Those of `minions` that are being taken off the disk, to be sent the job.
    #[serde(skip)]
    releasing: BTreeSet<MinionId>,
}

#[derive(Default)]
pub(crate) struct Route {
    pub(crate) connections: Vec<ConnectionId>,
    pub(crate) is_queued: bool,
}

impl Delivery {
    pub(crate) fn with_queued(held: Vec<Held>) -> Self {
        Self { held, ..Self::default() }
    }

    /// As they are to be stored.
    pub(crate) fn queued(&self) -> Vec<Held> {
        let mut queued: Vec<_> = self.held.iter().filter(|held| held.is_queued).cloned().collect();
        for held in &mut queued {
            held.minions.retain(|minion, _| !held.releasing.contains(minion));
            held.proxies.clear();
        }
        queued.retain(|held| !held.minions.is_empty());
        queued
    }

    pub(crate) fn next_id(&self) -> ConnectionId {
        self.next_id
    }

    pub(crate) fn opened(&mut self, secret: String, now: Timestamp) -> ConnectionId {
        self.unidentified.insert(
            self.next_id,
            Stranger { opened: now, secret, next_probe: None, probes_sent: 0 },
        );
        self.next_id += 1;
        self.next_id - 1
    }

    pub(crate) fn subscribed(&mut self, connection: ConnectionId, now: Timestamp) {
        self.unidentified
            .get_mut(&connection)
            .map(|stranger| stranger.next_probe.get_or_insert(now));
    }

    /// Gives the minions whose last connection this was.
    pub(crate) fn closed(&mut self, connection: ConnectionId) -> Vec<MinionId> {
        let proxy = self.proxies.remove(&connection);
        if self.unidentified.remove(&connection).is_some() || proxy.is_some() {
            // We shall never know who else had it.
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

    pub(crate) fn signed_in(&mut self, minion: MinionId, now: Timestamp) {
        if !self.by_minion.contains_key(&minion) {
            self.arriving.entry(minion).or_insert((now, self.next_id)).0 = now;
        }
    }

    /// Up to `limit` connections to probe now, each with its nonce.
    pub(crate) fn probes(&mut self, now: Timestamp, limit: usize) -> Vec<(ConnectionId, String)> {
        let first_retry = FIRST_RETRY.max(RETRY_PER_STRANGER * self.unidentified.len() as u32);
        let due = self
            .unidentified
            .iter_mut()
            .filter(|(_, stranger)| stranger.next_probe.is_some_and(|due| due <= now));
        let send = |(id, stranger): (&ConnectionId, &mut Stranger)| {
            stranger.next_probe =
                Some(now + LONGEST_RETRY.min(first_retry * 2u32.pow(stranger.probes_sent.min(8))));
            stranger.probes_sent += 1;
            (*id, format!("probe-{id}-{}", stranger.secret))
        };
        due.take(limit).map(send).collect()
    }

    pub(crate) fn has_unprobed(&self) -> bool {
        self.unidentified
            .values()
            .any(|stranger| stranger.next_probe.is_some() && stranger.probes_sent == 0)
    }

    /// Gives the time at which the connection was opened, if the nonce is that of one.
    pub(crate) fn identify(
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
            is_new.then_some(())?;
        } else {
            self.unidentified.get(&id).filter(|stranger| is_right(&stranger.secret))?;
            let Stranger { opened, secret, .. } = self.unidentified.remove(&id)?;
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

    /// Its key is gone, and the next holder of its id must inherit neither its connections nor its jobs.
    pub(crate) fn forget(&mut self, minion: &MinionId, secret: &str, now: Timestamp) {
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
                Stranger { opened: now, secret: secret.into(), next_probe, probes_sent: 1 },
            );
        }
    }

    /// `None` if there is no room to queue it.
    pub(crate) fn route(&mut self, publication: &Publication, now: Timestamp) -> Option<Route> {
        let Publication { job, expected, possible, queue, .. } = publication;
        let concerned = || expected.iter().chain(possible);
        let known = concerned().filter_map(|minion| self.by_minion.get(minion)).flatten().copied();
        let has_room = || {
            self.held.len() < MAX_HELD_JOBS
                && self.held.iter().map(Held::size).sum::<usize>() < MAX_HELD_BYTES
        };
        let (mut connections, minions): (Vec<_>, BTreeMap<_, _>) = match queue {
            // Kept from every stranger, so that whoever is not known to have it is known not to.
            Some(_) => {
                let absent = expected.iter().filter(|minion| !self.by_minion.contains_key(*minion));
                (known.collect(), absent.map(|minion| (minion.clone(), 0..0)).collect())
            }
            None => {
                let arriving = concerned().filter_map(|minion| {
                    Some((minion.clone(), self.arriving.get(minion)?.1..self.next_id))
                });
                (known.chain(self.unidentified.keys().copied()).collect(), arriving.collect())
            }
        };
        if !self.proxies.is_empty() {
            // A minion that is not known to be anywhere may be behind any proxy.
            if queue.is_none() && concerned().any(|minion| !self.is_connected(minion)) {
                connections.extend(self.proxies.keys());
            }
            connections.sort_unstable();
            connections.dedup();
        }
        let is_held = !minions.is_empty() && has_room();
        if queue.is_some() && !minions.is_empty() && !is_held {
            return None;
        }
        if is_held {
            let proxies = connections.iter().filter(|id| self.proxies.contains_key(id)).copied();
            self.held.push(Held {
                job: job.clone(),
                until: now + queue.unwrap_or(SIGN_IN_GAP),
                is_queued: queue.is_some(),
                minions,
                proxies: proxies.collect(),
                releasing: BTreeSet::new(),
            });
        }
        Some(Route { connections, is_queued: is_held && queue.is_some() })
    }

    /// Takes a job out of the queue, and gives those who still waited for it.
    pub(crate) fn withdraw(&mut self, job: &Bytes) -> Vec<MinionId> {
        let place = self.held.iter().rposition(|held| held.is_queued && held.job == job);
        place.map(|place| self.held.remove(place).minions.into_keys().collect()).unwrap_or_default()
    }

    pub(crate) fn is_identified(&self, connection: ConnectionId) -> bool {
        self.identified.contains_key(&connection)
    }

    pub(crate) fn connections_of(&self, minion: &MinionId) -> &[ConnectionId] {
        self.by_minion.get(minion).map_or(&[], Vec::as_slice)
    }

    pub(crate) fn is_connected(&self, minion: &MinionId) -> bool {
        self.by_minion.contains_key(minion)
    }

    /// Whether a minion that went away at `since` might be back, though we cannot tell yet.
    pub(crate) fn may_be_back(&self, minion: &MinionId, since: Option<Timestamp>) -> bool {
        // Its old connection is judged a moment after it closes.
        let is_new = |stranger: &Stranger| {
            since.is_none_or(|since| stranger.opened + Duration::from_secs(1) >= since)
        };
        self.arriving.contains_key(minion)
            || self.unidentified.values().next_back().is_some_and(is_new)
    }

    /// The jobs that can go now and are not on the disk, oldest first.
    pub(crate) fn release_unqueued(&mut self) -> Vec<(Bytes, Vec<ConnectionId>)> {
        self.release(|held, _| !held.is_queued)
    }

    /// Leaves the minions that can now be sent a job out of [`queued`](Self::queued). Says if there are any.
    pub(crate) fn begin_release(&mut self) -> bool {
        let mut all = std::mem::take(&mut self.held);
        for held in all.iter_mut().filter(|held| held.is_queued) {
            held.releasing = self.ready(held).map(|(minion, _)| minion.clone()).collect();
        }
        self.held = all;
        self.held.iter().any(|held| !held.releasing.is_empty())
    }

    /// A minion that has gone again since [`begin_release`](Self::begin_release) stays in the queue.
    pub(crate) fn finish_release(&mut self, is_saved: bool) -> Vec<(Bytes, Vec<ConnectionId>)> {
        let due = self.release(|held, minion| is_saved && held.releasing.contains(minion));
        for held in &mut self.held {
            held.releasing.clear();
        }
        due
    }

    /// The held jobs whose time is up.
    pub(crate) fn expire(&mut self, now: Timestamp) -> Vec<Held> {
        self.arriving.retain(|_, (signed_in, _)| now < *signed_in + SIGN_IN_GAP);
        let mut all = std::mem::take(&mut self.held);
        all.retain(|held| !held.minions.is_empty());
        let may_yet_go = |held: &Held| {
            self.unidentified.values().any(|stranger| stranger.opened <= held.until)
                || self.ready(held).next().is_some()
        };
        let is_over = |held: &mut Held| {
            now > held.until && (now > held.until + IDENTIFYING || !may_yet_go(held))
        };
        let expired = all.extract_if(.., is_over).collect();
        self.held = all;
        expired
    }

    /// The minions that came in time and are certain not to have the job, each with its newest connection.
    fn ready<'a>(&'a self, held: &'a Held) -> impl Iterator<Item = (&'a MinionId, ConnectionId)> {
        held.minions.iter().filter_map(|(minion, sent)| {
            let newest = *self.connections_of(minion).iter().max()?;
            let (_, opened) = self.identified.get(&newest)?;
            let may_have_it = self.unidentified.range(sent.clone()).next().is_some();
            (*opened <= held.until && !may_have_it).then_some((minion, newest))
        })
    }

    fn release(
        &mut self,
        is_chosen: impl Fn(&Held, &MinionId) -> bool,
    ) -> Vec<(Bytes, Vec<ConnectionId>)> {
        let mut all = std::mem::take(&mut self.held);
        let mut due = Vec::new();
        for held in all.iter_mut().filter(|held| !held.is_queued || !held.releasing.is_empty()) {
            let chosen = self.ready(held).filter(|(minion, _)| is_chosen(held, minion));
            let connections: BTreeSet<_> = chosen.map(|(_, connection)| connection).collect();
            if connections.is_empty() {
                continue;
            }
            let is_reached = |minion: &MinionId| {
                self.connections_of(minion).iter().any(|id| connections.contains(id))
            };
            held.minions.retain(|minion, _| !is_reached(minion));
            held.proxies.extend(connections.iter().filter(|id| self.proxies.contains_key(id)));
            due.push((held.job.clone(), Vec::from_iter(connections)));
        }
        self.held = all;
        due
    }
}

impl Held {
    fn size(&self) -> usize {
        self.job.len() + 64 * self.minions.len() + 16 * self.proxies.len()
    }
}
