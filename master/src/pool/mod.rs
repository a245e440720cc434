//! The worker pool, as a state machine: events and the time go in, actions come out.

mod offer;
mod processes;
mod queue;
#[cfg(test)]
mod tests;
mod worker;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use saltern_common::ipc::{Crew, Generation, Lane, RequestId};

use offer::Offer;
pub(crate) use processes::Processes;
use queue::Queue;
pub(crate) use queue::Ticket;
use worker::{Open, START_DEADLINE, Worker};

use crate::control::protocol::{CrashLoop, WorkerState};

/// Never reused, not even for a worker's replacement.
pub(crate) type WorkerId = u64;

/// A request that takes this many times its [`Crew::batch_time`] turns batches off, until one is quick again.
const SLOW: u32 = 10;
/// A worker that holds requests is pinged after this much silence.
const SILENCE: Duration = Duration::from_millis(500);
/// A worker that dies this young, having answered nothing, has failed to start.
const INFANCY: Duration = Duration::from_secs(5);
const FREE_FAILURES: u32 = 2;
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Spawn(WorkerId),
    SendKeys(WorkerId),
    SendSnapshot(WorkerId),
    /// The candidate of a reload, under this number.
    SendOffer(WorkerId, u64),
    AdoptOffer(WorkerId),
    WithdrawOffer(WorkerId),
    /// Every worker holds the candidate, or else why they cannot.
    Verdict(Result<(), String>),
    /// One batch.
    Send(WorkerId, Vec<RequestId>),
    Ping(WorkerId),
    /// With a reason if the worker is at fault.
    Kill(WorkerId, Option<&'static str>),
    /// This request gets an error in place of another worker.
    GiveUp(RequestId),
    /// Every worker has this generation, and there is at least one.
    Confirmed(Generation),
    /// This generation is in force, but no worker has started on it.
    Unserved(Generation),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Death {
    /// By its own doing, which a request may have caused.
    Crashed,
    /// By SIGKILL: perhaps for its memory, but as likely by an operator.
    Killed,
}

pub(crate) struct Pool {
    size: usize,
    generation: Generation,
    /// When the generation that is not yet confirmed was committed.
    committed: Option<Instant>,
    offer: Option<Offer>,
    last_offer: u64,
    workers: BTreeMap<WorkerId, Worker>,
    last_id: WorkerId,
    queue: Queue,
    /// By crew, of the latest request that was answered.
    was_slow: [bool; Crew::ALL.len()],
    failed_starts: u32,
    next_spawn: Instant,
    actions: Vec<Action>,
}

impl Pool {
    pub(crate) fn new(generation: Generation, size: usize, now: Instant) -> Self {
        let (workers, queue, actions) = (BTreeMap::new(), Queue::default(), Vec::new());
        Self {
            size,
            generation,
            committed: Some(now),
            offer: None,
            last_offer: 0,
            workers,
            last_id: 0,
            queue,
            was_slow: Default::default(),
            failed_starts: 0,
            next_spawn: now,
            actions,
        }
    }

    pub(crate) fn submit(&mut self, ticket: Ticket) {
        self.queue.push(ticket);
    }

    /// Workers hear of it before any further request, on the same ordered channel. So there is no
    /// pause, and no later request can meet the old generation.
    pub(crate) fn commit(&mut self, generation: Generation, size: usize, now: Instant) {
        self.generation = generation;
        self.size = size;
        self.committed = Some(now);
        self.offer = None;
        for (id, worker) in self.workers.iter_mut().filter(|(_, worker)| worker.has_greeted) {
            worker.snapshot_sent.get_or_insert(now);
            if std::mem::take(&mut worker.holds_offer) {
                self.actions.push(Action::AdoptOffer(*id));
            } else {
                self.actions.extend([Action::WithdrawOffer(*id), Action::SendSnapshot(*id)]);
            }
        }
    }

    pub(crate) fn share_keys(&mut self) {
        self.actions.extend(
            self.workers
                .iter()
                .filter(|(_, worker)| worker.has_greeted)
                .map(|(id, _)| Action::SendKeys(*id)),
        );
    }

    /// Has one worker replaced, or with `None` all, each only after its successor is ready.
    pub(crate) fn replace(&mut self, only: Option<WorkerId>) {
        self.workers
            .iter_mut()
            .filter(|(id, _)| only.is_none_or(|only| only == **id))
            .for_each(|(_, worker)| worker.is_outdated = true);
    }

    pub(crate) fn greeted(&mut self, id: WorkerId, now: Instant) {
        if let Some(worker) = self.heard(id, now) {
            worker.has_greeted = true;
            self.actions.extend([Action::SendKeys(id), Action::SendSnapshot(id)]);
            if self.offer.is_some() {
                self.actions.push(Action::SendOffer(id, self.last_offer));
            }
        }
    }

    pub(crate) fn confirmed(&mut self, id: WorkerId, generation: Generation, now: Instant) {
        let is_behind = generation < self.generation;
        if let Some(worker) = self.heard(id, now) {
            (worker.generation, worker.snapshot_sent) =
                (Some(generation), is_behind.then_some(now));
        }
    }

    pub(crate) fn ponged(&mut self, id: WorkerId, now: Instant) {
        self.heard(id, now);
    }

    /// Whether the answer counts. It does not if the request has been taken from that worker.
    pub(crate) fn answered(&mut self, id: WorkerId, request: RequestId, now: Instant) -> bool {
        let Some(worker) = self.heard(id, now) else { return false };
        let Some(Open { ticket, sent, .. }) = worker.close(request, now) else { return false };
        if !std::mem::replace(&mut worker.has_answered, true) {
            self.failed_starts = 0;
        }
        let crew = ticket.lane.crew();
        self.was_slow[crew as usize] = now >= sent + SLOW * crew.batch_time();
        self.queue.finish(&ticket);
        true
    }

    /// For a request of an [`Action::Send`] that was not sent after all.
    pub(crate) fn withdraw(&mut self, id: WorkerId, request: RequestId, now: Instant) {
        if let Some(open) = self.workers.get_mut(&id).and_then(|worker| worker.close(request, now))
        {
            self.queue.finish(&open.ticket);
        }
    }

    /// Whether this is news, and not the end of a worker that we had let go.
    pub(crate) fn died(&mut self, id: WorkerId, death: Death, now: Instant) -> bool {
        let blame = Queue::FATAL_BLAME / if death == Death::Crashed { 2 } else { 4 };
        self.remove(id, now, |_| blame)
    }

    /// Brings the pool up to date with the time and with all that it has been told.
    pub(crate) fn advance(&mut self, now: Instant) -> Vec<Action> {
        self.enforce_deadlines(now);
        self.retire_surplus();
        self.spawn_missing(now);
        self.dispatch(now);
        self.judge_offer(now);
        self.check_confirmed(now);
        std::mem::take(&mut self.actions)
    }

    /// When to advance again for the sake of a batch that is gathering.
    pub(crate) fn next_batch(&self, now: Instant) -> Option<Instant> {
        Lane::ALL
            .into_iter()
            .filter_map(|lane| self.gathers_until(lane))
            .filter(|end| now < *end)
            .min()
    }

    pub(crate) fn workers(
        &self,
    ) -> impl Iterator<Item = (WorkerId, WorkerState, Option<Generation>)> {
        self.workers.iter().map(|(id, worker)| (*id, worker.state(), worker.generation))
    }

    pub(crate) fn is_replacing(&self) -> bool {
        self.workers.values().any(|worker| worker.is_outdated)
            || self.count(WorkerState::Serving) < self.size
    }

    pub(crate) fn in_flight(&self) -> usize {
        self.workers.values().map(|worker| worker.open.len()).sum()
    }

    pub(crate) fn queued(&self, lane: Lane) -> usize {
        self.queue.len(lane)
    }

    pub(crate) fn crash_loop(&self, now: Instant) -> Option<CrashLoop> {
        let retry_in_seconds = self.next_spawn.saturating_duration_since(now).as_secs_f64();
        (self.failed_starts > FREE_FAILURES)
            .then_some(CrashLoop { failures: self.failed_starts, retry_in_seconds })
    }

    fn heard(&mut self, id: WorkerId, now: Instant) -> Option<&mut Worker> {
        let worker = self.workers.get_mut(&id)?;
        (worker.last_heard, worker.ping_sent) = (now, None);
        Some(worker)
    }

    fn count(&self, state: WorkerState) -> usize {
        self.workers.values().filter(|worker| worker.state() == state).count()
    }

    /// `blame` says how much of this death is a request's fault.
    fn remove(&mut self, id: WorkerId, now: Instant, blame: impl Fn(RequestId) -> u8) -> bool {
        let Some(worker) = self.workers.remove(&id) else { return false };
        if worker.generation.is_none() || (!worker.has_answered && now < worker.born + INFANCY) {
            self.failed_starts += 1;
            if let Some(doublings) = self.failed_starts.checked_sub(FREE_FAILURES + 1) {
                self.next_spawn =
                    now + LONGEST_BACKOFF.min(FIRST_BACKOFF * 2u32.pow(doublings.min(16)));
            }
        }
        let was_reading = worker.has_greeted && !worker.holds_offer;
        let offer = self.offer.as_mut().filter(|_| was_reading);
        let suspects_offer = offer.is_some();
        if let Some(offer) = offer {
            offer.deaths += 1;
        }
        for Open { ticket, .. } in worker.open.into_iter().rev() {
            let blame = if suspects_offer { 0 } else { blame(ticket.id) };
            self.actions.extend(self.queue.take_back(ticket, blame, now).map(Action::GiveUp));
        }
        true
    }

    fn enforce_deadlines(&mut self, now: Instant) {
        let faulty: Vec<_> = self
            .workers
            .iter()
            .filter_map(|(id, worker)| Some((*id, worker.fault(now)?, worker.hung(now))))
            .collect();
        for (id, fault, hung) in faulty {
            self.actions.push(Action::Kill(id, Some(fault)));
            self.remove(
                id,
                now,
                |request| if hung.contains(&request) { Queue::FATAL_BLAME } else { 1 },
            );
        }
        for (id, worker) in &mut self.workers {
            if !worker.open.is_empty()
                && worker.ping_sent.is_none()
                && now >= worker.last_heard + SILENCE
            {
                worker.ping_sent = Some(now);
                self.actions.push(Action::Ping(*id));
            }
        }
        let has_recovered = self.workers.len() >= self.size
            && self
                .workers
                .values()
                .all(|worker| now >= worker.born + INFANCY && worker.generation.is_some());
        if has_recovered && now >= self.next_spawn + INFANCY {
            self.failed_starts = 0;
        }
    }

    fn retire_surplus(&mut self) {
        for _ in self.size..self.count(WorkerState::Serving) {
            let serving =
                self.workers.values_mut().filter(|worker| worker.state() == WorkerState::Serving);
            serving
                .min_by_key(|worker| !worker.is_outdated)
                .into_iter()
                .for_each(|worker| worker.is_draining = true);
        }
        // A worker holds nothing but its open requests, so without them it can simply be killed.
        let drained =
            self.workers.extract_if(.., |_, worker| worker.is_draining && worker.open.is_empty());
        self.actions.extend(drained.map(|(id, _)| Action::Kill(id, None)));
    }

    fn spawn_missing(&mut self, now: Instant) {
        let staying = self.workers.len() - self.count(WorkerState::Draining);
        let successor = self.count(WorkerState::Draining) == 0
            && self.workers.values().any(|worker| worker.is_outdated);
        for _ in staying..self.size + usize::from(successor) {
            if now < self.next_spawn {
                return;
            }
            self.last_id += 1;
            self.workers.insert(self.last_id, Worker::new(now));
            self.actions.push(Action::Spawn(self.last_id));
        }
    }

    fn dispatch(&mut self, now: Instant) {
        loop {
            let is_held =
                Lane::ALL.map(|lane| self.gathers_until(lane).is_some_and(|end| now < end));
            let workers = &self.workers;
            let place = |ticket: &Ticket| {
                let bids =
                    workers.iter().filter_map(|(id, worker)| Some((worker.bid(ticket)?, *id)));
                let may_go = ticket.is_suspect() || !is_held[ticket.lane as usize];
                may_go.then(|| bids.max())?.map(|(_, id)| id)
            };
            let Some((first, id)) = self.queue.pop(now, place) else { return };
            let size = if first.travels_alone() { 1 } else { self.batch_size(first.lane.crew()) };
            let rest = self.queue.take(first.lane, size - 1);
            let batch: Vec<_> = [first].into_iter().chain(rest).collect();
            self.actions.push(Action::Send(id, batch.iter().map(|ticket| ticket.id).collect()));
            if let Some(worker) = self.workers.get_mut(&id) {
                worker.give(batch, now);
            }
        }
    }

    fn batch_size(&self, crew: Crew) -> usize {
        if self.was_slow[crew as usize] { 1 } else { crew.batch_size() }
    }

    /// While a worker is at one batch the next gathers, until it is full or that worker is late.
    /// So a request that finds its crew idle never waits.
    fn gathers_until(&self, lane: Lane) -> Option<Instant> {
        let crew = lane.crew();
        if !self.queue.has_open_batch(lane, self.batch_size(crew)) {
            return None;
        }
        let latest = self.workers.values().filter_map(|worker| worker.busy_since(crew)).max()?;
        Some(latest + crew.batch_time())
    }

    /// Workers that are still starting are waited for, but not for ever: they get the latest anyway.
    fn check_confirmed(&mut self, now: Instant) {
        let Some(committed) = self.committed else { return };
        let has_it = |worker: &Worker| {
            worker
                .generation
                .map_or(now >= committed + START_DEADLINE, |has| has == self.generation)
        };
        if self.count(WorkerState::Serving) == 0 {
            if now >= committed + 2 * START_DEADLINE {
                self.committed = None;
                self.actions.push(Action::Unserved(self.generation));
            }
        } else if self.workers.values().all(has_it) {
            self.committed = None;
            self.actions.push(Action::Confirmed(self.generation));
        }
    }
}
