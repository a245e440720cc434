//! Version 1 of the rollouts: JSON in `rollouts.json`, and msgpack with names in a hand-over.
//!
//! Released masters have written this format, so no field or variant may be renamed or removed,
//! and a new field needs a default. The working types in `rollouts` say what each field means.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_protocol::PastRollout;
use serde::{Deserialize, Serialize};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct State {
    pub(crate) rollouts: BTreeMap<String, Rollout>,
    pub(crate) jobs: BTreeMap<String, Job>,
    pub(crate) jobs_started: u64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Rollout {
    pub(crate) number: u64,
    pub(crate) hold: Option<Hold>,
    pub(crate) members: BTreeMap<MinionId, Member>,
    pub(crate) is_under_way: bool,
    pub(crate) successes: usize,
    #[serde(default)]
    pub(crate) roots: BTreeSet<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_promoted: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) history: Vec<PastRollout>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Hold {
    Paused,
    Aborted,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) phase: Phase,
    pub(crate) reason: String,
    pub(crate) revision: String,
    pub(crate) is_down: bool,
    pub(crate) has_failed: bool,
    pub(crate) is_reverted: bool,
    pub(crate) stale_turns: u8,
    #[serde(default)]
    pub(crate) has_lost_key: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_tolerated: bool,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Phase {
    Current,
    Owed,
    Broken,
    Turn(Turn),
    Failed,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Turn {
    pub(crate) token: u64,
    pub(crate) delay: Duration,
    pub(crate) is_overdue: bool,
    pub(crate) rollout: u64,
    pub(crate) deadline: Timestamp,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) definition: serde_json::Value,
    pub(crate) policy: Policy,
    pub(crate) returns: BTreeMap<MinionId, serde_json::Value>,
    pub(crate) is_over: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) request: Option<JobRequest>,
}

/// The command that started a job.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JobRequest {
    pub(crate) user: String,
    pub(crate) time: Timestamp,
    /// The `update` block as it was written, from which the strategy is read.
    pub(crate) update: serde_json::Value,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Policy {
    pub(crate) max_parallel: Portion,
    pub(crate) canary: usize,
    pub(crate) min_healthy_time: Duration,
    pub(crate) healthy_deadline: Duration,
    pub(crate) splay: Duration,
    pub(crate) auto_revert: bool,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Portion {
    Count(usize),
    Percent(usize),
}
