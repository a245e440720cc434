//! Calls that end by themselves, and the queues in which they wait for a slot.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use saltern_common::ipc::{Answer, Call, CallKind, PIECES_CALL, Question, RequestId};
use saltern_common::{Jid, Value, lock, map, msgpack};
use saltern_host::OpenCall;
use tokio::sync::mpsc;

use crate::metrics::Metrics;
use crate::shared::{EventSender, LiveConfig, UpgradeGate, UpgradeGuard};

/// These bound the runs that nobody waits for. Questions are bounded by their requests.
const MAX_WAITING: usize = 10_000;
const MAX_WAITING_BYTES: usize = 128 << 20;
const KINDS: [CallKind; 3] = [CallKind::Render, CallKind::Login, CallKind::Run];

pub(crate) enum Task {
    /// A worker's question, whose answer goes back to the hub.
    Ask { request: RequestId, question: Question, requester_has_left: Arc<AtomicBool> },
    /// A runner or the like, which nobody waits for.
    Run(Call, Caller),
}

/// What became of a [`Task::Ask`].
pub(crate) enum AskOutcome {
    Answered {
        request: RequestId,
        topic: String,
        answer: Answer,
    },
    /// A process is waiting for a worker to send it the pieces of a pillar. The answer says where.
    Waiting {
        request: RequestId,
        topic: String,
        answer: Answer,
    },
    /// The host was replaced while the question waited, so the request must start again.
    Outdated(RequestId),
    /// The requester left while the question waited.
    Abandoned(RequestId),
}

/// Who started a run, and so who is told if it fails.
#[derive(Clone)]
pub(crate) enum Caller {
    /// A client may be listening for the result under this jid.
    Client(Jid),
    Reactor,
    /// The scheduler counts the copies of a job that wait or run by the clones of this.
    Schedule {
        _copies: Arc<()>,
    },
}

#[derive(Clone)]
pub(crate) struct Calls {
    live: LiveConfig,
    metrics: Metrics,
    gate: UpgradeGate,
    events: EventSender,
    replies: mpsc::Sender<AskOutcome>,
    queues: Arc<[Mutex<CallQueue>; KINDS.len()]>,
}

#[derive(Default)]
pub(super) struct CallQueue {
    pub(super) waiting: VecDeque<Task>,
    /// The runs that are under way, by their connection, so that an upgrade can keep them alive.
    pub(super) running: BTreeMap<RawFd, Caller>,
    waiting_bytes: usize,
    threads: usize,
}

impl Caller {
    /// A caller that is told of no failure, and counts as no copy of a scheduled job.
    pub(super) fn detached() -> Self {
        Self::Schedule { _copies: Arc::default() }
    }
}

impl Task {
    fn call(&self) -> &Call {
        match self {
            Self::Ask { question, .. } => &question.call,
            Self::Run(call, _) => call,
        }
    }

    fn kind(&self) -> CallKind {
        match self {
            Self::Ask { question, .. } => question.errand,
            Self::Run(..) => CallKind::Run,
        }
    }
}

impl Calls {
    pub(crate) fn new(
        live: LiveConfig,
        metrics: Metrics,
        gate: UpgradeGate,
        events: EventSender,
        replies: mpsc::Sender<AskOutcome>,
    ) -> Self {
        Self { live, metrics, gate, events, replies, queues: Arc::default() }
    }

    /// This never blocks.
    pub(crate) fn submit(&self, task: Task) {
        let kind = task.kind();
        let mut queue = self.queue(kind);
        let is_full =
            queue.waiting.len() >= MAX_WAITING || queue.waiting_bytes >= MAX_WAITING_BYTES;
        if is_full && matches!(task, Task::Run(..)) {
            if self.metrics.count_overflow("run") {
                log::error!("too many runners wait for their turn; further ones are dropped");
            }
            return;
        }
        queue.waiting_bytes += task.call().size();
        queue.waiting.push_back(task);
        self.spawn_up_to(1, kind, &mut queue);
    }

    /// Uses the slots that a reload has added, and tries again for threads that could not start.
    pub(crate) fn start_waiting(&self) {
        for kind in KINDS {
            let mut queue = self.queue(kind);
            self.spawn_up_to(queue.waiting.len(), kind, &mut queue);
        }
    }

    /// Takes over a run that began before an upgrade. It keeps its slot and its caller.
    pub(super) fn adopt(&self, run: OpenCall, caller: Caller) {
        let guard = self.gate.guard();
        let finish = move |calls: &Self| calls.await_run("a runner", run, caller, guard);
        self.spawn(CallKind::Run, &mut self.queue(CallKind::Run), finish);
    }

    pub(super) fn running_count(&self) -> usize {
        self.queues.iter().map(|queue| lock(queue).threads).sum()
    }

    pub(super) fn waiting_count(&self) -> usize {
        self.queues.iter().map(|queue| lock(queue).waiting.len()).sum()
    }

