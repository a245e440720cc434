//! The control protocol: a client sends one JSON object on a line, and the master answers with one.
//! `docs/control.md` describes it.
//!
//! An answer may gain fields within a version, so clients ignore the fields that they do not know.

mod addresses;
mod audit;
mod cluster;
mod command;
mod jobs;
mod members;
mod reload;
mod remotes;
mod rollout_states;
mod rollouts;
mod status;
mod tokens;
mod upgrade;

pub use addresses::{
    CONTROL_SOCKET, ClientSettings, EVENT_READER_SOCKET, EVENT_WRITER_SOCKET, locator, socket_path,
};
pub use audit::AuditEntries;
pub use cluster::{
    ClusterMembers, ClusterReload, ClusterRemotes, ClusterStatus, MasterReload, MasterRemotes,
    MasterStatus, MasterVerdict, StepDown,
};
pub use command::{Command, VERSION, parse};
pub use jobs::{JobCounts, JobFilter, JobList, JobSummary, QueuedJob, QueuedJobs};
pub use members::{
    Highstate, LeaveVerdict, MemberList, MemberReport, MemberReports, MemberStatus, Presence,
    Selection, StatusChange,
};
pub use reload::{Generations, HistoryEntry, Outcome, ReloadReport};
pub use remotes::{RemoteStatus, Remotes};
pub use rollout_states::{MemberState, RolloutState};
pub use rollouts::{
    PastRollout, RolloutHistory, RolloutJob, RolloutList, RolloutMember, RolloutStatus,
};
pub use saltern_common::audit::{AuditEntry, AuditFilter};
pub use status::{
    CrashLoop, Health, Progress, PythonStatus, ReturnerStatus, ServiceStatus, Status, WorkerState,
    WorkerStatus, Workers,
};
pub use tokens::{NewToken, Role, TokenInfo, TokenList};
pub use upgrade::UpgradeReport;

// Released programs use these names.
#[doc(hidden)]
pub use {ClientSettings as Site, LeaveVerdict as Verdict};
