//! The control protocol: one JSON object on a line, answered by one. `docs/control.md` describes it.
//!
//! Fields may be added within a version, so readers ignore those that they do not know.

mod members;
mod rollouts;

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::Series;
use saltern_common::crypto::HashType;
use saltern_common::impact::Impact;
use saltern_common::ipc::{Generation, Notice};
use saltern_config::diff::Change;
use saltern_config::{Config, Problem};
use serde::{Deserialize, Serialize};

pub use members::{MemberList, MemberStatus, Presence, Selection, Verdict};
pub use rollouts::{RolloutJob, RolloutList, RolloutMember, RolloutStatus};

pub const VERSION: u64 = 1;

/// A misspelt field is refused: `dryrun` must not make a real reload.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case", deny_unknown_fields)]
pub enum Command {
    Status {},
    Reload {
        #[serde(default)]
        dry_run: bool,
    },
    ConfigShow {
        #[serde(default)]
        all: bool,
    },
    ConfigHistory {},
    ConfigRollback {
        generation: Option<Generation>,
    },
    WorkersRestart {},
    GitUpdate {},
    Members {
        #[serde(default)]
        selection: Selection,
        #[serde(default)]
        status: Vec<Presence>,
    },
    MemberCanLeave {
        id: String,
    },
    MemberLeave {
        id: String,
        #[serde(default)]
        notice: Notice,
        #[serde(default)]
        force: bool,
    },
    MemberReturn {
        id: String,
    },
    MemberTag {
        id: String,
        tags: BTreeMap<String, String>,
    },
    Stop {
        #[serde(default)]
        notice: Notice,
    },
    RolloutList {},
    RolloutStatus {
        service: String,
    },
    RolloutStart {
        service: String,
        #[serde(default)]
        dry_run: bool,
    },
    RolloutPause {
        service: String,
    },
    RolloutResume {
        service: String,
    },
    RolloutAbort {
        service: String,
    },
    RolloutRun {
        job: RolloutJob,
    },
    Upgrade {},
    Site {},
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Applied,
    Unchanged,
    Rejected,
    /// Of a dry run that would not be rejected.
    Valid,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ReloadReport {
    pub result: Outcome,
    /// The one in force afterwards.
    pub generation: Generation,
    pub time: Timestamp,
    pub trigger: String,
    pub user: Option<String>,
    pub changes: Vec<Change>,
    pub errors: Vec<Problem>,
    pub warnings: Vec<Problem>,
    /// Whom the changes would touch. Only a dry run has it.
    pub impact: Option<Impact>,
    /// The settings that a dry run tried, from which that is worked out.
    #[serde(skip)]
    pub(crate) tried: Option<Bytes>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpgradeReport {
    /// `upgraded`, `refused` or `fell_back`.
    pub result: String,
    /// Of the binary that runs now.
    pub release: String,
    pub reason: Option<String>,
    /// How many were carried over, and for how long nothing was served.
    pub connections: usize,
    pub pause_ms: f64,
}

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

#[derive(Debug, Serialize, Deserialize)]
pub struct Generations {
    /// Oldest first.
    pub generations: Vec<HistoryEntry>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct HistoryEntry {
    pub generation: Generation,
    pub time: Timestamp,
    pub trigger: String,
    pub user: Option<String>,
    pub changes: Vec<Change>,
}

/// What a client needs to work with a master, whatever has since become of its files.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Site {
    pub request_address: SocketAddr,
    pub pki_dir: PathBuf,
    pub cachedir: PathBuf,
    pub event_reader_socket: PathBuf,
    pub event_writer_socket: PathBuf,
    pub user: Option<String>,
    pub salt_version: Series,
    pub hash_type: HashType,
    pub timeout: f64,
    pub gather_job_timeout: f64,
    pub rotate_aes_key: bool,
    pub preserve_minion_cache: bool,
}

impl Command {
    /// Whether it can be sent again, if an upgrade closes the connection before the answer.
    pub fn is_repeatable(&self) -> bool {
        !matches!(
            self,
            Self::ConfigRollback { .. }
                | Self::RolloutRun { .. }
                | Self::Stop { .. }
                | Self::Upgrade {}
        )
    }
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Applied => "applied",
            Self::Unchanged => "unchanged",
            Self::Rejected => "rejected",
            Self::Valid => "valid",
        }
    }
}

impl ReloadReport {
    pub(crate) fn new(trigger: &str, user: Option<String>) -> Self {
        let (changes, errors, warnings) = (Vec::new(), Vec::new(), Vec::new());
        Self {
            result: Outcome::Rejected,
            generation: 0,
            time: Timestamp::now(),
            trigger: trigger.into(),
            user,
            changes,
            errors,
            warnings,
            impact: None,
            tried: None,
        }
    }

    pub(crate) fn history_entry(&self) -> HistoryEntry {
        let Self { generation, time, trigger, user, changes, .. } = self.clone();
        HistoryEntry { generation, time, trigger, user, changes }
    }
}

impl Site {
    pub fn of(config: &Config) -> Self {
        let host = match config.interface.0 {
            IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
            IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
            host => host,
        };
        Self {
            request_address: SocketAddr::new(host, config.ret_port.number()),
            pki_dir: config.pki_dir.clone(),
            cachedir: config.cachedir.clone(),
            event_reader_socket: config.sock_dir.join(crate::bus::READERS),
            event_writer_socket: config.sock_dir.join(crate::bus::WRITERS),
            user: config.user.clone(),
            salt_version: config.saltern.salt_version,
            hash_type: config.hash_type,
            timeout: config.timeout.0.as_secs_f64(),
            gather_job_timeout: config.gather_job_timeout.0.as_secs_f64(),
            rotate_aes_key: config.rotate_aes_key,
            preserve_minion_cache: config.preserve_minion_cache,
        }
    }
}
