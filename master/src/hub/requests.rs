//! A request's way through the hub: into a queue, to a worker, perhaps by the plug-in host, and back.

use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::ipc::{
    Answer, Effect, Errand, JOBS_PER_EVENT, Lane, Request, RequestId, Response, ToWorker,
};
use saltern_common::{Map, Value, map, msgpack};
use tokio::sync::oneshot;
use tokio::task::spawn_local;

use super::Hub;
use super::triage::Sorting;
use crate::keeper::KeyChange;
use crate::plugins::{self, Content, Origin, Task};
use crate::pool::{Ticket, WorkerId};
use crate::reactor::Trigger;
use crate::shared::Unfinished;

/// Stock `salt` looks its job up in `master_job_cache` as soon as it has the reply.
const RECORD_DEADLINE: Duration = Duration::from_secs(4);

pub(crate) struct Requester {
    /// Dropped if the request is to go unanswered.
    pub(crate) reply: oneshot::Sender<Bytes>,
    pub(crate) has_left: Arc<AtomicBool>,
    /// If it was given one before an upgrade.
    pub(crate) stamp: Option<Timestamp>,
}

pub(super) struct Pending {
    request: Request,
    arrived: Instant,
    requester: Requester,
    is_sealed: bool,
    /// Of the event, if this is a reaction.
    depth: Option<u32>,
    /// Once it has set off something that must not be done twice.
    _unfinished: Option<Unfinished>,
}

#[derive(Default)]
struct Reply {
    bytes: Option<Bytes>,
    /// What should be stored before it is sent.
    after: Vec<oneshot::Receiver<()>>,
    /// The minions that were not sent its job, and why.
    unsent: Map,
    /// Its job, if that must be stored in the queue before the reply says so.
    queued: Option<Bytes>,
}

impl Reply {
    fn send(self, requester: Requester) {
        let Some(mut bytes) = self.bytes else { return };
        if !self.unsent.is_empty()
            && let Ok(mut fields) = msgpack::decode_map(&bytes)
        {
            fields.set("unsent", self.unsent);
            bytes = msgpack::encode_map(&fields).into();
        }
        let _ = requester.reply.send(bytes);
    }
}

impl Requester {
    fn nobody() -> Self {
        Self { reply: oneshot::channel().0, has_left: Arc::default(), stamp: None }
    }
}

impl Hub {
    pub(super) fn enqueue(&mut self, payload: Bytes, requester: Requester, now: Instant) {
        let sorting = self.triage.sort(&payload);
        self.enqueue_sorted(payload, requester, sorting, None, now);
    }

    pub(super) fn take_reactions(&mut self, now: Instant) {
        let reactor = Rc::clone(&self.bus.reactor);
        while let Some(trigger) = reactor.borrow_mut().next(now) {
            let sorting = Sorting::plain(Lane::Reactions);
            self.enqueue_sorted(
                trigger.body,
                Requester::nobody(),
                sorting,
                Some(trigger.depth),
                now,
            );
        }
    }

    pub(super) fn enqueue_own(
        &mut self,
        payload: Bytes,
        reply: oneshot::Sender<Bytes>,
        now: Instant,
    ) {
        let sorting = Sorting { is_own: true, ..Sorting::plain(Lane::General) };
        self.enqueue_sorted(
            payload,
            Requester { reply, ..Requester::nobody() },
            sorting,
            None,
            now,
        );
    }

    /// A job of the master's own.
    pub(super) fn publish(&mut self, kind: &str, target: Value, function: &str, now: Instant) {
        let snapshot = &self.shared.running().snapshot;
        let Some((user, key)) =
            snapshot.administrators.iter().find_map(|user| snapshot.user_keys.get_key_value(user))
        else {
            return;
        };
        let mut load =
            map! { "cmd" => "publish", "tgt_type" => kind, "tgt" => target, "fun" => function };
        load.extend(
            map! { "arg" => Value::List(Vec::new()), "user" => user, "key" => key.expose() },
        );
        let payload =
            msgpack::encode_map(&map! { "enc" => "clear", "version" => 3, "load" => load });
        self.enqueue(payload.into(), Requester::nobody(), now);
    }

