//! What the master's threads have in common.

use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use saltern_common::Map;
use saltern_common::ipc::{Generation, Snapshot};
use saltern_config::{Config, Loaded};
use saltern_host::Host;
use tokio::sync::{mpsc, watch};

use crate::batches;
use crate::control::protocol::ReloadReport;
use crate::hub::Input;
use crate::keeper::Keeper;
use crate::metrics::Metrics;
use crate::plugins::Plugins;
use crate::remotes::Remotes;

pub(crate) struct Shared {
    pub(crate) config_dir: PathBuf,
    /// What an upgrade runs.
    pub(crate) binary: PathBuf,
    pub(crate) unfinished: Unfinished,
    /// The settings given as flags, which win over the files at every reload.
    pub(crate) overrides: Map,
    /// No part keeps its own copy of a setting. Each looks here when it needs one.
    pub(crate) running: ArcSwap<Running>,
    pub(crate) last_reload: ArcSwap<ReloadReport>,
    /// The serial of the latest job.
    pub(crate) serial: AtomicU64,
    pub(crate) metrics: Metrics,
    /// Held while keys are changed, which can take a disk's time. So the hub only ever tries it.
    pub(crate) keeper: Mutex<Keeper>,
    pub(crate) remotes: Remotes,
    pub(crate) plugins: Plugins,
    pub(crate) batches: batches::Inbox,
    pub(crate) hub: mpsc::Sender<Input>,
    pub(crate) stop: watch::Receiver<bool>,
}

/// Held for work that an upgrade could neither carry over nor do again. The upgrade waits for it.
#[derive(Clone, Default)]
pub(crate) struct Unfinished(Arc<()>);

/// The generation in force.
pub(crate) struct Running {
    pub(crate) loaded: Loaded,
    pub(crate) snapshot: Snapshot,
    pub(crate) host: Option<Arc<Host>>,
    /// Set if this is a copy of an earlier generation, and not what the files say.
    pub(crate) restored_from: Option<Generation>,
}

impl Shared {
    pub(crate) fn running(&self) -> Arc<Running> {
        self.running.load_full()
    }

    pub(crate) fn unfinished(&self) -> Unfinished {
        self.unfinished.clone()
    }

    pub(crate) fn is_calm(&self) -> bool {
        Arc::strong_count(&self.unfinished.0) == 1
    }

    pub(crate) fn is_stopping(&self) -> bool {
        *self.stop.borrow()
    }

    pub(crate) async fn stopping(&self) {
        let _ = self.stop.clone().wait_for(|stop| *stop).await;
    }
}

impl Running {
    pub(crate) fn config(&self) -> &Config {
        &self.loaded.config
    }

    pub(crate) fn generation(&self) -> Generation {
        self.snapshot.generation
    }
}
