//! The answers that describe a running master and its processes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use saltern_common::ipc::Generation;
use saltern_config::Problem;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::reload::ReloadReport;
use crate::{ClusterStatus, RemoteStatus};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    pub pid: u32,
    pub release: String,
    pub generation: Generation,
    /// The generation whose settings are used instead of the files, after a rollback or a start
    /// with `--last-good`.
    pub restored_from: Option<Generation>,
    pub files_differ: bool,
    /// The settings that a reload would change.
    pub pending_changes: Vec<String>,
    /// Why a reload would be rejected.
    pub file_errors: Vec<Problem>,
    pub last_reload: ReloadReport,
    pub workers: Vec<WorkerStatus>,
    pub crash_loop: Option<CrashLoop>,
    /// The tag at which reactions have been looping in the last minute.
    pub reaction_loop: Option<String>,
    pub remotes: Vec<RemoteStatus>,
    pub python: PythonStatus,
    /// Why the latest return could not be stored, if it could not.
    pub storage_error: Option<String>,
    /// Whether the disk of `cachedir` has no room left.
    #[serde(default)]
    pub cache_full: bool,
    /// Why the accepted keys cannot be listed, if they cannot.
    #[serde(default)]
    pub keys_error: Option<String>,
    /// The master's own files that it found damaged, and moved out of the way.
    pub set_aside: Vec<PathBuf>,
    /// How far a dry run of a reload has got with the minions, if one is at work.
    #[serde(default)]
    pub dry_run: Option<Progress>,
    /// How many events have been dropped since the start because a reader had fallen behind.
    pub events_dropped: u64,
    pub minions_connected: usize,
    pub event_readers: usize,
    pub requests_in_flight: usize,
    /// How many requests wait for a worker, by kind of request.
    pub queued: BTreeMap<String, usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster: Option<ClusterStatus>,
    /// As in [`Health`].
    #[serde(default)]
    pub problems: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Health {
    pub ok: bool,
    /// All that an operator should look into, each as a sentence.
    pub problems: Vec<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Progress {
    pub done: usize,
    pub total: usize,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct WorkerStatus {
    pub pid: u32,
    /// This is `None` while the worker is starting.
    pub generation: Option<Generation>,
    pub state: WorkerState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WorkerState {
    Starting,
    Serving,
    Draining,
}

/// A series of workers that died as they started.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CrashLoop {
    pub failures: u32,
    pub retry_in_seconds: f64,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct PythonStatus {
    pub path: Option<PathBuf>,
    /// The process id of this generation's plug-in host, if it runs.
    pub host: Option<u32>,
    pub calls_running: usize,
    pub calls_waiting: usize,
    pub services: Vec<ServiceStatus>,
    pub returners: Vec<ReturnerStatus>,
    /// The plug-ins that the settings name, and that do not load.
    #[serde(default)]
    pub not_loaded: Vec<Problem>,
}

/// An engine, or the scheduler.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ServiceStatus {
    pub name: String,
    pub pid: Option<u32>,
    pub restarts: u64,
    /// Why its process last ended.
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReturnerStatus {
    pub name: String,
    /// What the returner stores: `events` or `jobs`.
    pub content: String,
    pub waiting: usize,
    pub dropped: u64,
    /// Why the returner is down, if it is.
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Workers {
    pub workers: Vec<WorkerStatus>,
}
