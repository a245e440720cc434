//! The commands that a client can send.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use saltern_common::audit::AuditFilter;
use saltern_common::ipc::{Generation, Notice};
use serde::{Deserialize, Serialize};

use crate::jobs::JobFilter;
use crate::members::{Presence, Selection};
use crate::rollouts::RolloutJob;
use crate::tokens::Role;

/// The version of the protocol, which requests and answers carry in their `version` field.
pub const VERSION: u64 = 1;

/// A request to the master.
///
/// An unknown field is refused, so that a misspelt `dryrun` cannot cause a real reload.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "snake_case", deny_unknown_fields)]
pub enum Command {
    Status {},
    Health {},
    Reload {
        #[serde(default)]
        dry_run: bool,
    },
    ConfigShow {
        /// Whether to include the defaults.
        #[serde(default)]
        all: bool,
    },
    ConfigHistory {},
    ConfigRollback {
        /// `None` means the generation before the current one.
        generation: Option<Generation>,
    },
    WorkersRestart {},
    GitUpdate {},
    Members {
        #[serde(default)]
        selection: Selection,
        /// The statuses to list. An empty list means all of them.
        #[serde(default)]
        status: Vec<Presence>,
    },
    MemberShow {
        id: String,
    },
    MemberCanLeave {
        id: String,
    },
    MemberLeave {
        id: String,
        #[serde(default)]
        notice: Notice,
        /// Whether to grant the leave even if `saltern.availability` forbids it.
        #[serde(default)]
        force: bool,
    },
    MemberReturn {
        id: String,
    },
    MemberTag {
        id: String,
        /// An empty value removes its tag.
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
    RolloutPromote {
        service: String,
    },
    RolloutHistory {
        service: String,
    },
    JobsList {
        #[serde(default)]
        filter: JobFilter,
    },
    JobsQueued {},
    JobsCancel {
        jid: String,
    },
    Audit {
        #[serde(default)]
        filter: AuditFilter,
    },
    /// Has the master copy its records to a file, whose `path` is in the answer. The caller removes
    /// it.
    Backup {},
    TokenCreate {
        name: String,
        role: Role,
        /// The token's lifetime. Without it, the token lasts until it is revoked.
        seconds: Option<f64>,
    },
    TokenList {},
    TokenRevoke {
        name: String,
    },
    Upgrade {},
    /// Asks for the [`ClientSettings`](crate::ClientSettings).
    Site {},
    ClusterMembers {},
    ClusterStepDown {},
    /// In this command and the next three, no name stands for the master that is asked.
    ClusterCanLeave {
        name: Option<String>,
    },
    ClusterLeave {
        name: Option<String>,
        #[serde(default)]
        notice: Notice,
        /// Whether to grant the leave even if `saltern.cluster.min_alive` forbids it.
        #[serde(default)]
        force: bool,
    },
    ClusterReturn {
        name: Option<String>,
    },
    ClusterTag {
        name: Option<String>,
        /// An empty value removes its tag.
        tags: BTreeMap<String, String>,
    },
    ClusterReload {
        #[serde(default)]
        dry_run: bool,
    },
}

impl Command {
    /// Whether the command is safe to send again when an upgrade has closed the connection before
    /// the answer came.
    pub fn is_repeatable(&self) -> bool {
        !matches!(
            self,
            Self::ConfigRollback { .. }
                | Self::RolloutRun { .. }
                | Self::RolloutPromote { .. }
                | Self::JobsCancel { .. }
                | Self::TokenCreate { .. }
                | Self::TokenRevoke { .. }
                | Self::ClusterStepDown {}
                | Self::Stop { .. }
                | Self::Upgrade {}
        )
    }
}

/// Reads one line of a client. A request without a `version` is taken to be of this version.
pub fn parse(line: &[u8]) -> Result<Command> {
    let mut request: serde_json::Map<_, _> = serde_json::from_slice(line)
        .context(r#"expected a JSON object, such as {"command":"status"}"#)?;
    let version = request.remove("version").unwrap_or(VERSION.into());
    ensure!(version == VERSION, "this master speaks version {VERSION} of the protocol");
    Ok(serde_json::from_value(request.into())?)
}