    fn enqueue_sorted(
        &mut self,
        payload: Bytes,
        requester: Requester,
        sorting: Sorting,
        depth: Option<u32>,
        now: Instant,
    ) {
        self.last_request += 1;
        let Sorting { lane, in_order_for, is_sealed, is_own, session_unknown } = sorting;
        let (id, stamp) = (
            self.last_request,
            requester.stamp.unwrap_or_else(|| {
                self.members
                    .jids
                    .borrow_mut()
                    .reserve(Timestamp::now(), depth.map_or(1, |_| JOBS_PER_EVENT))
            }),
        );
        let request =
            Request { id, lane, stamp, session_unknown, is_own, payload, answers: BTreeMap::new() };
        self.pool.submit(Ticket::new(id, lane, request.payload.len(), in_order_for));
        self.pending.insert(
            id,
            Pending { request, arrived: now, requester, is_sealed, depth, _unfinished: None },
        );
    }

    pub(super) async fn send(&mut self, worker: WorkerId, batch: Vec<RequestId>, now: Instant) {
        let mut parts = Vec::with_capacity(batch.len());
        for request in batch {
            match self.pending.get(&request) {
                // A `salt` that gave up tries again, and its job must not run once for each try.
                Some(pending)
                    if pending.is_sealed || !pending.requester.has_left.load(Ordering::Relaxed) =>
                {
                    parts.push(ToWorker::Request(pending.request.clone()));
                }
                _ => {
                    self.pending.remove(&request);
                    self.pool.withdraw(worker, request, now);
                    self.tick.reset_immediately();
                }
            }
        }
        if !parts.is_empty() {
            self.processes.send(worker, &parts).await;
        }
    }

    pub(super) fn resume(&mut self, request: RequestId, answer: Option<(String, Answer)>) {
        if let Some(pending) = self.pending.get_mut(&request) {
            let Request { lane, payload, answers, .. } = &mut pending.request;
            answers.extend(answer);
            self.pool.submit(Ticket::new(request, *lane, payload.len(), None));
        }
    }

    /// By the address of each requester's `has_left`.
    pub(super) fn stamps(&self) -> HashMap<*const AtomicBool, Timestamp> {
        self.pending
            .values()
            .map(|pending| (Arc::as_ptr(&pending.requester.has_left), pending.request.stamp))
            .collect()
    }

    pub(super) fn open_reactions(&self) -> impl Iterator<Item = Trigger> {
        let mut open: Vec<_> = self
            .pending
            .values()
            .filter_map(|pending| Some((&pending.request, pending.depth?)))
            .collect();
        open.sort_by_key(|(request, _)| request.id);
        open.into_iter().map(|(request, depth)| Trigger { body: request.payload.clone(), depth })
    }

    pub(super) fn give_up(&mut self, request: RequestId) {
        log::error!("gave up on a request that hangs or kills its workers");
        self.shared.metrics.dropped("request").inc();
        let reply = msgpack::encode(&"the master could not handle this request".into());
        self.dequeue(request).map(|pending| pending.requester.reply.send(reply.into()));
    }

    pub(super) fn dequeue(&mut self, request: RequestId) -> Option<Pending> {
        let pending = self.pending.remove(&request)?;
        pending
            .depth
            .inspect(|_| self.bus.reactor.borrow_mut().finished(pending.request.payload.len()));
        Some(pending)
    }

