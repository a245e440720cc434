use std::collections::BTreeMap;

use saltern_common::MinionId;
use serde::{Deserialize, Serialize};
use serde_json::Value as Json;

use crate::members::Selection;

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RolloutJob {
    pub selection: Selection,
    pub function: String,
    #[serde(default)]
    pub arguments: Vec<Json>,
    /// These two are as in a service's definition.
    #[serde(default)]
    pub health: Json,
    #[serde(default)]
    pub update: Json,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct RolloutList {
    pub rollouts: Vec<RolloutStatus>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RolloutStatus {
    pub service: String,
    /// Rises with each one that starts.
    pub rollout: u64,
    /// `checking`, `running`, `paused`, `aborted` or `done`; `preview` for a dry run.
    pub state: String,
    pub reason: String,
    /// In the order of their turns.
    pub members: Vec<RolloutMember>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RolloutMember {
    pub id: MinionId,
    /// `checking`, `current`, `owed`, `updating`, `skipped`, `failed`, `overdue` or `broken`.
    pub state: String,
    pub reason: String,
    /// Of a job.
    #[serde(rename = "return")]
    pub result: Option<Json>,
    /// Of a dry run, by path.
    pub diffs: BTreeMap<String, String>,
}
