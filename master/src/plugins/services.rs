//! Calls that are meant to run for ever: the engines and the scheduler. Each is restarted when it
//! ends, and when its own settings change.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use saltern_common::ipc::Call;
use saltern_common::lock;
use saltern_common::{Map, Value, map};
use saltern_host::Heard;

use super::{Origin, Task, submit};
use crate::control::protocol::ServiceStatus;
use crate::shared::{Running, Shared};

const POLL: Duration = Duration::from_millis(200);
const STOP_GRACE: Duration = Duration::from_secs(5);
const FIRST_BACKOFF: Duration = Duration::from_secs(1);
const LONGEST_BACKOFF: Duration = Duration::from_secs(60);
const TIDY_INTERVAL: Duration = Duration::from_secs(3600);

pub(super) type Reports = Mutex<Vec<Arc<Mutex<ServiceStatus>>>>;
/// The name, and the settings that are its own.
type Identity = (String, Value);

pub(crate) struct Services {
    all: Vec<Service>,
    tidied: Instant,
}

struct Service {
    identity: Identity,
    is_retired: Arc<AtomicBool>,
    report: Arc<Mutex<ServiceStatus>>,
    thread: JoinHandle<()>,
}

fn wanted(running: &Running) -> Vec<(Identity, Call)> {
    let plugins = &running.config().plugins;
    let engines = plugins.engines.iter().map(|engine| {
        let call = Call::new(
            "engine",
            &map! { "module" => &engine.module, "position" => engine.position },
        );
        ((format!("engine {}", engine.name), engine.options.clone()), call)
    });
    let schedule = || {
        (
            ("schedule".into(), running.loaded.resolved.field("schedule").clone()),
            Call::new("scheduler", &Map::new()),
        )
    };
    engines.chain(plugins.has("schedule").then(schedule)).collect()
}

impl Services {
    pub(crate) fn new() -> Self {
        Self { all: Vec::new(), tidied: Instant::now() }
    }

    pub(crate) fn tend(&mut self, shared: &Arc<Shared>) -> Result<()> {
        let running = shared.running();
        let wanted = wanted(&running);
        self.all.retain(|service| !service.thread.is_finished());
        for service in self
            .all
            .iter()
            .filter(|service| wanted.iter().all(|(identity, _)| *identity != service.identity))
        {
            service.is_retired.store(true, Ordering::Relaxed);
        }
        for (identity, _) in wanted {
            // Its predecessor must have gone first.
            let is_in_the_way = |service: &Service| {
                service.identity == identity
                    || (service.identity.0 == identity.0
                        && service.is_retired.load(Ordering::Relaxed))
            };
            if !self.all.iter().any(is_in_the_way) {
                self.all.push(Service::start(shared, identity)?);
            }
        }
        *lock(&shared.plugins.services) =
            self.all.iter().map(|service| Arc::clone(&service.report)).collect();

        if let Some(host) =
            running.host.as_ref().filter(|_| !running.config().plugins.needed_by.is_empty())
            && (host.pid().is_none() || self.tidied.elapsed() >= TIDY_INTERVAL)
        {
            // Any call would replace a host that has died.
            self.tidied = Instant::now();
            host.call(&Call::new("tidy", &Map::new()), running.config().saltern.python_timeout)?;
        }
        Ok(())
    }
}

impl Service {
    fn start(shared: &Arc<Shared>, identity: Identity) -> Result<Self> {
        let report = Arc::new(Mutex::new(ServiceStatus {
            name: identity.0.clone(),
            ..ServiceStatus::default()
        }));
        let is_retired = Arc::<AtomicBool>::default();
        let supervisor = Supervisor {
            shared: Arc::clone(shared),
            identity: identity.clone(),
            is_retired: Arc::clone(&is_retired),
            report: Arc::clone(&report),
        };
        let thread = thread::Builder::new()
            .name("plug-in service".into())
            .spawn(move || supervisor.run())?;
        Ok(Self { identity, is_retired, report, thread })
    }
}

struct Supervisor {
    shared: Arc<Shared>,
    identity: Identity,
    is_retired: Arc<AtomicBool>,
    report: Arc<Mutex<ServiceStatus>>,
}

impl Supervisor {
    fn run(self) {
        let mut backoff = FIRST_BACKOFF;
        while !self.must_stop() {
            let began = Instant::now();
            let Err(error) = self.run_once() else { return };
            backoff = if began.elapsed() > LONGEST_BACKOFF { FIRST_BACKOFF } else { backoff };
            log::error!(
                "the {} ended, and starts again in {} s: {error:#}",
                self.identity.0,
                backoff.as_secs()
            );
            let mut report = lock(&self.report);
            (report.pid, report.restarts, report.error) =
                (None, report.restarts + 1, Some(format!("{error:#}")));
            drop(report);
            let due = Instant::now() + backoff;
            while Instant::now() < due && !self.must_stop() {
                thread::sleep(POLL);
            }
            backoff = LONGEST_BACKOFF.min(backoff * 2);
        }
    }

    /// Succeeds only when it was meant to end.
    fn run_once(&self) -> Result<()> {
        let running = self.shared.running();
        let Some((_, call)) =
            wanted(&running).into_iter().find(|(identity, _)| *identity == self.identity)
        else {
            return Ok(());
        };
        let mut open = super::open(running, &call)?;
        lock(&self.report).pid = Some(open.pid);
        let mut scheduled = HashMap::<Value, Arc<()>>::new();
        while !self.must_stop() {
            match open.listen(POLL)? {
                Heard::Nothing => {}
                Heard::Note(job) => {
                    // Salt counts only the copies that have begun, and not those that wait here.
                    let copies = scheduled.entry(job.field("name").clone()).or_default();
                    if Arc::strong_count(copies) <= job.field("maxrunning").as_int().unwrap_or(1) {
                        let call = Call::new(
                            "scheduled",
                            &job.field("call").as_map().cloned().unwrap_or_default(),
                        );
                        submit(
                            &self.shared,
                            Task::Run(call, Origin::Schedule { _copies: Arc::clone(copies) }),
                        );
                    }
                }
                Heard::Result(_) => bail!("it returned"),
            }
        }
        open.stop(STOP_GRACE);
        Ok(())
    }

    fn must_stop(&self) -> bool {
        self.is_retired.load(Ordering::Relaxed) || self.shared.is_stopping()
    }
}
