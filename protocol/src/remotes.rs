//! The answers about git remotes.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The state of a remote of gitfs or git_pillar.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct RemoteStatus {
    pub url: String,
    /// The time of the last successful fetch since the master started.
    #[schemars(with = "Option<String>")]
    pub fetched: Option<Timestamp>,
    /// Why the latest fetch failed, if it did.
    pub error: Option<String>,
    /// Why Salt's own copy, which runners read, could not be given the same commits.
    #[serde(default)]
    pub copy_error: Option<String>,
    /// The branches, tags and commits that the settings name and the remote lacks.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub missing_refs: Vec<String>,
    /// Whether the local mirror is gone, so that nothing from the remote is served.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub mirror_missing: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Remotes {
    pub remotes: Vec<RemoteStatus>,
}
