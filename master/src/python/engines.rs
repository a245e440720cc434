//! Calls that are meant to run for ever. Each is restarted when it ends, and when its own settings
//! change. Salt's scheduler, the keeper of an external cache and the updates of file server
//! backends are run as engines too.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use saltern_common::ipc::Call;
use saltern_common::{Map, Series, Value, lock, map};
use saltern_config::cluster::EnginePlacement;
use saltern_host::CallUpdate;
use saltern_protocol::ServiceStatus;
use tokio_util::sync::CancellationToken;

use super::{Caller, Calls, Task};
use crate::shared::Lead;
use crate::shared::{LiveConfig, Running};
use crate::sys::tasks::TaskGroup;

const POLL: Duration = Duration::from_millis(200);
const STOP_GRACE: Duration = Duration::from_secs(5);
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub(crate) enum EngineKind {
    /// All but the scheduler.
    Configured,
    /// The scheduler, which only one master may run.
    Scheduler,
}

/// The engines of one kind.
#[derive(Clone)]
pub(crate) struct Engines {
    kind: EngineKind,
    live: LiveConfig,
    calls: Calls,
    lead: Lead,
    started: Arc<Mutex<Vec<Engine>>>,
}

/// An engine runs for as long as the settings have one that is equal to this.
#[derive(Clone, PartialEq)]
struct Spec {
    name: String,
    options: Value,
}

struct Engine {
    spec: Spec,
    stop: CancellationToken,
    status: Arc<Mutex<ServiceStatus>>,
    thread: JoinHandle<()>,
}

/// What the thread of one engine needs.
struct Supervisor {
    engines: Engines,
    spec: Spec,
    stop: CancellationToken,
    status: Arc<Mutex<ServiceStatus>>,
}

impl EngineKind {
    fn wanted(self, running: &Running) -> Vec<(Spec, Call)> {
        match self {
            Self::Configured => [configured(running), on_every_master(running)].concat(),
            Self::Scheduler if running.config().plugins.has("schedule") => {
                let options = running.loaded.resolved.field("schedule").clone();
                vec![(
                    Spec { name: "schedule".into(), options },
                    Call::new("scheduler", &Map::new()),
                )]
            }
            Self::Scheduler => Vec::new(),
        }
    }
}

/// Returns the site's `engines` and `ext_processes`.
fn configured(running: &Running) -> Vec<(Spec, Call)> {
    let plugins = &running.config().plugins;
    let mut wanted = Vec::new();
    for engine in &plugins.engines {
        let spec =
            Spec { name: format!("engine {}", engine.name), options: engine.options.clone() };
        let arguments = map! { "module" => &engine.module, "position" => engine.position };
        wanted.push((spec, Call::new("engine", &arguments)));
    }
    for name in &plugins.processes {
        let spec = Spec { name: format!("process {name}"), options: Value::Nil };
        wanted.push((spec, Call::new("process", &map! { "name" => name })));
    }
    wanted
}

/// Returns what keeps a master's own files current. Each is restarted with the plug-in host.
fn on_every_master(running: &Running) -> Vec<(Spec, Call)> {
    let config = running.config();
    let spec = |name| Spec { name, options: running.snapshot.host_generation.into() };
    let mut wanted = Vec::new();
    if let Some(driver) = &config.plugins.cache {
        let arguments = map! { "is_3006" => config.saltern.salt_version == Series::V3006 };
        wanted.push((spec(format!("cache {driver}")), Call::new("keep_cache", &arguments)));
    }
    for (_, backend) in &config.plugins.file_backends {
        let call = Call::new("update_files", &map! { "backend" => backend });
        wanted.push((spec(format!("backend {backend}")), call));
    }
    wanted
}

impl Engines {
    pub(crate) fn new(kind: EngineKind, live: LiveConfig, calls: Calls, lead: Lead) -> Self {
        Self { kind, live, calls, lead, started: Arc::default() }
    }

