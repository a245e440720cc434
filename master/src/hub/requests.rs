//! A request's way through the hub: into a lane, to a worker, perhaps to Python and to a worker
//! again, and back to its sender.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::ipc::{
    self, CallKind, Effect, JOBS_PER_EVENT, Lane, Question, RequestId, Response, SMALL_MESSAGE,
    ToWorker,
};
use saltern_common::{MinionId, msgpack};

use super::Hub;
use super::launches::{self, Launch};
use super::pending::Pending;
use super::spool::Leftover;
use super::triage::Sorting;
use crate::net::{RawRequest, Requester};
use crate::python::{self, Task};
use crate::workers::WorkerId;

impl Hub {
    pub(super) fn enqueue(&mut self, request: RawRequest, now: Instant) {
        let sorting = self.triage.sort(&request.payload);
        self.submit(request, sorting, now);
    }

    pub(super) fn enqueue_trusted(&mut self, request: RawRequest, now: Instant) {
        let sorting = Sorting::of_own(&request.payload);
        self.submit(request, sorting, now);
    }

    pub(super) fn enqueue_reactions(&mut self, now: Instant) {
        while let Some(reaction) = self.parts.reactor.next(now) {
            let request = RawRequest { payload: reaction.body, requester: Requester::nobody() };
            let sorting = Sorting::in_lane(Lane::Reactions);
            let mut pending = self.admit(request, &sorting, Some(reaction.depth), now);
            if let Some(rules) = self.parts.reactor.edited_rules() {
                let answer = ipc::Answer { host_generation: 0, result: Ok(rules) };
                pending.request.answers.insert(ipc::REACTOR_RULES.into(), answer);
            }
            self.queue(pending, None);
        }
    }

    /// Takes up the returns that the master before this one had spooled.
    pub(crate) fn enqueue_leftovers(&mut self) {
        let leftovers = self.spool.leftovers().inspect_err(|error| log::error!("{error}"));
        for Leftover { path, stamp, epoch, size } in leftovers.unwrap_or_default() {
            let mut request = RawRequest { payload: Bytes::new(), requester: Requester::nobody() };
            request.requester.stamp = Some(stamp);
            request.requester.has_left.store(true, Ordering::Relaxed);
            let mut pending =
                self.admit(request, &Sorting::in_lane(Lane::Returns), None, Instant::now());
            pending.request.spooled = Some(path);
            pending.request.size = size;
            pending.request.epoch = epoch;
            self.spool.admit(&mut pending);
            self.queue(pending, None);
        }
    }

    fn submit(&mut self, request: RawRequest, sorting: Sorting, now: Instant) {
        let pending = self.admit(request, &sorting, None, now);
        self.queue(pending, sorting.in_order_for);
    }

    fn admit(
        &mut self,
        RawRequest { payload, requester }: RawRequest,
        sorting: &Sorting,
        reaction_depth: Option<u32>,
        now: Instant,
    ) -> Pending {
        self.last_request += 1;
        // The jid is fixed here, so that a request which is handled twice starts the same job.
        let jid_count = if reaction_depth.is_some() { JOBS_PER_EVENT } else { 1 };
        let stamp = requester.stamp.unwrap_or_else(|| self.parts.jobs.reserve_jids(jid_count));
        let request = ipc::Request {
            id: self.last_request,
            lane: sorting.lane,
            stamp,
            epoch: self.keys.epoch,
            session_unknown: sorting.session_unknown,
            is_own: sorting.is_own,
            size: payload.len(),
            payload,
            spooled: None,
            answers: BTreeMap::new(),
        };
        Pending {
            request,
            arrived: requester.stamp.and_then(|stamp| instant_of(stamp, now)).unwrap_or(now),
            requester,
            reaction_depth,
            is_counted: false,
            drop_if_abandoned: sorting.is_only_for_sender(),
            _guard: None,
        }
    }

    fn queue(&mut self, mut pending: Pending, in_order_for: Option<MinionId>) {
        let ipc::Request { lane, size, .. } = pending.request;
        if lane == Lane::Returns && size > SMALL_MESSAGE && !pending.is_counted {
            self.spool.admit(&mut pending);
        }
        self.pool.submit(pending.ticket(in_order_for));
        self.pending.insert(pending.request.id, pending);
    }

    /// Drops the waiting requests whose senders have gone.
    pub(super) fn drop_abandoned(&mut self, now: Instant) {
        let is_abandoned = |id| self.pending.get(&id).is_some_and(Pending::is_abandoned);
        for id in self.pool.remove_abandoned(now, is_abandoned) {
            self.abandon(id);
        }
    }

    fn abandon(&mut self, id: RequestId) {
        if let Some(pending) = self.remove_pending(id)
            && self.parts.metrics.count_overflow("abandoned")
        {
            log::warn!(
                "senders give up before their turn: {} requests wait in the lane `{}`",
                self.pool.queued(pending.request.lane) + 1,
                pending.request.lane.name()
            );
        }
    }

