//! What every command can act on.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Duration;

use saltern_common::Jid;
use saltern_common::fold::Fold;
use saltern_protocol::Progress;
use tokio::sync::Mutex;
use tokio::sync::oneshot;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use crate::audit::Audit;
use crate::cluster::Cluster;
use crate::events::{Bus, Reactor};
use crate::git::Fetcher;
use crate::hub::HubHandle;
use crate::index::Index;
use crate::jobs::Jobs;
use crate::members::Members;
use crate::metrics::Metrics;
use crate::python::Python;
use crate::reload::{Findings, LastReload, ReloadHandle};
use crate::rollouts::Rollouts;
use crate::shared::{CommandError, ConfigSource, LiveConfig};
use crate::state::Store;
use crate::sys::disk_threads::DiskThreads;
use crate::tokens::Tokens;
use crate::workers::WorkerClient;

const DISK_DEADLINE: Duration = Duration::from_secs(10);

pub(super) type Result<T> = std::result::Result<T, CommandError>;

/// The parts that commands act on.
pub(crate) struct Handlers {
    pub(crate) source: ConfigSource,
    pub(crate) live: LiveConfig,
    pub(crate) metrics: Metrics,
    pub(crate) store: Store,
    pub(crate) tokens: Tokens,
    pub(crate) folds: Arc<Folds>,
    pub(crate) git: Fetcher,
    pub(crate) python: Python,
    pub(crate) bus: Bus,
    pub(crate) reactor: Rc<Reactor>,
    pub(crate) audit: Rc<Audit>,
    pub(crate) index: Index,
    pub(crate) jobs: Rc<Jobs>,
    pub(crate) members: Rc<Members>,
    pub(crate) rollouts: Rc<Rollouts>,
    pub(crate) workers: WorkerClient,
    pub(crate) hub: HubHandle,
    pub(crate) reloader: ReloadHandle,
    pub(crate) last_reload: LastReload,
    pub(crate) threads: Threads,
    /// The progress of the latest dry run, for as long as that lasts.
    pub(crate) dry_run: RefCell<Weak<Cell<Progress>>>,
    pub(crate) cluster: Option<Rc<Cluster>>,
    /// This is held for as long as this master takes part in a reload of the whole cluster.
    pub(crate) cluster_reload: Arc<Mutex<()>>,
    pub(crate) prepared: RefCell<Option<Prepared>>,
}

/// The jobs that were looked at last, each with the minions that have been folded in.
#[derive(Default)]
pub(crate) struct Folds(pub(super) std::sync::Mutex<VecDeque<(Jid, BTreeSet<String>, Fold)>>);

/// A reload that this master has voted for.
pub(crate) struct Prepared {
    pub(super) id: String,
    pub(super) decision: oneshot::Sender<Option<bool>>,
    pub(super) outcome: JoinHandle<Result<Findings>>,
}

/// Work that may block has threads by what it may hang on, so that one hang stops no other command.
pub(crate) struct Threads {
    pub(super) config_files: DiskThreads,
    pub(super) cache: DiskThreads,
    pub(super) lookups: DiskThreads,
    pub(super) audit: DiskThreads,
    /// These read returns, grains and keys for the HTTP API.
    pub(super) readers: DiskThreads,
}

impl Default for Threads {
    fn default() -> Self {
        Self {
            config_files: DiskThreads::new(2),
            cache: DiskThreads::new(2),
            lookups: DiskThreads::new(2),
            audit: DiskThreads::new(2),
            readers: DiskThreads::new(2),
        }
    }
}

/// Runs work that may block on one of `threads`, and waits a limited time for it.
pub(super) async fn run_blocking<T: Send + 'static>(
    threads: &DiskThreads,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    let done = async { threads.reserve().await?.run(work).await };
    match timeout(DISK_DEADLINE, done).await {
        Ok(result) => result.map_err(CommandError::Failed),
        Err(_) => Err(CommandError::TimedOut("the disk does not answer".into())),
    }
}
