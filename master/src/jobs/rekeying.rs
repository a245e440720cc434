//! The jobs that wait for a minion to fetch a new publish key. This does no I/O.
//!
//! A minion that cannot open a job signs in, and opens it afterwards. If it opens a later job in
//! between, it drops the first for its lower serial. So after a rotation a connection is first sent
//! a probe, which nobody would miss, and its jobs follow once the minion has answered.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;

use crate::format::v1::jobs as wire;
use crate::net::ConnectionId;

/// This is long, because a whole fleet may be signing in.
const WAIT_FOR_SIGN_IN: Duration = Duration::from_secs(60);
/// If a minion does not answer the probe, its jobs go this long after its sign-in.
const WAIT_FOR_ANSWER: Duration = Duration::from_secs(5);
const MAX_JOBS: usize = 10_000;
const MAX_BYTES: usize = 32 << 20;

#[derive(Default)]
pub(super) struct Rekeying {
    rotations: u64,
    /// The connections below this were open at the last rotation.
    first_new: ConnectionId,
    have_key: HashSet<ConnectionId>,
    /// The connections that have been probed, each with the time at which its jobs go.
    asked: HashMap<ConnectionId, Timestamp>,
    /// The oldest job is first.
    waiting: Vec<Outgoing>,
}

/// A job, and the connections that it is to go down.
pub(super) struct Outgoing {
    pub(super) job: Bytes,
    pub(super) topics: Option<Vec<String>>,
    pub(super) connections: Vec<ConnectionId>,
}

impl Rekeying {
    /// Returns the connections to probe again, since their minions may now fetch either key.
    pub(super) fn rotated(&mut self, first_new: ConnectionId, now: Timestamp) -> Vec<ConnectionId> {
        self.rotations += 1;
        self.first_new = first_new;
        self.have_key.clear();
        for release in self.asked.values_mut() {
            *release = now + WAIT_FOR_SIGN_IN;
        }
        self.asked.keys().copied().collect()
    }

    /// The nonce is no secret: a minion that answers too early loses only its own jobs.
    pub(super) fn nonce(&self) -> String {
        format!("key-{}", self.rotations)
    }

    /// Keeps the job for those connections that must wait, and takes them out of `outgoing`.
    /// Returns the ones to probe. An unidentified connection never waits, as no answer can name it.
    pub(super) fn hold_back(
        &mut self,
        outgoing: &mut Outgoing,
        is_identified: impl Fn(ConnectionId) -> bool,
        now: Timestamp,
    ) -> Vec<ConnectionId> {
        let must_wait = |id: &ConnectionId| {
            *id < self.first_new && !self.have_key.contains(id) && is_identified(*id)
        };
        if !outgoing.connections.iter().any(must_wait) || !self.has_room() {
            return Vec::new();
        }
        let mut held: Vec<_> = outgoing.connections.extract_if(.., |id| must_wait(id)).collect();
        self.waiting.push(outgoing.to(held.clone()));
        held.retain(|id| !self.asked.contains_key(id));
        self.asked.extend(held.iter().map(|id| (*id, now + WAIT_FOR_SIGN_IN)));
        held
    }

    pub(super) fn signed_in(&mut self, connections: &[ConnectionId], now: Timestamp) {
        self.release_by(connections, now + WAIT_FOR_ANSWER);
    }

    pub(super) fn answered(&mut self, connections: &[ConnectionId], now: Timestamp) {
        self.release_by(connections, now);
    }

    pub(super) fn closed(&mut self, connection: ConnectionId, now: Timestamp) {
        self.have_key.remove(&connection);
        self.release_by(&[connection], now);
    }

    /// The jobs that can go by `now`, oldest first. Each is sealed once for all that are ready.
    pub(super) fn release(&mut self, now: Timestamp) -> Vec<Outgoing> {
        let ready: BTreeSet<_> =
            self.asked.extract_if(|_, release| *release <= now).map(|(id, _)| id).collect();
        if ready.is_empty() {
            return Vec::new();
        }
        let mut released = Vec::new();
        for waiting in &mut self.waiting {
            let connections: Vec<_> =
                waiting.connections.extract_if(.., |id| ready.contains(id)).collect();
            if !connections.is_empty() {
                released.push(waiting.to(connections));
            }
        }
        self.waiting.retain(|waiting| !waiting.connections.is_empty());
        self.have_key.extend(ready);
        released
    }