    pub(super) async fn send_requests(
        &mut self,
        worker: WorkerId,
        batch: Vec<RequestId>,
        now: Instant,
    ) {
        let mut messages = Vec::with_capacity(batch.len());
        for id in batch {
            match self.pending.get(&id) {
                Some(pending) if !pending.is_abandoned() => {
                    self.spool.note_sent(id);
                    messages.push(ToWorker::Request(pending.request.clone()));
                }
                _ => {
                    self.abandon(id);
                    self.pool.withdraw(worker, id, now);
                    self.tick.reset_immediately();
                }
            }
        }
        if !messages.is_empty() {
            self.processes.send(worker, &messages).await;
        }
    }

    pub(super) fn handle_response(&mut self, id: RequestId, response: Response, now: Instant) {
        if let Some(question) = response.question {
            return self.ask_python(id, question);
        }
        let Some(pending) = self.pending.get(&id) else { return };
        let has_sender = !pending.request.is_own && pending.reaction_depth.is_none();
        if let Some(&Effect::Redirect(lane)) = response.effects.last() {
            self.apply_effects(response.effects, None, None);
            self.redirect(id, lane);
        } else if has_sender && launches::starts_job(&response) {
            self.launch(Launch { request: id, response }, now);
        } else {
            self.finish(id, response, now);
        }
    }

    /// Effects come before the reply, so whoever has the reply can count on them.
    pub(super) fn finish(&mut self, id: RequestId, response: Response, now: Instant) {
        let Some(pending) = self.remove_pending(id) else { return };
        let Response { reply, effects, command, .. } = response;
        let is_unstored = effects.iter().any(|effect| matches!(effect, Effect::Stored(Some(_))));
        let is_refused =
            pending.is_counted && !command.ends_with("_return") && pending.requester.has_left();
        if is_unstored || is_refused {
            self.parts.metrics.dropped("return").inc();
        }
        if is_refused && self.parts.metrics.may_log("refused return") {
            log::warn!("a return that had waited is lost: it is damaged, or its key has gone");
        }
        let bytes = reply.map(|reply| self.reply_budget.charge(pending.request.lane, reply));
        let effects = self.hold_if_copied(effects, pending.request.stamp, now);
        let reply = self.apply_effects(effects, bytes, pending.reaction_depth);
        self.parts.metrics.answered(command, now - pending.arrived);
        self.send_when_stored(reply, pending.requester);
    }

    fn redirect(&mut self, id: RequestId, lane: Lane) {
        let Some(mut pending) = self.pending.remove(&id) else { return };
        pending.request.lane = lane;
        pending.request.session_unknown = false;
        pending.drop_if_abandoned = Sorting::in_lane(lane).is_only_for_sender();
        self.queue(pending, None);
    }

    pub(super) fn keep_from_upgrade(&mut self, id: RequestId) {
        if let Some(pending) = self.pending.get_mut(&id) {
            pending._guard = Some(self.parts.gate.guard());
        }
    }

    fn ask_python(&mut self, request: RequestId, question: Question) {
        if question.errand == CallKind::Run {
            self.keep_from_upgrade(request);
        }
        let Some(pending) = self.pending.get(&request) else { return };
        let requester_has_left = Arc::clone(&pending.requester.has_left);
        self.parts.python.calls.submit(Task::Ask { request, question, requester_has_left });
    }

    pub(super) fn handle_ask_outcome(&mut self, outcome: python::AskOutcome) {
        match outcome {
            python::AskOutcome::Answered { request, topic, answer } => {
                if let Some(pending) = self.pending.get_mut(&request) {
                    pending.request.answers.insert(topic, answer);
                }
                self.resubmit(request);
            }
            python::AskOutcome::Waiting { request, topic, answer } => {
                if let Some(pending) = self.pending.get_mut(&request) {
                    pending.request.answers.insert(topic, answer);
                    pending.request.lane = Lane::MixedPillars;
                    // Python would keep its slot for a worker that never comes.
                    pending.drop_if_abandoned = false;
                }
                self.resubmit(request);
            }
            python::AskOutcome::Outdated(request) => self.resubmit(request),
            python::AskOutcome::Abandoned(request) => self.abandon(request),
        }
    }

    fn resubmit(&mut self, id: RequestId) {
        if let Some(pending) = self.pending.get(&id) {
            self.pool.submit(pending.ticket(None));
        }
    }

    pub(super) fn give_up(&mut self, id: RequestId) {
        log::error!("gave up on a request that hangs or kills its workers");
        self.parts.metrics.dropped("request").inc();
        if let Some(pending) = self.remove_pending(id) {
            let reply = msgpack::encode(&"the master could not handle this request".into());
            let _ = pending.requester.reply.send(reply.into());
        }
    }

    pub(super) fn remove_pending(&mut self, id: RequestId) -> Option<Pending> {
        let mut pending = self.pending.remove(&id)?;
        if pending.reaction_depth.is_some() {
            self.parts.reactor.finished(pending.request.payload.len());
        }
        self.spool.release(&mut pending);
        Some(pending)
    }
}

/// Returns the moment of a stamp from before an upgrade.
fn instant_of(stamp: Timestamp, now: Instant) -> Option<Instant> {
    now.checked_sub(Timestamp::now().duration_since(stamp).try_into().ok()?)
}
