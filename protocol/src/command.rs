//! The commands that a client can send.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use saltern_common::ipc::{Generation, Notice};
use serde::{Deserialize, Serialize};

use crate::members::{Presence, Selection};
use crate::rollouts::RolloutJob;

/// The version of the protocol, which requests and answers carry in their `version` field.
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

/// Reads one line of a client. A request without a `version` is taken to be of this version.
pub fn parse(line: &[u8]) -> Result<Command> {
    let mut request: serde_json::Map<_, _> = serde_json::from_slice(line)
        .context(r#"expected a JSON object, such as {"command":"status"}"#)?;
    let version = request.remove("version").unwrap_or(VERSION.into());
    ensure!(version == VERSION, "this master speaks version {VERSION} of the protocol");
    Ok(serde_json::from_value(request.into())?)
}
