//! The answers that describe a running master and its processes.

use std::collections::BTreeMap;
use std::path::PathBuf;

use jiff::Timestamp;
use saltern_common::ipc::Generation;
use saltern_config::Problem;
use serde::{Deserialize, Serialize};

use crate::reload::ReloadReport;

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub pid: u32,
    pub release: String,
    pub generation: Generation,
    /// The generation whose settings run in place of the files', after a rollback or `--last-good`.
    pub restored_from: Option<Generation>,
    pub files_differ: bool,
    /// What a reload would change, or why it would be rejected.
    pub pending_changes: Vec<String>,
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
    /// Why the accepted keys cannot be listed, if they cannot.
    #[serde(default)]
    pub keys_error: Option<String>,
    /// Files of ours that were found damaged.
    pub set_aside: Vec<PathBuf>,
    /// Since the start, for readers that had no room.
    pub events_dropped: u64,
    pub minions_connected: usize,
    pub event_readers: usize,
    pub requests_in_flight: usize,
    pub queued: BTreeMap<String, usize>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerStatus {
    pub pid: u32,
    /// `None` while it is starting.
    pub generation: Option<Generation>,
    pub state: WorkerState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WorkerState {
    Starting,
    Serving,
    Draining,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct CrashLoop {
    pub failures: u32,
    pub retry_in_seconds: f64,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RemoteStatus {
    pub url: String,
    /// The last success since the master started.
    pub fetched: Option<Timestamp>,
    /// Why the latest fetch failed, if it did.
    pub error: Option<String>,
    /// Why Salt's own copy, which runners read, could not be given the same commits.
    #[serde(default)]
    pub copy_error: Option<String>,
    /// The branches, tags and commits that the settings name and the remote lacks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_refs: Vec<String>,
    /// Whether its mirror is gone, so that nothing of it is served.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mirror_missing: bool,
}

#[derive(Debug, Serialize, Deserialize)]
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
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ServiceStatus {
    pub name: String,
    pub pid: Option<u32>,
    pub restarts: u64,
    /// Why it last ended.
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ReturnerStatus {
    pub name: String,
    /// `events` or `jobs`.
    pub content: String,
    pub waiting: usize,
    pub dropped: u64,
    /// Why it is down, if it is.
    pub error: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Remotes {
    pub remotes: Vec<RemoteStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Workers {
    pub workers: Vec<WorkerStatus>,
}