    pub(super) fn queue(&self, kind: CallKind) -> MutexGuard<'_, CallQueue> {
        lock(&self.queues[kind as usize])
    }

    fn slots(&self, kind: CallKind) -> usize {
        let running = self.live.running();
        match kind {
            CallKind::Render | CallKind::Login => running.config().saltern.python_renders.count(),
            CallKind::Run => running.config().saltern.python_runs.count(),
        }
    }

    fn timeout(&self, kind: CallKind) -> Duration {
        let running = self.live.running();
        match kind {
            CallKind::Render | CallKind::Login => running.config().saltern.python_timeout,
            CallKind::Run => running.config().saltern.run_timeout,
        }
    }

    fn spawn_up_to(&self, wanted: usize, kind: CallKind, queue: &mut CallQueue) {
        let free = self.slots(kind).saturating_sub(queue.threads);
        for _ in 0..wanted.min(free) {
            self.spawn(kind, queue, |_| {});
        }
    }

    /// Starts a thread that does `first`, and then serves the queue until that is empty.
    fn spawn(
        &self,
        kind: CallKind,
        queue: &mut CallQueue,
        first: impl FnOnce(&Self) + Send + 'static,
    ) {
        let calls = self.clone();
        let work = move || {
            first(&calls);
            calls.serve(kind);
        };
        match thread::Builder::new().name("plug-in call".into()).spawn(work) {
            Ok(_) => queue.threads += 1,
            Err(error) if self.metrics.may_log("thread") => {
                log::error!("a call to Python has to wait: {error}");
            }
            Err(_) => {}
        }
    }

    fn serve(&self, kind: CallKind) {
        loop {
            let mut queue = self.queue(kind);
            // A reload may have taken slots away.
            let is_surplus = queue.threads > self.slots(kind);
            let Some(task) = queue.waiting.pop_front_if(|_| !is_surplus) else {
                queue.threads -= 1;
                return;
            };
            queue.waiting_bytes -= task.call().size();
            match task {
                Task::Ask { request, question, requester_has_left } => {
                    drop(queue);
                    self.ask(request, question, &requester_has_left);
                }
                Task::Run(call, caller) => {
                    // The run is now neither waiting nor running, and an upgrade would miss it.
                    let guard = self.gate.guard();
                    drop(queue);
                    self.run(&call, caller, guard);
                }
            }
        }
    }

    fn ask(&self, request: RequestId, question: Question, has_left: &AtomicBool) {
        let Question { topic, call, errand: kind, host_generation } = question;
        let reply = |outcome| _ = self.replies.blocking_send(outcome);
        let running = self.live.running();
        if has_left.load(Ordering::Relaxed) {
            return reply(AskOutcome::Abandoned(request));
        }
        if host_generation != running.snapshot.host_generation {
            return reply(AskOutcome::Outdated(request));
        }

        let answer = |result: Result<Value>| Answer {
            host_generation,
            result: match result {
                Ok(value) => Ok(msgpack::encode(&value).into()),
                Err(error) => Err(format!("{error:#}")),
            },
        };
        // A call for pieces answers with its first note. It keeps its slot and its timeout after
        // that.
        let mut topic = Some(topic);
        let on_note = |note| {
            if let Some(topic) = topic.take_if(|_| call.name == PIECES_CALL) {
                reply(AskOutcome::Waiting { request, topic, answer: answer(Ok(note)) });
            }
        };
        let timeout = self.timeout(kind);
        let result = super::open(running, &call).and_then(|mut open| open.follow(timeout, on_note));
        if let Some(topic) = topic {
            reply(AskOutcome::Answered { request, topic, answer: answer(result) });
        }
    }

    fn run(&self, call: &Call, caller: Caller, guard: UpgradeGuard) {
        let name = format!("`{}`", call.name);
        match super::open(self.live.running(), call) {
            Ok(run) => self.await_run(&name, run, caller, guard),
            Err(error) => {
                drop(guard);
                self.report_failure(&name, caller, &error);
            }
        }
    }

    /// `guard` is released as soon as an upgrade can find the run.
    fn await_run(&self, name: &str, mut run: OpenCall, caller: Caller, guard: UpgradeGuard) {
        self.queue(CallKind::Run).running.insert(run.descriptor(), caller);
        drop(guard);
        let result = run.finish(self.timeout(CallKind::Run));
        let caller = self.queue(CallKind::Run).running.remove(&run.descriptor());
        drop(run);
        if let (Err(error), Some(caller)) = (result, caller) {
            self.report_failure(name, caller, &error);
        }
    }

    fn report_failure(&self, name: &str, caller: Caller, error: &anyhow::Error) {
        let error = format!("{error:#}");
        log::error!("{name} failed in Python: {error}");
        match caller {
            Caller::Client(jid) => {
                let data = map! { "jid" => jid.as_str(), "return" => error, "success" => false };
                self.events.fire(format!("salt/run/{jid}/ret"), data);
            }
            Caller::Reactor => self.events.fire("saltern/reactor/error", map! { "error" => error }),
            Caller::Schedule { .. } => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use saltern_common::Map;

    use super::*;
    use crate::shared::testing::live_config;

    #[test]
    fn a_client_is_told_when_its_runner_cannot_start() {
        let (live, _root) = live_config("");
        let (sender, mut events) = mpsc::channel(1);
        let (replies, _) = mpsc::channel(1);
        let gate = UpgradeGate::default();
        let calls = Calls::new(live, Metrics::new(), gate, EventSender::new(sender), replies);

        let jid = Jid::parse("20260101000000000000").unwrap();
        calls.submit(Task::Run(Call::new("runner", &Map::new()), Caller::Client(jid)));
        let event = events.blocking_recv().unwrap();
        assert_eq!(event.tag, "salt/run/20260101000000000000/ret");
        assert!(!event.data.field("success").is_truthy());
    }
}
