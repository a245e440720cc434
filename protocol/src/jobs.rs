//! The types of the commands about past and queued jobs.

use jiff::Timestamp;
use saltern_common::MinionId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Which jobs to list. The newest that match are listed.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobFilter {
    /// Only jobs that have failed on a minion: on `minion`, if that is given.
    pub failed: bool,
    /// The same for a minion that has not answered. With `failed`, either is enough.
    pub silent: bool,
    #[schemars(with = "Option<String>")]
    pub since: Option<Timestamp>,
    /// Only jobs from before this time.
    #[schemars(with = "Option<String>")]
    pub until: Option<Timestamp>,
    pub jid: Option<String>,
    pub minion: Option<String>,
    /// A glob.
    pub function: Option<String>,
    pub user: Option<String>,
    pub limit: Option<usize>,
    /// The most ids in each of a job's lists. Without it, they are whole.
    pub max_ids: Option<usize>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct JobList {
    /// The newest is first.
    pub jobs: Vec<JobSummary>,
    /// Whether older jobs match too.
    pub more: bool,
    /// This is false while the index is being rebuilt, and may lack jobs.
    pub complete: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct JobSummary {
    pub jid: String,
    pub function: String,
    /// The function with its arguments, in which secrets are masked.
    pub call: String,
    pub target: String,
    pub user: String,
    #[schemars(with = "String")]
    pub time: Timestamp,
    pub succeeded: Vec<String>,
    pub failed: Vec<String>,
    pub silent: Vec<String>,
    pub counts: JobCounts,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct JobCounts {
    pub succeeded: usize,
    pub failed: usize,
    pub silent: usize,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct QueuedJobs {
    /// They are in the order in which they will be sent.
    pub jobs: Vec<QueuedJob>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct QueuedJob {
    pub jid: String,
    pub function: String,
    /// The function with its arguments, in which secrets are masked.
    pub call: String,
    pub user: String,
    /// When it is dropped, for the minions that have not come back.
    #[schemars(with = "String")]
    pub until: Timestamp,
    /// The minions that have yet to be sent it.
    pub minions: Vec<MinionId>,
}
