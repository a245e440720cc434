//! What the pool knows of one worker: whether it is well, and what more it can take.

use std::cmp::Reverse;
use std::time::{Duration, Instant};

use saltern_common::ipc::{Generation, Lane, RequestId, ThreadGroup};
use saltern_protocol::WorkerState;

use super::Ticket;

pub(super) const START_DEADLINE: Duration = Duration::from_secs(10);
/// The time that a worker has to answer a snapshot or a ping. Its receive loop does that, however
/// busy its handlers are.
const ANSWER_DEADLINE: Duration = Duration::from_secs(2);
const REQUEST_DEADLINE: Duration = Duration::from_secs(60);

pub(super) struct Worker {
    pub(super) spawned: Instant,
    /// Whether the worker has connected, so that it can be sent messages.
    pub(super) has_greeted: bool,
    /// The latest generation that the worker has confirmed.
    pub(super) generation: Option<Generation>,
    /// Whether the worker has compiled the candidate of a reload.
    pub(super) holds_offer: bool,
    /// Whether the worker is to be replaced.
    pub(super) is_outdated: bool,
    /// Whether the worker only finishes its open requests, and is then ended.
    pub(super) is_draining: bool,
    /// Whether the worker has ever answered a request.
    pub(super) has_answered: bool,
    pub(super) open: Vec<OpenRequest>,
    pub(super) last_heard: Instant,
    /// When the worker was sent a generation that it has yet to confirm.
    pub(super) snapshot_sent: Option<Instant>,
    /// When the worker was sent a ping, unless it has been heard from since.
    pub(super) ping_sent: Option<Instant>,
}

/// A request that a worker has been sent, and has not answered.
pub(super) struct OpenRequest {
    pub(super) ticket: Ticket,
    pub(super) sent: Instant,
    deadline: Instant,
}

impl OpenRequest {
    /// A pillar that waits for Python ends when `saltern.python_timeout` kills that process.
    fn is_overdue(&self, now: Instant) -> bool {
        now >= self.deadline && self.ticket.lane != Lane::MixedPillars
    }
}

impl Worker {
    pub(super) fn new(now: Instant) -> Self {
        Self {
            spawned: now,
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

    pub(super) fn assign(&mut self, batch: Vec<Ticket>, now: Instant) {
        // An idle worker had no reason to speak, so its silence counts only from now.
        if self.open.is_empty() {
            self.last_heard = now;
        }
        let open = |ticket| OpenRequest { ticket, sent: now, deadline: now + REQUEST_DEADLINE };
        self.open.extend(batch.into_iter().map(open));
    }

    pub(super) fn close(&mut self, request: RequestId, now: Instant) -> Option<OpenRequest> {
        let index = self.open.iter().position(|open| open.ticket.id == request)?;
        let closed = self.open.remove(index);

        // The other requests of a batch have only been waiting so far, so their time starts anew.
        let group = closed.ticket.lane.thread_group();
        if group.takes_batches() {
            for open in self.open.iter_mut().filter(|open| open.ticket.lane.thread_group() == group)
            {
                open.deadline = now + REQUEST_DEADLINE;
            }
        }
        Some(closed)
    }

    /// Says which deadline the worker has missed, if any.
    pub(super) fn fault(&self, now: Instant) -> Option<&'static str> {
        let is_overdue =
            |since: Option<Instant>| since.is_some_and(|since| now >= since + ANSWER_DEADLINE);
        if self.generation.is_none() {
            (now >= self.spawned + START_DEADLINE).then_some("did not start in time")
        } else if is_overdue(self.snapshot_sent) {
            Some("did not confirm a new generation in time")
        } else if is_overdue(self.ping_sent) {
            Some("stopped answering")
        } else if self.open.iter().any(|open| open.is_overdue(now)) {
            Some("is stuck on a request")
        } else {
            None
        }
    }

    /// Returns how well suited the worker is for this request, or `None` if it cannot take it.
    ///
    /// The least busy worker ranks highest. Among equals, the one that was heard from last wins,
    /// because it is warm, and the least likely to have just stopped.
    pub(super) fn rank(&self, ticket: &Ticket) -> Option<impl Ord + use<>> {
        let group = ticket.lane.thread_group();
        let has_room = self.open_in(group).count() < group.threads();
        // Of the requests that a dead worker left, each worker gets one at a time.
        let is_barred =
            ticket.is_suspect() && self.open.iter().any(|open| open.ticket.is_suspect());
        let rank = (Reverse(self.open.len()), self.last_heard);
        (self.state() == WorkerState::Serving && has_room && !is_barred).then_some(rank)
    }

    /// Returns when the batch was sent that this thread group is busy with. A suspect does not
    /// count, because it is sent out of turn.
    pub(super) fn busy_since(&self, group: ThreadGroup) -> Option<Instant> {
        self.open_in(group).next().filter(|open| !open.ticket.is_suspect()).map(|open| open.sent)
    }

    /// Returns the requests that have certainly hung. A request that had no thread to itself may
    /// only have waited for another.
    pub(super) fn hung_requests(&self, now: Instant) -> Vec<RequestId> {
        let had_a_thread = |group: ThreadGroup| self.open_in(group).count() <= group.threads();
        let has_hung = |open: &&OpenRequest| {
            open.is_overdue(now) && had_a_thread(open.ticket.lane.thread_group())
        };
        self.open.iter().filter(has_hung).map(|open| open.ticket.id).collect()
    }

    /// Returns the open requests of a thread group, oldest first.
    fn open_in(&self, group: ThreadGroup) -> impl Iterator<Item = &OpenRequest> {
        self.open.iter().filter(move |open| open.ticket.lane.thread_group() == group)
    }
}
