//! The control protocol: a client sends one JSON object on a line, and the master answers with one.
//! `docs/control.md` describes it.
//!
//! An answer may gain fields within a version, so clients ignore the fields that they do not know.

mod addresses;
mod cluster;
mod command;
mod members;
mod reload;
mod rollout_states;
mod rollouts;
mod status;
mod upgrade;

pub use addresses::{
    CONTROL_SOCKET, ClientSettings, EVENT_READER_SOCKET, EVENT_WRITER_SOCKET, locator, socket_path,
};
pub use cluster::{
    ClusterMembers, ClusterReload, ClusterRemotes, ClusterStatus, MasterReload, MasterRemotes,
    MasterStatus, MasterVerdict, StepDown,
};
pub use command::{Command, VERSION, parse};
pub use members::{LeaveVerdict, MemberList, MemberStatus, Presence, Selection};
pub use reload::{Generations, HistoryEntry, Outcome, ReloadReport};
pub use rollout_states::{MemberState, RolloutState};
pub use rollouts::{RolloutJob, RolloutList, RolloutMember, RolloutStatus};
pub use status::{
    CrashLoop, Progress, PythonStatus, RemoteStatus, Remotes, ReturnerStatus, ServiceStatus,
    Status, WorkerState, WorkerStatus, Workers,
};
pub use upgrade::UpgradeReport;

// Released programs use these names.
#[doc(hidden)]
pub use {ClientSettings as Site, LeaveVerdict as Verdict};
