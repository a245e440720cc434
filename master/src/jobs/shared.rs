//! A job in a cluster. It goes to every master, and each sends it down its own connections.
//!
//! The master that starts a job decides for all of them which one sends it to a minion that has
//! several, and for which minions it is held. So no two masters can disagree about one job.
//!
//! A master that leaves tells the others which minions it is letting go, and waits for their
//! replies. A reply comes after every job that was not held for those minions, so each job is
//! either sent before the connection closes, or held by every master until the minion turns up.

use std::collections::HashSet;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_common::ipc::Publication;
use tokio::time::{sleep, timeout};

use super::rekeying::Outgoing;
use super::{Jobs, Published};
use crate::format::v1::cluster::messages::{Job, Message};
use crate::net::ConnectionId;
use crate::peers::Peers;
use crate::sys::clock;

/// No minion gets from one master to another in this time.
const USUAL_AGE: Duration = Duration::from_millis(500);
/// A master that was frozen or cut off does not send jobs that are older than this.
const MAX_AGE: Duration = Duration::from_secs(30);
/// A connection that is let go has this long to take the jobs that it was given.
const FLUSH_DEADLINE: Duration = Duration::from_secs(2);
const FLUSH_INTERVAL: Duration = Duration::from_millis(5);

/// A job that is to be queued in etcd for the minions that are away.
pub(crate) struct ToQueue {
    pub(crate) job: Bytes,
    pub(crate) until: Timestamp,
    pub(crate) minions: Vec<MinionId>,
}

impl Jobs {
    pub(super) fn publish_to_all(
        &self,
        peers: &Peers,
        publication: &Publication,
        reaction_depth: Option<u32>,
    ) -> Published {
        let mut job = Job {
            topics: publication.topics.clone(),
            possible: publication.possible.clone(),
            reaction_depth,
            ..self.shared_job(publication.job.clone(), publication.expected.clone())
        };
        let mut published = Published::Sent;
        if let Some(time) = publication.queue {
            job.is_private = true;
            let is_away = |minion: &mut MinionId| !self.is_connected(minion);
            let minions: Vec<_> = job.expected.extract_if(.., is_away).collect();
            if !minions.is_empty() {
                let until = clock::now() + time;
                self.to_queue.borrow_mut().push(ToQueue { job: job.job.clone(), until, minions });
                published = Published::SentAndQueued;
            }
        }
        self.spread(peers, job);
        published
    }

    /// Sends a rollout's job through whichever master has the minion, if this master leads.
    pub(super) fn send_as_leader(&self, peers: &Peers, minion: &MinionId, job: Bytes) {
        let Some(term) = peers.agreement.term() else { return };
        let job = Job {
            topics: self.broadcast_topic(),
            is_private: true,
            term: Some(term),
            ..self.shared_job(job, vec![minion.clone()])
        };
        self.spread(peers, job);
    }

    pub(crate) fn take_to_queue(&self, job: &Bytes) -> Option<ToQueue> {
        self.to_queue.borrow_mut().extract_if(.., |waiting| waiting.job == job).next()
    }

    /// Takes a job that another master has started.
    pub(crate) fn receive(&self, peers: &Peers, sender: &str, job: &Job) {
        let age = Duration::from_micros(self.publisher.serials.latest().saturating_sub(job.serial));
        let cause = if age > MAX_AGE {
            "it has come too late"
        } else if !self.publisher.has_room() {
            "too many jobs are waiting to be signed"
        } else {
            return self.deliver(peers, job, (age > USUAL_AGE).then(|| clock::now() - age));
        };
        if self.metrics.count_overflow("job") {
            log::error!("a job from {sender} is not sent to this master's minions: {cause}");
        }
    }

    fn shared_job(&self, job: Bytes, expected: Vec<MinionId>) -> Job {
        Job {
            job,
            topics: None,
            expected,
            possible: Vec::new(),
            is_private: false,
            through: Vec::new(),
            moving: Vec::new(),
            serial: self.publisher.serials.latest(),
            term: None,
            reaction_depth: None,
        }
    }

    fn spread(&self, peers: &Peers, mut job: Job) {
        self.plan_routes(peers, &mut job);
        self.deliver(peers, &job, None);
        self.metrics.jobs.inc();
        peers.broadcast(&Message::Job(job));
    }

