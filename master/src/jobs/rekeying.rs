//! The jobs that wait for a minion to fetch a new publish key. This does no I/O.
//!
//! A minion that cannot open a job signs in, and opens it afterwards. If it opens a later job in
//! between, it drops the first for its lower serial. So after a rotation a connection is first sent
//! a probe, which nobody would miss, and its jobs follow once the minion has answered.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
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
const MAX_BYTES: usize = 128 << 20;
/// One release gives out about this many jobs, counting each once for every connection.
const RELEASED_AT_ONCE: usize = 5000;

#[derive(Default)]
pub(super) struct Rekeying {
    rotations: u64,
    /// The connections below this were open at the last rotation.
    first_new: ConnectionId,
    have_key: HashSet<ConnectionId>,
    /// The connections that have been probed.
    asked: HashMap<ConnectionId, Asked>,
    /// The same connections, in the order in which their jobs go.
    releases: BTreeSet<(Timestamp, ConnectionId)>,
    /// The jobs by number, oldest first.
    waiting: BTreeMap<u64, Waiting>,
    waiting_bytes: usize,
}

struct Asked {
    release: Timestamp,
    /// The numbers of the jobs that wait for this connection.
    jobs: Vec<u64>,
}

struct Waiting {
    /// This lists no connection.
    outgoing: Outgoing,
    connections_left: usize,
    size: usize,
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
        let release = now + WAIT_FOR_SIGN_IN;
        for asked in self.asked.values_mut() {
            asked.release = release;
        }
        self.releases = self.asked.keys().map(|id| (release, *id)).collect();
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
        let held: Vec<_> = outgoing.connections.extract_if(.., |id| must_wait(id)).collect();
        let to_probe: Vec<_> =
            held.iter().copied().filter(|id| !self.asked.contains_key(id)).collect();
        for id in &to_probe {
            self.ask(*id, now + WAIT_FOR_SIGN_IN);
        }
        self.add_waiting(outgoing.to(held));
        to_probe
    }

    fn ask(&mut self, connection: ConnectionId, release: Timestamp) {
        self.asked.insert(connection, Asked { release, jobs: Vec::new() });
        self.releases.insert((release, connection));
    }

    fn add_waiting(&mut self, mut outgoing: Outgoing) {
        let number = self.waiting.last_key_value().map_or(0, |(last, _)| last + 1);
        let size = outgoing.size();
        let mut connections_left = 0;
        for id in std::mem::take(&mut outgoing.connections) {
            if let Some(asked) = self.asked.get_mut(&id) {
                asked.jobs.push(number);
                connections_left += 1;
            }
        }
        if connections_left > 0 {
            self.waiting_bytes += size;
            self.waiting.insert(number, Waiting { outgoing, connections_left, size });
        }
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

    /// Returns a slice of the jobs that can go by `now`, oldest first. Each is sealed once for all
    /// that are ready.
    pub(super) fn release(&mut self, now: Timestamp) -> Vec<Outgoing> {
        let mut ready = BTreeMap::<u64, Vec<ConnectionId>>::new();
        let mut count = 0;
        while count < RELEASED_AT_ONCE
            && let Some(&(release, id)) = self.releases.first()
            && release <= now
        {
            self.releases.pop_first();
            self.have_key.insert(id);
            for number in self.asked.remove(&id).map(|asked| asked.jobs).unwrap_or_default() {
                ready.entry(number).or_default().push(id);
                count += 1;
            }
        }

        let mut released = Vec::new();
        for (number, connections) in ready {
            let Some(waiting) = self.waiting.get_mut(&number) else { continue };
            waiting.connections_left -= connections.len();
            released.push(waiting.outgoing.to(connections));
            if waiting.connections_left == 0 {
                self.waiting_bytes -= waiting.size;
                self.waiting.remove(&number);
            }
        }
        released
    }

    pub(super) fn pack(&self) -> wire::Rekeying {
        let mut waiting = BTreeMap::new();
        for (number, Waiting { outgoing, .. }) in &self.waiting {
            let Outgoing { job, topics, connections } = outgoing.to(Vec::new());
            waiting.insert(number, wire::Outgoing { job, topics, connections });
        }
        for (id, asked) in &self.asked {
            for number in &asked.jobs {
                waiting.entry(number).and_modify(|outgoing| outgoing.connections.push(*id));
            }
        }
        wire::Rekeying {
            rotations: self.rotations,
            first_new: self.first_new,
            have_key: self.have_key.clone(),
            asked: self.asked.iter().map(|(id, asked)| (*id, asked.release)).collect(),
            waiting: waiting.into_values().collect(),
        }
    }

    pub(super) fn unpack(packed: wire::Rekeying) -> Self {
        let wire::Rekeying { rotations, first_new, have_key, asked, waiting } = packed;
        let mut rekeying = Self { rotations, first_new, have_key, ..Self::default() };
        for (id, release) in asked {
            rekeying.ask(id, release);
        }
        for wire::Outgoing { job, topics, connections } in waiting {
            rekeying.add_waiting(Outgoing { job, topics, connections });
        }
        rekeying
    }

    fn release_by(&mut self, connections: &[ConnectionId], time: Timestamp) {
        for id in connections {
            if let Some(asked) = self.asked.get_mut(id).filter(|asked| time < asked.release) {
                self.releases.remove(&(asked.release, *id));
                self.releases.insert((time, *id));
                asked.release = time;
            }
        }
    }

    fn has_room(&self) -> bool {
        self.waiting.len() < MAX_JOBS && self.waiting_bytes < MAX_BYTES
    }
}

impl Outgoing {
    /// Returns about how much memory this takes.
    pub(super) fn size(&self) -> usize {
        let topics = self.topics.as_ref().map_or(0, Vec::len);
        self.job.len() + 8 * self.connections.len() + 64 * topics
    }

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
        let mut rekeying = Rekeying::unpack(rekeying.pack());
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
