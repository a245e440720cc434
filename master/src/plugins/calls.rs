//! Calls that end by themselves, and the slots that they wait for.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use saltern_common::ipc::{Answer, Call, Errand, Question, RequestId};
use saltern_common::lock;
use saltern_common::{Jid, map, msgpack};
use saltern_config::Config;
use saltern_host::OpenCall;
use serde::{Deserialize, Serialize};

use crate::hub::Input;
use crate::shared::{Shared, Unfinished};

/// Of the runs that nobody waits for. Questions are bounded by the requests that they belong to.
const MAX_WAITING: usize = 10_000;
const MAX_WAITING_BYTES: usize = 128 << 20;

pub(crate) enum Task {
    Ask { request: RequestId, question: Question, asker_has_left: Arc<AtomicBool> },
    Run(Call, Origin),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Origin {
    /// Someone may be listening for the result under this jid.
    Client(Jid),
    Reactor,
    /// Each copy of a job that waits or runs holds this.
    Schedule {
        #[serde(skip)]
        _copies: Arc<()>,
    },
}

#[derive(Default)]
pub(super) struct Slots(pub(super) [Mutex<Line>; 3]);

#[derive(Default)]
pub(super) struct Line {
    pub(super) waiting: VecDeque<Task>,
    /// Of the runs that nobody waits for, so that an upgrade can keep them alive.
    pub(super) running: BTreeMap<RawFd, Origin>,
    bytes: usize,
    threads: usize,
}

impl Origin {
    /// One that is told of no failure, and counts as no copy of a scheduled job.
    pub(super) fn detached() -> Self {
        Self::Schedule { _copies: Arc::default() }
    }
}

impl Slots {
    /// Running, and waiting.
    pub(super) fn count(&self) -> (usize, usize) {
        self.0
            .iter()
            .map(lock)
            .fold((0, 0), |sum, line| (sum.0 + line.threads, sum.1 + line.waiting.len()))
    }
}

impl Task {
    fn call(&self) -> (&Call, Errand) {
        match self {
            Self::Ask { question, .. } => (&question.call, question.errand),
            Self::Run(call, _) => (call, Errand::Run),
        }
    }
}

fn limits(config: &Config, errand: Errand) -> (usize, Duration) {
    let own = &config.saltern;
    match errand {
        Errand::Render | Errand::Login => (own.python_renders.count(), own.python_timeout),
        Errand::Run => (own.python_runs.count(), own.run_timeout),
    }
}

/// Never blocks.
pub(crate) fn submit(shared: &Arc<Shared>, task: Task) {
    let (call, errand) = task.call();
    let mut line = lock(&shared.plugins.calls.0[errand as usize]);
    if matches!(task, Task::Run(..))
        && (line.waiting.len() >= MAX_WAITING || line.bytes >= MAX_WAITING_BYTES)
    {
        if shared.metrics.count_overflow("run") {
            log::error!("too many runners wait for their turn; further ones are dropped");
        }
        return;
    }
    line.bytes += call.size();
    line.waiting.push_back(task);
    hire(shared, errand, &mut line, 1);
}

/// For slots that a reload has added, or a thread that could not be started before.
pub(crate) fn start_waiting_calls(shared: &Arc<Shared>) {
    for errand in [Errand::Render, Errand::Login, Errand::Run] {
        let mut line = lock(&shared.plugins.calls.0[errand as usize]);
        let waiting = line.waiting.len();
        hire(shared, errand, &mut line, waiting);
    }
}

/// A run that began before an upgrade keeps its slot, and its origin.
pub(super) fn adopt(shared: &Arc<Shared>, run: OpenCall, origin: Origin) {
    let starting = Some(shared.unfinished());
    let finish = move |shared: &Shared| see_through(shared, "a runner", run, origin, starting);
    let mut line = lock(&shared.plugins.calls.0[Errand::Run as usize]);
    spawn_thread(shared, Errand::Run, &mut line, finish);
}

fn hire(shared: &Arc<Shared>, errand: Errand, line: &mut Line, wanted: usize) {
    let free = limits(shared.running().config(), errand).0.saturating_sub(line.threads);
    (0..wanted.min(free)).for_each(|_| spawn_thread(shared, errand, line, |_| {}));
}

fn spawn_thread(
    shared: &Arc<Shared>,
    errand: Errand,
    line: &mut Line,
    first: impl FnOnce(&Shared) + Send + 'static,
) {
    let own = Arc::clone(shared);
    let serve = move || {
        first(&own);
        work(&own, errand);
    };
    match thread::Builder::new().name("plug-in call".into()).spawn(serve) {
        Ok(_) => line.threads += 1,
        Err(error) if shared.metrics.complaints.allows("thread", Instant::now()) => {
            log::error!("a call to Python has to wait: {error}")
        }
        Err(_) => {}
    }
}

fn work(shared: &Shared, errand: Errand) {
    loop {
        let (slots, deadline) = limits(shared.running().config(), errand);
        let mut line = lock(&shared.plugins.calls.0[errand as usize]);
        let is_surplus = line.threads > slots;
        let Some(task) = line.waiting.pop_front_if(|_| !is_surplus) else {
            return line.threads -= 1;
        };
        line.bytes -= task.call().0.size();
        let starting = matches!(task, Task::Run(..)).then(|| shared.unfinished());
        drop(line);
        if let Some(input) = perform(shared, task, deadline, starting) {
            let _ = shared.hub.blocking_send(input);
        }
    }
}

fn perform(
    shared: &Shared,
    task: Task,
    deadline: Duration,
    starting: Option<Unfinished>,
) -> Option<Input> {
    let running = shared.running();
    match task {
        Task::Ask { request, asker_has_left, .. } if asker_has_left.load(Ordering::Relaxed) => {
            Some(Input::Abandoned(request))
        }
        // Its generation has gone while it waited, so it starts again under this one.
        Task::Ask { request, question, .. }
            if question.host_generation != running.snapshot.host_generation =>
        {
            Some(Input::Answered(request, None))
        }
        Task::Ask { request, question: Question { topic, call, host_generation, .. }, .. } => {
            let result = super::open(running, &call).and_then(|mut open| open.finish(deadline));
            let result = result
                .map(|value| msgpack::encode(&value).into())
                .map_err(|error| format!("{error:#}"));
            Some(Input::Answered(request, Some((topic, Answer { host_generation, result }))))
        }
        Task::Run(call, origin) => {
            let what = format!("`{}`", call.name);
            match super::open(running, &call) {
                Ok(run) => see_through(shared, &what, run, origin, starting),
                Err(error) => {
                    drop(starting);
                    report_failure(shared, &what, origin, &error);
                }
            }
            None
        }
    }
}

fn see_through(
    shared: &Shared,
    what: &str,
    mut run: OpenCall,
    origin: Origin,
    starting: Option<Unfinished>,
) {
    let line = &shared.plugins.calls.0[Errand::Run as usize];
    lock(line).running.insert(run.descriptor(), origin);
    drop(starting);
    let deadline = shared.running().config().saltern.run_timeout;
    let result = run.finish(deadline);
    let origin = lock(line).running.remove(&run.descriptor());
    drop(run);
    if let Some((error, origin)) = result.err().zip(origin) {
        report_failure(shared, what, origin, &error);
    }
}

fn report_failure(shared: &Shared, what: &str, origin: Origin, error: &anyhow::Error) {
    let error = format!("{error:#}");
    log::error!("{what} failed in Python: {error}");
    let (tag, data) = match origin {
        Origin::Client(jid) => (
            format!("salt/run/{jid}/ret"),
            map! { "jid" => jid.as_str(), "return" => error, "success" => false },
        ),
        Origin::Reactor => ("saltern/reactor/error".into(), map! { "error" => error }),
        Origin::Schedule { .. } => return,
    };
    let _ = shared.hub.blocking_send(Input::Fire(tag, data));
}
