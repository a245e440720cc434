//! The worker pool, as a state machine: events and the time go in, actions come out.

mod offer;
mod queue;
#[cfg(test)]
mod tests;
mod worker;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use saltern_common::ipc::{Generation, Lane, RequestId, ThreadGroup};

use offer::Offer;
use queue::Queue;
pub(crate) use queue::Ticket;
use worker::{OpenRequest, START_DEADLINE, Worker};

use saltern_protocol::{CrashLoop, WorkerState};

/// A worker's number. It is never reused, not even for the worker's replacement.
pub(crate) type WorkerId = u64;

/// A request that takes this many times its [`ThreadGroup::batch_time`] turns batches off for its
/// thread group, until a request is quick again.
const SLOW_FACTOR: u32 = 10;
/// A worker that holds requests is pinged after this much silence.
const PING_AFTER: Duration = Duration::from_millis(500);
/// A worker that dies this young, having answered nothing, has failed to start.
const MIN_UPTIME: Duration = Duration::from_secs(5);
/// After this many failed starts, each further spawn waits for a backoff.
const FAILURES_BEFORE_BACKOFF: u32 = 2;
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
const LONGEST_BACKOFF: Duration = Duration::from_secs(10);

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Spawn(WorkerId),
    SendKeys(WorkerId),
    SendSnapshot(WorkerId),
    /// Sends the candidate of a reload, under this number, for the worker to compile and hold.
    SendOffer(WorkerId, u64),
    /// Tells the worker to swap in the candidate that it holds.
    AdoptOffer(WorkerId),
    WithdrawOffer(WorkerId),
    /// Reports that every worker holds the candidate, or else why they cannot.
    Verdict(Result<(), String>),
    /// Sends these requests as one batch.
    Send(WorkerId, Vec<RequestId>),
    Ping(WorkerId),
    /// Ends the worker. There is a reason only if the worker is at fault.
    Kill(WorkerId, Option<&'static str>),
    /// Answers this request with an error, instead of trying another worker.
    GiveUp(RequestId),
    /// Every worker has this generation, and there is at least one.
    Confirmed(Generation),
    /// This generation is in force, but no worker has started on it.
    Unserved(Generation),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Death {
    /// The worker ended by itself, which a request may have caused.
    Crashed,
    /// The worker got SIGKILL: perhaps for its memory, but as likely from an operator.
    Killed,
}

pub(crate) struct WorkerSummary {
    pub(crate) id: WorkerId,
    pub(crate) state: WorkerState,
    /// The latest generation that the worker has confirmed.
    pub(crate) generation: Option<Generation>,
}

pub(crate) struct Pool {
    size: usize,
    generation: Generation,
    /// When the generation that is not yet confirmed was committed.
    committed: Option<Instant>,
    offer: Option<Offer>,
    /// The number of the latest offer, by which a late answer to an earlier one is known.
    last_offer: u64,
    workers: BTreeMap<WorkerId, Worker>,
    last_id: WorkerId,
    queue: Queue,
    /// For each lane, whether its requests must stay in the queue for now.
    is_paused: [bool; Lane::ALL.len()],
    /// For each thread group, whether the latest request that it answered was slow.
    was_slow: [bool; ThreadGroup::ALL.len()],
    failed_starts: u32,
    /// The end of the backoff, before which no worker is spawned.
    next_spawn: Instant,
    /// The actions that the next `advance` will return.
    actions: Vec<Action>,
}

impl Pool {
    pub(crate) fn new(generation: Generation, size: usize, now: Instant) -> Self {
        Self {
            size,
            generation,
            committed: Some(now),
            offer: None,
            last_offer: 0,
            workers: BTreeMap::new(),
            last_id: 0,
            queue: Queue::default(),
            is_paused: Default::default(),
            was_slow: Default::default(),
            failed_starts: 0,
            next_spawn: now,
            actions: Vec::new(),
        }
    }

    pub(crate) fn submit(&mut self, ticket: Ticket) {
        self.queue.push(ticket);
    }

    pub(crate) fn set_paused(&mut self, lane: Lane, is_paused: bool) {
        self.is_paused[lane as usize] = is_paused;
    }

    /// Takes waiting requests whose senders have gone out of the queue, and returns them.
    pub(crate) fn remove_abandoned(
        &mut self,
        now: Instant,
        is_abandoned: impl Fn(RequestId) -> bool,
    ) -> Vec<RequestId> {
        self.queue.remove_abandoned(now, is_abandoned)
    }

    /// Puts a generation in force. Workers are told before any further request, on the same ordered
    /// channel. So there is no pause, and no later request can meet the old generation.
    pub(crate) fn commit(&mut self, generation: Generation, size: usize, now: Instant) {
        self.generation = generation;
        self.size = size;
        self.committed = Some(now);
        self.offer = None;

        for (id, worker) in self.workers.iter_mut().filter(|(_, worker)| worker.has_greeted) {
            worker.snapshot_sent.get_or_insert(now);
            if worker.holds_offer {
                worker.holds_offer = false;
                self.actions.push(Action::AdoptOffer(*id));
            } else {
                self.actions.extend([Action::WithdrawOffer(*id), Action::SendSnapshot(*id)]);
            }
        }
    }

    pub(crate) fn share_keys(&mut self) {
        for (id, worker) in &self.workers {
            if worker.has_greeted {
                self.actions.push(Action::SendKeys(*id));
            }
        }
    }

    /// Has one worker replaced, or all of them with `None`. Each serves until its successor does.
    pub(crate) fn replace(&mut self, only: Option<WorkerId>) {
        for (id, worker) in &mut self.workers {
            if only.is_none_or(|only| only == *id) {
                worker.is_outdated = true;
            }
        }
    }

    pub(crate) fn greeted(&mut self, id: WorkerId, now: Instant) {
        if let Some(worker) = self.heard_from(id, now) {
            worker.has_greeted = true;
            self.actions.extend([Action::SendKeys(id), Action::SendSnapshot(id)]);
            if self.offer.is_some() {
                self.actions.push(Action::SendOffer(id, self.last_offer));
            }
        }
    }

    pub(crate) fn confirmed(&mut self, id: WorkerId, generation: Generation, now: Instant) {
        let is_behind = generation < self.generation;
        if let Some(worker) = self.heard_from(id, now) {
            worker.generation = Some(generation);
            // A worker that has confirmed an older generation gets a new deadline for the latest.
            worker.snapshot_sent = is_behind.then_some(now);
        }
    }

    pub(crate) fn ponged(&mut self, id: WorkerId, now: Instant) {
        self.heard_from(id, now);
    }

    /// Returns whether the answer counts. It does not if the request was taken from that worker.
    pub(crate) fn answered(&mut self, id: WorkerId, request: RequestId, now: Instant) -> bool {
        let Some(worker) = self.heard_from(id, now) else { return false };
        let Some(OpenRequest { ticket, sent, .. }) = worker.close(request, now) else {
            return false;
        };
        if !worker.has_answered {
            worker.has_answered = true;
            self.failed_starts = 0;
        }

        let group = ticket.lane.thread_group();
        self.was_slow[group as usize] = now >= sent + SLOW_FACTOR * group.batch_time();
        self.queue.finish(&ticket);
        true
    }

    /// Forgets a request of an [`Action::Send`] that was not sent after all.
    pub(crate) fn withdraw(&mut self, id: WorkerId, request: RequestId, now: Instant) {
        if let Some(worker) = self.workers.get_mut(&id)
            && let Some(open) = worker.close(request, now)
        {
            self.queue.finish(&open.ticket);
        }
    }

    /// Returns false if the pool had already let this worker go, so that its death is no news.
    pub(crate) fn died(&mut self, id: WorkerId, death: Death, now: Instant) -> bool {
        let blame = match death {
            Death::Crashed => Queue::CRASH_BLAME,
            Death::Killed => Queue::KILL_BLAME,
        };
        self.remove(id, now, |_| blame)
    }

    /// Brings the pool up to date with the time and with all that it has been told.
    pub(crate) fn advance(&mut self, now: Instant) -> Vec<Action> {
        self.kill_faulty(now);
        self.ping_silent(now);
        self.reset_backoff_if_stable(now);
        self.retire_surplus();
        self.spawn_missing(now);
        self.dispatch(now);
        self.decide_offer(now);
        self.check_confirmed(now);
        std::mem::take(&mut self.actions)
    }

    /// Returns when the next batch that is gathering must go out, for which the pool must advance.
    pub(crate) fn next_batch(&self, now: Instant) -> Option<Instant> {
        Lane::ALL
            .into_iter()
            .filter_map(|lane| self.gathers_until(lane))
            .filter(|end| now < *end)
            .min()
    }

    pub(crate) fn workers(&self) -> impl Iterator<Item = WorkerSummary> {
        self.workers.iter().map(|(id, worker)| WorkerSummary {
            id: *id,
            state: worker.state(),
            generation: worker.generation,
        })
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
        (self.failed_starts > FAILURES_BEFORE_BACKOFF)
            .then_some(CrashLoop { failures: self.failed_starts, retry_in_seconds })
    }

    /// Notes a sign of life, and returns the worker if it is still in the pool.
    fn heard_from(&mut self, id: WorkerId, now: Instant) -> Option<&mut Worker> {
        let worker = self.workers.get_mut(&id)?;
        worker.last_heard = now;
        worker.ping_sent = None;
        Some(worker)
    }

    fn count(&self, state: WorkerState) -> usize {
        self.workers.values().filter(|worker| worker.state() == state).count()
    }

    /// Takes a worker out of the pool, and queues its requests again. `blame` says how much of the
    /// death is a request's fault. Returns whether the worker was in the pool.
    fn remove(&mut self, id: WorkerId, now: Instant, blame: impl Fn(RequestId) -> u8) -> bool {
        let Some(worker) = self.workers.remove(&id) else { return false };
        let died_young = !worker.has_answered && now < worker.spawned + MIN_UPTIME;
        if worker.generation.is_none() || died_young {
            self.count_failed_start(now);
        }

        // If the worker was compiling an offer, that is a likelier cause than any request.
        let was_compiling = self.offer.is_some() && worker.has_greeted && !worker.holds_offer;
        if was_compiling && let Some(offer) = &mut self.offer {
            offer.deaths += 1;
        }

        for OpenRequest { ticket, .. } in worker.open.into_iter().rev() {
            let blame = if was_compiling { 0 } else { blame(ticket.id) };
            if let Some(given_up) = self.queue.retry(ticket, blame, now) {
                self.actions.push(Action::GiveUp(given_up));
            }
        }
        true
    }

    fn count_failed_start(&mut self, now: Instant) {
        self.failed_starts += 1;
        if let Some(doublings) = self.failed_starts.checked_sub(FAILURES_BEFORE_BACKOFF + 1) {
            let backoff = FIRST_BACKOFF * 2u32.pow(doublings.min(16));
            self.next_spawn = now + backoff.min(LONGEST_BACKOFF);
        }
    }

    fn kill_faulty(&mut self, now: Instant) {
        let faulty: Vec<_> = self
            .workers
            .iter()
            .filter_map(|(id, worker)| Some((*id, worker.fault(now)?)))
            .collect();
        for (id, fault) in faulty {
            let hung = self.workers[&id].hung_requests(now);
            self.actions.push(Action::Kill(id, Some(fault)));
            self.remove(id, now, |request| {
                if hung.contains(&request) { Queue::FATAL_BLAME } else { Queue::STALL_BLAME }
            });
        }
    }

    fn ping_silent(&mut self, now: Instant) {
        for (id, worker) in &mut self.workers {
            let is_silent = !worker.open.is_empty() && now >= worker.last_heard + PING_AFTER;
            if is_silent && worker.ping_sent.is_none() {
                worker.ping_sent = Some(now);
                self.actions.push(Action::Ping(*id));
            }
        }
    }

    fn reset_backoff_if_stable(&mut self, now: Instant) {
        let is_stable =
            |worker: &Worker| now >= worker.spawned + MIN_UPTIME && worker.generation.is_some();
        let has_recovered = self.workers.len() >= self.size && self.workers.values().all(is_stable);
        if has_recovered && now >= self.next_spawn + MIN_UPTIME {
            self.failed_starts = 0;
        }
    }

    /// Drains the serving workers that are too many, outdated ones first.
    fn retire_surplus(&mut self) {
        let surplus = self.count(WorkerState::Serving).saturating_sub(self.size);
        for _ in 0..surplus {
            let serving =
                self.workers.values_mut().filter(|worker| worker.state() == WorkerState::Serving);
            if let Some(worker) = serving.min_by_key(|worker| !worker.is_outdated) {
                worker.is_draining = true;
            }
        }

        // A worker holds nothing but its open requests, so without them it can simply be killed.
        let drained =
            self.workers.extract_if(.., |_, worker| worker.is_draining && worker.open.is_empty());
        self.actions.extend(drained.map(|(id, _)| Action::Kill(id, None)));
    }

    fn spawn_missing(&mut self, now: Instant) {
        if now < self.next_spawn {
            return;
        }

        // Outdated workers are replaced one at a time, so the pool has at most one extra.
        let draining = self.count(WorkerState::Draining);
        let needs_successor =
            draining == 0 && self.workers.values().any(|worker| worker.is_outdated);
        let wanted = if needs_successor { self.size + 1 } else { self.size };

        let staying = self.workers.len() - draining;
        for _ in staying..wanted {
            self.last_id += 1;
            self.workers.insert(self.last_id, Worker::new(now));
            self.actions.push(Action::Spawn(self.last_id));
        }
    }

    /// Sends out batches until no waiting request can go to any worker.
    fn dispatch(&mut self, now: Instant) {
        loop {
            let is_gathering =
                Lane::ALL.map(|lane| self.gathers_until(lane).is_some_and(|end| now < end));
            let choose_worker = |ticket: &Ticket| {
                let lane = ticket.lane as usize;
                if (is_gathering[lane] || self.is_paused[lane]) && !ticket.is_suspect() {
                    return None;
                }
                let ranked = self
                    .workers
                    .iter()
                    .filter_map(|(id, worker)| Some((worker.rank(ticket)?, *id)));
                ranked.max().map(|(_, id)| id)
            };
            let Some((first, id)) = self.queue.pop(now, choose_worker) else { return };

            let size =
                if first.goes_alone() { 1 } else { self.batch_size(first.lane.thread_group()) };
            let rest = self.queue.pop_more(first.lane, size - 1);
            let batch: Vec<_> = [first].into_iter().chain(rest).collect();

            self.actions.push(Action::Send(id, batch.iter().map(|ticket| ticket.id).collect()));
            if let Some(worker) = self.workers.get_mut(&id) {
                worker.assign(batch, now);
            }
        }
    }

    fn batch_size(&self, group: ThreadGroup) -> usize {
        if self.was_slow[group as usize] { 1 } else { group.batch_size() }
    }

    /// Returns until when the requests in this lane wait for more to join them, if they do.
    ///
    /// While a worker is busy with one batch, the next gathers until it is full or that worker is
    /// late. If no worker is busy with a batch of that kind, a request is sent at once.
    fn gathers_until(&self, lane: Lane) -> Option<Instant> {
        let group = lane.thread_group();
        if !self.queue.has_open_batch(lane, self.batch_size(group)) {
            return None;
        }
        let latest = self.workers.values().filter_map(|worker| worker.busy_since(group)).max()?;
        Some(latest + group.batch_time())
    }

    /// Reports the outcome of a commit, once it is known.
    fn check_confirmed(&mut self, now: Instant) {
        let Some(committed) = self.committed else { return };
        let has_confirmed = |worker: &Worker| match worker.generation {
            Some(generation) => generation == self.generation,
            // The wait for a starting worker has an end, since it will get the latest anyway.
            None => now >= committed + START_DEADLINE,
        };

        if self.count(WorkerState::Serving) == 0 {
            if now >= committed + 2 * START_DEADLINE {
                self.committed = None;
                self.actions.push(Action::Unserved(self.generation));
            }
        } else if self.workers.values().all(has_confirmed) {
            self.committed = None;
            self.actions.push(Action::Confirmed(self.generation));
        }
    }
}
