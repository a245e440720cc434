//! The answers to a reload, to a rollback and to a request for the history.

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::impact::Impact;
use saltern_common::ipc::Generation;
use saltern_config::Problem;
use saltern_config::diff::Change;
use serde::{Deserialize, Serialize};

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
    #[doc(hidden)]
    pub tried: Option<Bytes>,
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
    pub fn new(trigger: &str, user: Option<String>) -> Self {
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

    pub fn history_entry(&self) -> HistoryEntry {
        let Self { generation, time, trigger, user, changes, .. } = self.clone();
        HistoryEntry { generation, time, trigger, user, changes }
    }
}
