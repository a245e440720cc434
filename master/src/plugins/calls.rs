//! Calls that end by themselves, and the slots that they wait for.

use std::collections::{BTreeSet, VecDeque};
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use saltern_common::ipc::{Answer, Call, Errand, Question, RequestId};
use saltern_common::lock;
use saltern_common::{Jid, map, msgpack};
use saltern_config::Config;
use saltern_host::OpenCall;

use crate::hub::Input;
use crate::shared::{Shared, Unfinished};

/// Of the runs that nobody waits for. Questions are bounded by the requests that they belong to.
const MAX_WAITING: usize = 10_000;
const MAX_WAITING_BYTES: usize = 128 << 20;

pub(crate) enum Task {
    Ask { request: RequestId, question: Question, asker_has_left: Arc<AtomicBool> },
    Run(Call, Origin),
}

pub(crate) enum Origin {
    /// Someone may be listening for the result under this jid.
    Client(Jid),
    Reactor,
    /// Each copy of a job that waits or runs holds this.
    Schedule {
        _copies: Arc<()>,
    },
}

#[derive(Default)]
pub(super) struct Slots(pub(super) [Mutex<Line>; 3]);

#[derive(Default)]
pub(super) struct Line {
    pub(super) waiting: VecDeque<Task>,
    /// Of the runs that nobody waits for, so that an upgrade can keep them alive.
    pub(super) running: BTreeSet<RawFd>,
    bytes: usize,
    threads: usize,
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
        if shared.metrics.dropped("run").inc().is_multiple_of(1000) {
            log::error!("too many runners wait for their turn; further ones are dropped");
        }
        return;
    }
    line.bytes += call.size();
    line.waiting.push_back(task);
    if line.threads < limits(shared.running().config(), errand).0 {
        let shared = Arc::clone(shared);
        match thread::Builder::new()
            .name("plug-in call".into())
            .spawn(move || work(&shared, errand))
        {
            Ok(_) => line.threads += 1,
            Err(error) => log::error!("a call to Python has to wait: {error}"),
        }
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
            let error = format!(
                "{:#}",
                super::open(running, &call)
                    .and_then(|open| see_through(shared, open, starting))
                    .err()?
            );
            log::error!("`{}` failed in Python: {error}", call.name);
            match origin {
                Origin::Client(jid) => {
                    let data =
                        map! { "jid" => jid.as_str(), "return" => error, "success" => false };
                    Some(Input::Fire(format!("salt/run/{jid}/ret"), data))
                }
                Origin::Reactor => {
                    Some(Input::Fire("saltern/reactor/error".into(), map! { "error" => error }))
                }
                Origin::Schedule { .. } => None,
            }
        }
    }
}

pub(super) fn see_through(
    shared: &Shared,
    mut run: OpenCall,
    starting: Option<Unfinished>,
) -> anyhow::Result<()> {
    let line = &shared.plugins.calls.0[Errand::Run as usize];
    lock(line).running.insert(run.descriptor());
    drop(starting);
    let deadline = shared.running().config().saltern.run_timeout;
    let result = run.finish(deadline);
    lock(line).running.remove(&run.descriptor());
    result.map(drop)
}
