//! Whose each connection is, which of them a job goes down, and the jobs that wait for one. No I/O.
//!
//! A job is held for a minion only while it is certain not to have reached it, so none runs twice.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_common::ipc::Publication;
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

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Held {
    pub(crate) job: Bytes,
    /// A minion must have opened its connection by then.
    until: Timestamp,
    /// By `--queue`, so it outlives the master.
    pub(crate) is_queued: bool,
    /// Each with the connections that were sent the job, and might turn out to be its own.
    pub(crate) minions: BTreeMap<MinionId, Range<ConnectionId>>,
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

    pub(crate) fn queued(&self) -> Vec<Held> {
        self.held.iter().filter(|held| held.is_queued).cloned().collect()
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

    /// Gives the minion, if this was its last connection.
    pub(crate) fn closed(&mut self, connection: ConnectionId) -> Option<MinionId> {
        if self.unidentified.remove(&connection).is_some() {
            // We shall never know whose it was.
            self.held
                .iter_mut()
                .for_each(|held| held.minions.retain(|_, sent| !sent.contains(&connection)));
        }
        let (minion, _) = self.identified.remove(&connection)?;
        let others = self.by_minion.get_mut(&minion)?;
        others.retain(|other| *other != connection);
        others.is_empty().then(|| self.by_minion.remove(&minion)).map(|_| minion)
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
    pub(crate) fn identify(&mut self, minion: &MinionId, nonce: &str) -> Option<Timestamp> {
        let (id, secret) = nonce.strip_prefix("probe-")?.split_once('-')?;
        let id = id.parse().ok()?;
        let opened = self
            .unidentified
            .get(&id)
            .filter(|stranger| {
                saltern_common::crypto::same_bytes(stranger.secret.as_bytes(), secret.as_bytes())
            })?
            .opened;
        self.unidentified.remove(&id);
        self.identified.insert(id, (minion.clone(), opened));
        self.by_minion.entry(minion.clone()).or_default().push(id);
        self.arriving.remove(minion);
        for held in &mut self.held {
            if held.minions.get(minion).is_some_and(|sent| id < sent.end) {
                held.minions.remove(minion);
            }
        }
        Some(opened)
    }

    /// Its key is gone, and the next holder of its id must inherit neither its connections nor its jobs.
    pub(crate) fn forget(&mut self, minion: &MinionId, secret: &str, now: Timestamp) {
        self.held.iter_mut().for_each(|held| _ = held.minions.remove(minion));
        for id in self.by_minion.remove(minion).unwrap_or_default() {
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
        let (connections, minions): (Vec<_>, BTreeMap<_, _>) = match queue {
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
        let is_held = !minions.is_empty() && has_room();
        if queue.is_some() && !minions.is_empty() && !is_held {
            return None;
        }
        let until = now + queue.unwrap_or(SIGN_IN_GAP);
        self.held.extend(is_held.then(|| Held {
            job: job.clone(),
            until,
            is_queued: queue.is_some(),
            minions,
        }));
        Some(Route { connections, is_queued: is_held && queue.is_some() })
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

    /// The held jobs that can go now, oldest first, and those whose time is up.
    pub(crate) fn advance(
        &mut self,
        now: Timestamp,
    ) -> (Vec<(Held, Vec<ConnectionId>)>, Vec<Held>) {
        self.arriving.retain(|_, (signed_in, _)| now < *signed_in + SIGN_IN_GAP);
        let mut due = Vec::new();
        for held in &mut self.held {
            let mut connections = Vec::new();
            held.minions.retain(|minion, sent| {
                let newest = self.by_minion.get(minion).and_then(|all| all.iter().max());
                let in_time = newest.filter(|id| {
                    self.identified.get(id).is_some_and(|(_, opened)| *opened <= held.until)
                });
                let chosen =
                    in_time.filter(|_| self.unidentified.range(sent.clone()).next().is_none());
                connections.extend(chosen);
                chosen.is_none()
            });
            due.extend((!connections.is_empty()).then(|| {
                (Held { minions: BTreeMap::new(), job: held.job.clone(), ..*held }, connections)
            }));
        }
        self.held.retain(|held| !held.minions.is_empty());
        let is_anyone_late =
            |held: &Held| self.unidentified.values().any(|stranger| stranger.opened <= held.until);
        let is_over = |held: &mut Held| {
            now > held.until && (now > held.until + IDENTIFYING || !is_anyone_late(held))
        };
        (due, self.held.extract_if(.., is_over).collect())
    }
}

impl Held {
    fn size(&self) -> usize {
        self.job.len() + 64 * self.minions.len()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn a_crowd_has_longer_to_answer_its_probes() {
        for (strangers, seconds) in [(1, 15), (3000, 30)] {
            let (mut delivery, start) = (Delivery::default(), Timestamp::UNIX_EPOCH);
            for _ in 0..strangers {
                let connection = delivery.opened("s".into(), start);
                delivery.subscribed(connection, start);
            }
            let probed = [0, seconds - 1, seconds]
                .map(|after| delivery.probes(start + Duration::from_secs(after), usize::MAX).len());
            assert_eq!(probed, [strangers, 0, strangers]);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(6), cases: 2000, failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn no_job_reaches_a_minion_twice_and_a_queued_one_reaches_it_once(steps in prop::collection::vec((0..7u8, 0..2usize), 0..40)) {
            let (mut delivery, now) = (Delivery::default(), Timestamp::UNIX_EPOCH);
            let ids = ["a", "b"].map(|id| MinionId::parse(id).unwrap());
            let (mut links, mut got, mut queued) = ([None; 2], [Vec::new(), Vec::new()], Vec::new());
            let ending = [(1, 0), (1, 1), (2, 0), (2, 1), (6, 0)];
            for (number, (step, who)) in steps.into_iter().chain(ending).enumerate() {
                let mut sent = Vec::new();
                match (step, links[who]) {
                    (0, None) => delivery.signed_in(ids[who].clone(), now),
                    (1, None) => links[who] = Some(delivery.opened("s".into(), now)),
                    (2, Some(link)) => _ = delivery.identify(&ids[who], &format!("probe-{link}-s")),
                    (3, Some(link)) => (links[who], _) = (None, delivery.closed(link)),
                    (4 | 5, _) => {
                        let (job, queue) = (Bytes::from(number.to_string()), (step == 5).then_some(IDENTIFYING));
                        queued.extend(queue.map(|_| job.clone()));
                        let publication = Publication { job: job.clone(), topics: None, expected: ids.to_vec(), possible: vec![], queue, wants_report: false };
                        sent.push((job, delivery.route(&publication, now).unwrap().connections));
                    }
                    (6, _) => sent.extend(delivery.advance(now).0.into_iter().map(|(held, connections)| (held.job, connections))),
                    _ => {}
                }
                for (job, connections) in sent {
                    for who in (0..2).filter(|who| links[*who].is_some_and(|link| connections.contains(&link))) {
                        prop_assert!(!got[who].contains(&job));
                        got[who].push(job.clone());
                    }
                }
            }
            prop_assert!(got.iter().all(|got| queued.iter().all(|job| got.contains(job))));
        }
    }
}
