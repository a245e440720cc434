//! The types of the commands about rollouts.

use std::collections::BTreeMap;

use jiff::Timestamp;
use saltern_common::MinionId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::members::Selection;

/// A function to run on a few members at a time.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RolloutJob {
    pub selection: Selection,
    pub function: String,
    #[serde(default)]
    pub arguments: Vec<Json>,
    /// The health check, as under `health` in a service's definition.
    #[serde(default)]
    pub health: Json,
    /// The pace of the rollout, as under `update` in a service's definition.
    #[serde(default)]
    pub update: Json,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RolloutList {
    pub rollouts: Vec<RolloutStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RolloutStatus {
    pub service: String,
    /// The rollout's number, which rises with each rollout that starts.
    pub rollout: u64,
    /// `checking`, `running`, `paused`, `aborted` or `done`; `preview` for a dry run.
    pub state: String,
    pub reason: String,
    /// The members, in the order of their turns.
    pub members: Vec<RolloutMember>,
    /// The function and its arguments, with secrets masked, if the rollout runs a job.
    #[serde(default)]
    pub job: Option<String>,
    /// Who started it. A service's rollout that a change has set off has nobody.
    #[serde(default)]
    pub user: Option<String>,
    #[serde(default)]
    #[schemars(with = "Option<String>")]
    pub started: Option<Timestamp>,
    /// Whether it is paused until `rollout promote`.
    #[serde(default)]
    pub awaits_promotion: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RolloutHistory {
    pub service: String,
    /// The oldest is first.
    pub rollouts: Vec<PastRollout>,
}

/// One change, from its first turn on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PastRollout {
    pub rollout: u64,
    pub user: Option<String>,
    /// The job, or why the first member needed its turn.
    pub cause: String,
    #[schemars(with = "String")]
    pub started: Timestamp,
    #[schemars(with = "Option<String>")]
    pub ended: Option<Timestamp>,
    /// `open`, `done`, `aborted` or `superseded`.
    pub result: String,
    /// How many turns have ended in each way.
    pub healthy: usize,
    pub failed: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RolloutMember {
    pub id: MinionId,
    /// `checking`, `current`, `owed`, `updating`, `skipped`, `failed`, `overdue` or `broken`.
    pub state: String,
    pub reason: String,
    /// The function's return, if the rollout runs a job.
    #[serde(rename = "return")]
    pub result: Option<Json>,
    /// How each file would change, by path. Only a dry run fills this in.
    pub diffs: BTreeMap<String, String>,
    /// Its value of the tag or grain of `spread_by`, once that has been looked up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub group: Option<String>,
}