    /// Stops the engines that the settings no longer have, and starts the missing ones in `tasks`.
    pub(crate) fn reconcile(&self, tasks: &TaskGroup) -> Result<()> {
        let running = self.live.running();
        let cluster = running.config().saltern.cluster.as_ref();
        let is_everywhere = matches!(self.kind, EngineKind::Configured)
            && cluster.is_some_and(|cluster| cluster.engines == EnginePlacement::All);
        let is_here = is_everywhere || self.lead.is_held();
        let wanted = match self.kind {
            kind if is_here => kind.wanted(&running),
            EngineKind::Configured => on_every_master(&running),
            EngineKind::Scheduler => Vec::new(),
        };
        let mut started = lock(&self.started);
        started.retain(|engine| !engine.thread.is_finished());
        for engine in started.iter() {
            if wanted.iter().all(|(spec, _)| *spec != engine.spec) {
                engine.stop.cancel();
            }
        }
        for (spec, _) in wanted {
            // An engine of the same name that is being stopped must have gone first.
            let is_in_the_way = |engine: &Engine| {
                engine.spec == spec || (engine.spec.name == spec.name && engine.stop.is_cancelled())
            };
            if !started.iter().any(is_in_the_way) {
                started.push(self.start(spec, tasks)?);
            }
        }
        Ok(())
    }

    pub(super) fn status(&self) -> Vec<ServiceStatus> {
        let started = lock(&self.started);
        let alive = started.iter().filter(|engine| !engine.thread.is_finished());
        alive.map(|engine| lock(&engine.status).clone()).collect()
    }

    fn start(&self, spec: Spec, tasks: &TaskGroup) -> Result<Engine> {
        let stop = tasks.token().child_token();
        let status = ServiceStatus { name: spec.name.clone(), ..ServiceStatus::default() };
        let status = Arc::new(Mutex::new(status));
        let supervisor = Supervisor {
            engines: self.clone(),
            spec: spec.clone(),
            stop: stop.clone(),
            status: Arc::clone(&status),
        };
        let thread = tasks.spawn_thread("plug-in service", move || supervisor.run())?;
        Ok(Engine { spec, stop, status, thread })
    }
}

impl Supervisor {
    fn run(self) {
        let mut backoff = FIRST_BACKOFF;
        while !self.stop.is_cancelled() {
            let began = Instant::now();
            let Err(error) = self.run_once() else { return };
            if began.elapsed() > LONGEST_BACKOFF {
                backoff = FIRST_BACKOFF;
            }
            self.report_end(&error, backoff);

            let restart = Instant::now() + backoff;
            while Instant::now() < restart && !self.stop.is_cancelled() {
                thread::sleep(POLL);
            }
            backoff = LONGEST_BACKOFF.min(backoff * 2);
        }
    }

    /// Succeeds only if the engine was meant to end.
    fn run_once(&self) -> Result<()> {
        let running = self.engines.live.running();
        let wanted = self.engines.kind.wanted(&running);
        let Some((_, call)) = wanted.into_iter().find(|(spec, _)| *spec == self.spec) else {
            return Ok(());
        };
        let mut open = super::open(running, &call)?;
        lock(&self.status).pid = Some(open.pid);

        let mut copies_by_job = HashMap::<Value, Arc<()>>::new();
        while !self.stop.is_cancelled() {
            match open.listen(POLL)? {
                CallUpdate::Nothing => {}
                // The keeper of a cache says when it has reached that.
                CallUpdate::Note(Value::Nil) => lock(&self.status).error = None,
                CallUpdate::Note(job) => {
                    let copies = copies_by_job.entry(job.field("name").clone()).or_default();
                    self.run_scheduled(&job, copies);
                }
                CallUpdate::Result(_) => bail!("it returned"),
            }
        }
        open.stop(STOP_GRACE);
        Ok(())
    }

    /// Salt counts only the copies of a job that have begun, and not those that wait for a slot.
    fn run_scheduled(&self, job: &Value, copies: &Arc<()>) {
        let max_running = job.field("maxrunning").as_int().unwrap_or(1);
        if Arc::strong_count(copies) > max_running || !self.engines.lead.is_held() {
            return;
        }
        let arguments = job.field("call").as_map().cloned().unwrap_or_default();
        let caller = Caller::Schedule { _copies: Arc::clone(copies) };
        self.engines.calls.submit(Task::Run(Call::new("scheduled", &arguments), caller));
    }

    fn report_end(&self, error: &anyhow::Error, backoff: Duration) {
        let seconds = backoff.as_secs();
        log::error!("the {} ended, and starts again in {seconds} s: {error:#}", self.spec.name);
        let mut status = lock(&self.status);
        status.pid = None;
        status.restarts += 1;
        status.error = Some(format!("{error:#}"));
    }
}
