//! What the pool knows of one worker: whether it is well, and what more it can take.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use saltern_common::ipc::{Crew, Generation, RequestId};

use super::Ticket;
use crate::control::protocol::WorkerState;

pub(super) const START_DEADLINE: Duration = Duration::from_secs(10);
/// For a snapshot or a ping. A worker's receive loop answers these however busy its handlers are.
const ANSWER_DEADLINE: Duration = Duration::from_secs(2);
const REQUEST_DEADLINE: Duration = Duration::from_secs(60);

pub(super) struct Worker {
    pub(super) born: Instant,
    pub(super) has_greeted: bool,
    /// The latest that it has confirmed.
    pub(super) generation: Option<Generation>,
    pub(super) holds_offer: bool,
    pub(super) is_outdated: bool,
    pub(super) is_draining: bool,
    pub(super) has_answered: bool,
    pub(super) open: Vec<Open>,
    pub(super) last_heard: Instant,
    pub(super) snapshot_sent: Option<Instant>,
    pub(super) ping_sent: Option<Instant>,
}

/// A request that a worker has been sent, and has not answered.
pub(super) struct Open {
    pub(super) ticket: Ticket,
    pub(super) sent: Instant,
    deadline: Instant,
}

impl Worker {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            born: now,
            has_greeted: false,
            generation: None,
            holds_offer: false,
            is_outdated: false,
            is_draining: false,
            has_answered: false,
            open: Vec::new(),
            last_heard: now,
            snapshot_sent: None,
            ping_sent: None,
        }
    }

    pub(super) fn state(&self) -> WorkerState {
        match self.generation {
            None => WorkerState::Starting,
            Some(_) if self.is_draining => WorkerState::Draining,
            Some(_) => WorkerState::Serving,
        }
    }

    pub(super) fn give(&mut self, batch: Vec<Ticket>, now: Instant) {
        if self.open.is_empty() {
            self.last_heard = now;
        }
        let open = |ticket| Open { ticket, sent: now, deadline: now + REQUEST_DEADLINE };
        self.open.extend(batch.into_iter().map(open));
    }

    pub(super) fn close(&mut self, request: RequestId, now: Instant) -> Option<Open> {
        let closed = self.open.remove(self.open.iter().position(|open| open.ticket.id == request)?);
        let crew = closed.ticket.lane.crew();
        if crew.takes_batches() {
            // The rest of its batch have only waited so far.
            let rest = self.open.iter_mut().filter(|open| open.ticket.lane.crew() == crew);
            rest.for_each(|open| open.deadline = now + REQUEST_DEADLINE);
        }
        Some(closed)
    }

    pub(super) fn fault(&self, now: Instant) -> Option<&'static str> {
        let is_overdue =
            |since: Option<Instant>| since.is_some_and(|since| now >= since + ANSWER_DEADLINE);
        match self.generation {
            None => (now >= self.born + START_DEADLINE).then_some("did not start in time"),
            _ if is_overdue(self.snapshot_sent) => Some("did not confirm a new generation in time"),
            _ if is_overdue(self.ping_sent) => Some("stopped answering"),
            _ => {
                self.open.iter().any(|open| now >= open.deadline).then_some("is stuck on a request")
            }
        }
    }

    /// `None` if it has no room. The best is the least busy, then the one heard from last: that is
    /// warm, and the least likely to have just stopped.
    pub(super) fn bid(&self, ticket: &Ticket) -> Option<impl Ord + use<>> {
        let crew = ticket.lane.crew();
        let has_room = self.open_in(crew).count() < crew.threads();
        // Of the requests that a dead worker left, each worker gets one at a time.
        let is_barred =
            ticket.is_suspect() && self.open.iter().any(|open| open.ticket.is_suspect());
        let rank = (Reverse(self.open.len()), self.last_heard);
        (self.state() == WorkerState::Serving && has_room && !is_barred).then_some(rank)
    }

    /// When it was sent what that crew is at work on. Suspects go out of turn, so they do not count.
    pub(super) fn busy_since(&self, crew: Crew) -> Option<Instant> {
        self.open_in(crew).next().filter(|open| !open.ticket.is_suspect()).map(|open| open.sent)
    }

    /// Those that have certainly hung. One in a batch may only have waited for another.
    pub(super) fn hung(&self, now: Instant) -> Vec<RequestId> {
        let had_a_thread = |crew: Crew| self.open_in(crew).count() <= crew.threads();
        let has_hung = |open: &&Open| now >= open.deadline && had_a_thread(open.ticket.lane.crew());
        self.open.iter().filter(has_hung).map(|open| open.ticket.id).collect()
    }

    /// Oldest first.
    fn open_in(&self, crew: Crew) -> impl Iterator<Item = &Open> {
        self.open.iter().filter(move |open| open.ticket.lane.crew() == crew)
    }
}