    pub(super) fn pack(&self) -> wire::Rekeying {
        let pack = |outgoing: &Outgoing| wire::Outgoing {
            job: outgoing.job.clone(),
            topics: outgoing.topics.clone(),
            connections: outgoing.connections.clone(),
        };
        wire::Rekeying {
            rotations: self.rotations,
            first_new: self.first_new,
            have_key: self.have_key.clone(),
            asked: self.asked.clone(),
            waiting: self.waiting.iter().map(pack).collect(),
        }
    }

    pub(super) fn unpack(packed: wire::Rekeying) -> Self {
        let wire::Rekeying { rotations, first_new, have_key, asked, waiting } = packed;
        let unpack =
            |wire::Outgoing { job, topics, connections }| Outgoing { job, topics, connections };
        let waiting = waiting.into_iter().map(unpack).collect();
        Self { rotations, first_new, have_key, asked, waiting }
    }

    fn release_by(&mut self, connections: &[ConnectionId], time: Timestamp) {
        for id in connections {
            if let Some(release) = self.asked.get_mut(id) {
                *release = time.min(*release);
            }
        }
    }

    fn has_room(&self) -> bool {
        let size = |waiting: &Outgoing| {
            let topics = waiting.topics.as_ref().map_or(0, Vec::len);
            waiting.job.len() + 8 * waiting.connections.len() + 64 * topics
        };
        self.waiting.len() < MAX_JOBS && self.waiting.iter().map(size).sum::<usize>() < MAX_BYTES
    }
}

impl Outgoing {
    fn to(&self, connections: Vec<ConnectionId>) -> Self {
        Self { job: self.job.clone(), topics: self.topics.clone(), connections }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const START: Timestamp = Timestamp::UNIX_EPOCH;

    /// Returns the connections that the job goes down at once, and those that are probed.
    /// Connection 2 is unidentified.
    fn send(rekeying: &mut Rekeying, job: &'static str) -> [Vec<ConnectionId>; 2] {
        let mut outgoing =
            Outgoing { job: job.into(), topics: None, connections: vec![0, 1, 2, 3] };
        let probed = rekeying.hold_back(&mut outgoing, |id| id != 2, START);
        [outgoing.connections, probed]
    }

    fn release(rekeying: &mut Rekeying, seconds: u64) -> Vec<(Bytes, Vec<ConnectionId>)> {
        let released = rekeying.release(START + Duration::from_secs(seconds));
        released.into_iter().map(|outgoing| (outgoing.job, outgoing.connections)).collect()
    }

    #[test]
    fn jobs_wait_in_order_for_each_connection_that_was_open_at_the_rotation() {
        let mut rekeying = Rekeying::default();
        assert_eq!(send(&mut rekeying, "before"), [vec![0, 1, 2, 3], vec![]]);
        rekeying.rotated(3, START);
        assert_eq!(send(&mut rekeying, "a"), [vec![2, 3], vec![0, 1]]);
        rekeying.answered(&[0], START);
        assert_eq!(send(&mut rekeying, "b"), [vec![2, 3], vec![]]);
        assert_eq!(release(&mut rekeying, 0), [("a".into(), vec![0]), ("b".into(), vec![0])]);
        assert_eq!(send(&mut rekeying, "c"), [vec![0, 2, 3], vec![]]);

        rekeying.signed_in(&[1], START);
        assert_eq!(release(&mut rekeying, 4), []);
        assert_eq!(release(&mut rekeying, 5).len(), 3);
    }

    #[test]
    fn an_answer_from_before_a_second_rotation_releases_nothing() {
        let mut rekeying = Rekeying::default();
        rekeying.rotated(1, START);
        send(&mut rekeying, "a");
        let nonce = rekeying.nonce();
        rekeying.answered(&[0], START);
        assert_eq!(rekeying.rotated(1, START), [0]);
        assert_ne!(rekeying.nonce(), nonce);
        assert_eq!(release(&mut rekeying, 59), []);
        assert_eq!(release(&mut rekeying, 60), [("a".into(), vec![0])]);
    }
}
