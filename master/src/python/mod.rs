//! All that goes to the plug-in host. Each call that is under way has a thread, which may block.

mod calls;
mod engines;
mod hand_over;
mod loading;
mod returners;

use std::sync::Arc;

use anyhow::{Context, Result};
use saltern_common::ipc::Call;
use saltern_config::NO_PYTHON;
use saltern_host::OpenCall;
use saltern_protocol::PythonStatus;

pub(crate) use calls::{AskOutcome, Caller, Calls, Task};
pub(crate) use engines::{EngineKind, Engines};
pub(crate) use loading::{HostKeepAlive, PluginWatch, first_host, next_host};
pub(crate) use returners::{Content, ReturnerQueues};

use crate::shared::Running;

/// The handles on all of the above, for the status and for an upgrade.
#[derive(Clone)]
pub(crate) struct Python {
    pub(crate) calls: Calls,
    pub(crate) returners: ReturnerQueues,
    pub(crate) engines: Engines,
    pub(crate) scheduler: Engines,
}

impl Python {
    pub(crate) fn status(&self, running: &Running) -> PythonStatus {
        PythonStatus {
            path: running.config().saltern.python.clone(),
            host: running.host.as_ref().and_then(|host| host.pid()),
            calls_running: self.calls.running_count(),
            calls_waiting: self.calls.waiting_count(),
            services: [self.engines.status(), self.scheduler.status()].concat(),
            returners: self.returners.status(),
            not_loaded: loading::not_loaded(running),
        }
    }
}

/// This drops `running`, so that a long call does not keep an old host from draining.
fn open(running: Arc<Running>, call: &Call) -> Result<OpenCall> {
    running.host.as_ref().with_context(|| format!("it {NO_PYTHON}"))?.open(call)
}
