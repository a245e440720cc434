//! The answers to a reload, to a rollback and to a request for the history.

use jiff::Timestamp;
use saltern_common::impact::Impact;
use saltern_common::ipc::Generation;
use saltern_config::Problem;
use saltern_config::diff::Change;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Applied,
    Unchanged,
    Rejected,
    /// A dry run found that the reload would not be rejected.
    Valid,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct ReloadReport {
    pub result: Outcome,
    /// The generation that is in force afterwards.
    pub generation: Generation,
    #[schemars(with = "String")]
    pub time: Timestamp,
    /// `start`, `last-good`, `signal`, `command`, `watch` or `rollback`.
    pub trigger: String,
    pub user: Option<String>,
    pub changes: Vec<Change>,
    pub errors: Vec<Problem>,
    pub warnings: Vec<Problem>,
    /// The minions that the changes would affect. Only a dry run fills this in.
    pub impact: Option<Impact>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Generations {
    /// The recorded generations, oldest first.
    pub generations: Vec<HistoryEntry>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct HistoryEntry {
    pub generation: Generation,
    #[schemars(with = "String")]
    pub time: Timestamp,
    /// `start`, `last-good`, `signal`, `command`, `watch` or `rollback`.
    pub trigger: String,
    pub user: Option<String>,
    pub changes: Vec<Change>,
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
    /// Begins a report, which says `rejected` until the reload has got further.
    pub fn new(trigger: &str, user: Option<String>) -> Self {
        Self {
            result: Outcome::Rejected,
            generation: 0,
            time: Timestamp::now(),
            trigger: trigger.into(),
            user,
            changes: Vec::new(),
            errors: Vec::new(),
            warnings: Vec::new(),
            impact: None,
        }
    }

    pub fn history_entry(&self) -> HistoryEntry {
        let Self { generation, time, trigger, user, changes, .. } = self.clone();
        HistoryEntry { generation, time, trigger, user, changes }
    }
}
