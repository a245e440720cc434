//! A request's way through the hub: into a lane, to a worker, perhaps to Python and to a worker
//! again, and back to its sender.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Instant;

use saltern_common::ipc::{
    self, CallKind, JOBS_PER_EVENT, Lane, Question, RequestId, Response, ToWorker,
};
use saltern_common::msgpack;

use super::Hub;
use super::triage::Sorting;
use crate::net::{RawRequest, Requester};
use crate::python::{self, Task};
use crate::shared::UpgradeGuard;
use crate::workers::{Ticket, WorkerId};

/// A request that has not been answered yet.
pub(super) struct Pending {
    pub(super) request: ipc::Request,
    pub(super) requester: Requester,
    /// The depth of the event, if the request is to react to one.
    pub(super) reaction_depth: Option<u32>,
    arrived: Instant,
    /// Whether the request is dropped if its sender hangs up while it waits.
    drop_if_abandoned: bool,
    /// This is set once the request has started something that must not be done twice.
    _guard: Option<UpgradeGuard>,
}

impl Pending {
    fn is_abandoned(&self) -> bool {
        self.drop_if_abandoned && self.requester.has_left.load(Ordering::Relaxed)
    }
}

impl Hub {
    pub(super) fn enqueue(&mut self, request: RawRequest, now: Instant) {
        let sorting = self.triage.sort(&request.payload);
        self.submit(request, sorting, None, now);
    }

    pub(super) fn enqueue_trusted(&mut self, request: RawRequest, now: Instant) {
        let sorting = Sorting { is_own: true, ..Sorting::in_lane(Lane::General) };
        self.submit(request, sorting, None, now);
    }

    pub(super) fn enqueue_reactions(&mut self, now: Instant) {
        while let Some(reaction) = self.parts.reactor.next(now) {
            let request = RawRequest { payload: reaction.body, requester: Requester::nobody() };
            self.submit(request, Sorting::in_lane(Lane::Reactions), Some(reaction.depth), now);
        }
    }

    fn submit(
        &mut self,
        RawRequest { payload, requester }: RawRequest,
        sorting: Sorting,
        reaction_depth: Option<u32>,
        now: Instant,
    ) {
        let Sorting { lane, in_order_for, drop_if_abandoned, is_own, session_unknown } = sorting;
        self.last_request += 1;
        let id = self.last_request;
        // The jid is fixed here, so that a request which is handled twice starts the same job.
        let jid_count = if reaction_depth.is_some() { JOBS_PER_EVENT } else { 1 };
        let stamp = requester.stamp.unwrap_or_else(|| self.parts.jobs.reserve_jids(jid_count));

        self.pool.submit(Ticket::new(id, lane, payload.len(), in_order_for));
        let answers = BTreeMap::new();
        let request = ipc::Request { id, lane, stamp, session_unknown, is_own, payload, answers };
        let pending = Pending {
            request,
            requester,
            reaction_depth,
            arrived: now,
            drop_if_abandoned,
            _guard: None,
        };
        self.pending.insert(id, pending);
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
                    messages.push(ToWorker::Request(pending.request.clone()));
                }
                _ => {
                    self.pending.remove(&id);
                    self.pool.withdraw(worker, id, now);
                    self.tick.reset_immediately();
                }
            }
        }
        if !messages.is_empty() {
            self.processes.send(worker, &messages).await;
        }
    }

    /// Effects come before the reply, so whoever has the reply can count on them.
    pub(super) fn handle_response(&mut self, id: RequestId, response: Response, now: Instant) {
        if let Some(question) = response.question {
            return self.ask_python(id, question);
        }
        let Some(pending) = self.remove_pending(id) else { return };
        let reply = self.apply_effects(response.effects, response.reply, pending.reaction_depth);
        self.parts.metrics.answered(response.command, now - pending.arrived);
        self.send_when_stored(reply, pending.requester);
    }

    fn ask_python(&mut self, request: RequestId, question: Question) {
        let Some(pending) = self.pending.get_mut(&request) else { return };
        let Question { errand: kind, .. } = question;
        if kind == CallKind::Run {
            pending._guard = Some(self.parts.gate.guard());
        }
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
            python::AskOutcome::Outdated(request) => self.resubmit(request),
            python::AskOutcome::Abandoned(request) => {
                self.remove_pending(request);
            }
        }
    }

    fn resubmit(&mut self, id: RequestId) {
        if let Some(Pending { request, .. }) = self.pending.get(&id) {
            self.pool.submit(Ticket::new(id, request.lane, request.payload.len(), None));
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

    fn remove_pending(&mut self, id: RequestId) -> Option<Pending> {
        let pending = self.pending.remove(&id)?;
        if pending.reaction_depth.is_some() {
            self.parts.reactor.finished(pending.request.payload.len());
        }
        Some(pending)
    }
}
