//! All that goes to the plug-in host. Each call that is under way has a thread, which may block.

mod calls;
mod loading;
mod luggage;
mod services;
mod stores;

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use saltern_common::ipc::Call;
use saltern_common::lock;
use saltern_config::{Config, NO_PYTHON};
use saltern_host::OpenCall;

pub(crate) use calls::{Origin, Task, start_waiting_calls, submit};
pub(crate) use loading::{PluginWatch, first_host, next_host};
pub(crate) use luggage::{Luggage, hold_still, unpack};
pub(crate) use services::Services;
pub(crate) use stores::{Content, record};

use crate::control::protocol::PythonStatus;
use crate::premises::private_dir;
use crate::shared::{Running, Shared};

#[derive(Default)]
pub(crate) struct Plugins {
    calls: calls::Slots,
    pub(crate) stores: stores::Stores,
    services: services::Reports,
}

pub(crate) fn hosts_dir(config: &Config) -> PathBuf {
    private_dir(&config.cachedir).join("hosts")
}

pub(crate) fn status(shared: &Shared) -> PythonStatus {
    let (running, plugins) = (shared.running(), &shared.plugins);
    let (calls_running, calls_waiting) = plugins.calls.count();
    PythonStatus {
        path: running.config().saltern.python.clone(),
        host: running.host.as_ref().and_then(|host| host.pid()),
        calls_running,
        calls_waiting,
        services: lock(&plugins.services).iter().map(|report| lock(report).clone()).collect(),
        returners: plugins.stores.status(),
        not_loaded: loading::not_loaded(&running),
    }
}

/// Takes `running` so that a long call does not keep the host from draining.
fn open(running: Arc<Running>, call: &Call) -> Result<OpenCall> {
    running.host.as_ref().with_context(|| format!("it {NO_PYTHON}"))?.open(call)
}