    /// Effects come before the reply, so whoever has the reply can count on them.
    pub(super) fn finish(&mut self, request: RequestId, response: Response, now: Instant) {
        if let Some((question, pending)) = response.question.zip(self.pending.get_mut(&request)) {
            if question.errand == Errand::Run {
                pending._unfinished = Some(self.shared.unfinished());
            }
            let asker_has_left = Arc::clone(&pending.requester.has_left);
            return plugins::submit(&self.shared, Task::Ask { request, question, asker_has_left });
        }
        let Some(pending) = self.dequeue(request) else { return };
        let mut answer = Reply { bytes: response.reply, ..Reply::default() };
        for effect in response.effects {
            if let Err(error) = self.apply(effect, pending.depth, &mut answer) {
                log::error!("{error:#}");
                answer.bytes = Some(msgpack::encode(&format!("{error:#}").into()).into());
                break;
            }
        }
        self.shared.metrics.answered(response.command, now - pending.arrived);
        if answer.after.is_empty() && answer.queued.is_none() {
            return answer.send(pending.requester);
        }
        let (members, unfinished) = (Rc::clone(&self.members), self.shared.unfinished());
        spawn_local(async move {
            let _unfinished = unfinished;
            let deadline = tokio::time::Instant::now() + RECORD_DEADLINE;
            if let Some(job) = &answer.queued {
                members.store_queued(job, &mut answer.unsent).await;
            }
            for stored in answer.after.drain(..) {
                let _ = tokio::time::timeout_at(deadline, stored).await;
            }
            answer.send(pending.requester);
        });
    }

    /// `depth` is that of the event, for a reaction's effects.
    fn apply(&mut self, effect: Effect, depth: Option<u32>, reply: &mut Reply) -> Result<()> {
        let (shared, running) = (&self.shared, self.shared.running());
        let plugins = &running.config().plugins;
        let started =
            |jid: &[u8]| depth.inspect(|depth| self.bus.reactor.borrow_mut().started(jid, *depth));
        match effect {
            Effect::Fire(event) => self.bus.relay(&event, depth),
            Effect::FireReturn { jid, minion, events, record }
                if self.seen_returns.is_first(&jid, &minion) =>
            {
                events.iter().for_each(|event| self.bus.relay(event, None));
                if let Some((cache, record)) = plugins.master_job_cache.as_ref().zip(record) {
                    plugins::record(shared, cache, Content::Jobs, record, None);
                }
            }
            Effect::FireReturn { .. } => {}
            Effect::Record(job) => {
                if let Some(cache) = plugins
                    .ext_job_cache
                    .as_ref()
                    .filter(|_| plugins.ext_job_cache != plugins.master_job_cache)
                {
                    plugins::record(shared, cache, Content::Jobs, job.clone(), None);
                }
                if let Some(cache) = &plugins.master_job_cache {
                    let (waiter, done) = oneshot::channel();
                    plugins::record(shared, cache, Content::Jobs, job, Some(waiter));
                    reply.after.push(done);
                }
            }
            Effect::Run { jid, call } => {
                started(jid.as_str().as_bytes());
                plugins::submit(
                    shared,
                    Task::Run(call, depth.map_or(Origin::Client(jid), |_| Origin::Reactor)),
                );
            }
            Effect::LearnSession { minion, key } => self.triage.learn(minion, &key),
            Effect::Publish(publication) => {
                msgpack::peek(&publication.job, &["jid"]).map(started);
                let (unsent, is_queued) =
                    self.members.publish(&publication).context("cannot publish the job")?;
                reply.unsent = unsent;
                reply.queued = is_queued.then_some(publication.job);
            }
            Effect::PillarChanged(minion) => self.rollouts.pillar_changed(&minion),
            Effect::Report { minion, load } => self.rollouts.hear(&minion, &load),
            Effect::Stored(error) => self.storage_error = error,
            Effect::SignedIn(minion) => self.members.signed_in(minion),
            Effect::KeySeen { minion, digest } => {
                self.change_key(&minion, KeyChange::Accepted(digest))?
            }
            Effect::Identify { minion, nonce, clock } => {
                self.members.identify(&minion, &nonce, clock, false)
            }
            Effect::IdentifyProxy { minion, nonce, clock } => {
                self.members.identify(&minion, &nonce, clock, true)
            }
            Effect::Leave { minion, notice, clock } => {
                self.members.announce(&minion, notice, clock)
            }
        }
        Ok(())
    }
}