    /// Of several connections the newest is chosen, because an older one may be dead.
    fn plan_routes(&self, peers: &Peers, job: &mut Job) {
        let delivery = self.delivery.borrow();
        let locations = self.locations.borrow();
        let mut dependable = peers.dependable();
        dependable.extend((!self.is_leaving.get()).then(|| peers.name.clone()));
        let mut places = Vec::new();
        for minion in job.expected.iter().chain(&job.possible) {
            places.clear();
            places.extend(locations.of(minion));
            places.extend(delivery.staying_since(minion).map(|opened| (&*peers.name, opened)));
            let moving_from = locations.moving_from(minion);
            if places.len() < 2 && moving_from.is_none() {
                continue;
            }
            let merit = |(name, opened): &&(&str, Timestamp)| {
                (dependable.iter().any(|good| good == name), *opened)
            };
            match (places.iter().max_by_key(merit), moving_from) {
                (Some((name, _)), _) => job.through.push((minion.clone(), (*name).into())),
                (None, Some(name)) => job.moving.push((minion.clone(), name.into())),
                (None, None) => {}
            }
        }
    }

    /// A job that is late has the time at which it `started`. A minion that has connected since may
    /// have had the job from the master that it was with, unless it was moving then.
    fn deliver(&self, peers: &Peers, job: &Job, started: Option<Timestamp>) {
        let mut delivery = self.delivery.borrow_mut();
        let locations = self.locations.borrow();
        let elsewhere = job.through.iter().filter(|(_, name)| *name != peers.name);
        let mut skipped: HashSet<_> = elsewhere.map(|(minion, _)| minion).collect();
        let mut held_for = Vec::new();
        for (minion, from) in &job.moving {
            if delivery.staying_since(minion).is_none() {
                skipped.insert(minion);
                if locations.of(minion).all(|(name, _)| name == from) {
                    held_for.push(minion.clone());
                }
            }
        }
        let may_be_here = |minion: &&MinionId| {
            !skipped.contains(minion) && (delivery.is_connected(minion) || !locations.has(minion))
        };
        let own = |minions: &[MinionId]| minions.iter().filter(may_be_here).cloned().collect();
        let publication = Publication {
            job: job.job.clone(),
            topics: job.topics.clone(),
            expected: own(&job.expected),
            possible: own(&job.possible),
            queue: None,
            wants_report: false,
        };
        let mut connections = match (job.is_private, started) {
            (true, _) => delivery.known_connections(&publication),
            (false, Some(_)) => delivery.connections_for(&publication),
            (false, None) => {
                delivery.route(&publication, clock::now()).unwrap_or_default().connections
            }
        };
        let mut first_unsent = delivery.next_id();
        if let Some(started) = started {
            let moved: HashSet<_> =
                job.moving.iter().flat_map(|(id, _)| delivery.connections_of(id)).collect();
            let is_too_new = |id: &mut ConnectionId| {
                delivery.opened_at(*id) > Some(started) && !moved.contains(id)
            };
            first_unsent = connections.extract_if(.., is_too_new).min().unwrap_or(first_unsent);
        }
        if !job.is_private {
            delivery.hold_for_moving(&job.job, held_for, first_unsent, clock::now());
        }
        drop(delivery);
        self.send(Outgoing { job: publication.job, topics: publication.topics, connections });
    }

    /// Another master has the minion now, and sends it whatever was held for it.
    pub(crate) fn turned_up_elsewhere(&self, minion: &MinionId) {
        self.delivery.borrow_mut().stop_expecting(minion);
    }

    /// Returns the minions that are connected here, in no order.
    pub(crate) fn own_minions(&self) -> Vec<MinionId> {
        self.delivery.borrow().minions().cloned().collect()
    }

    /// Returns when the minion connected here, unless it is not here or is being let go.
    pub(crate) fn connected_here_since(&self, minion: &MinionId) -> Option<Timestamp> {
        self.delivery.borrow().staying_since(minion)
    }

    /// Marks the connections of these minions as closing. Returns them, and all their minions.
    pub(crate) fn begin_letting_go(
        &self,
        peers: &Peers,
        minions: &[MinionId],
    ) -> (Vec<ConnectionId>, Vec<MinionId>) {
        let (connections, minions) = self.delivery.borrow_mut().mark_closing(minions);
        for minion in &minions {
            self.locations.borrow_mut().let_go(&peers.name, minion, clock::now());
        }
        (connections, minions)
    }

    /// Closes the connections, once they have been sent every job that was meant for them.
    pub(crate) async fn finish_letting_go(&self, connections: &[ConnectionId]) {
        for connection in connections {
            self.closed(*connection);
        }
        while self.release_rekeyed(clock::now()) {}
        let serial = self.publisher.serials.latest();
        let flush = async {
            while !self.publisher.has_written(serial, connections) {
                sleep(FLUSH_INTERVAL).await;
            }
        };
        let _ = timeout(FLUSH_DEADLINE, flush).await;
        self.publisher.publish_port.close(connections);
    }
}
