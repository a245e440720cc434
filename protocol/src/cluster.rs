//! The answers to the commands about a cluster of masters.

use std::collections::BTreeMap;

use jiff::Timestamp;
use saltern_common::ipc::Generation;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Presence, ReloadReport, RemoteStatus};

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ClusterMembers {
    pub leader: Option<String>,
    pub masters: Vec<MasterStatus>,
    /// The settings that are not the same on all masters that answered.
    pub differing_settings: Vec<String>,
    /// Why etcd cannot be reached, if it cannot. The statuses then go by the links alone.
    pub etcd_error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct MasterStatus {
    pub name: String,
    pub status: Presence,
    /// When the answering master saw the status change, if it did.
    #[schemars(with = "Option<String>")]
    pub since: Option<Timestamp>,
    pub reason: Option<String>,
    #[schemars(with = "Option<String>")]
    pub expected_back: Option<Timestamp>,
    pub tags: BTreeMap<String, String>,
    pub address: String,
    /// This and the next two are known only of a master that answers.
    pub generation: Option<Generation>,
    pub release: Option<String>,
    /// The connections to its publish port.
    pub minions: Option<usize>,
    /// Why the answering master has no link to it, if it has none.
    pub link_error: Option<String>,
}

/// Whether a master may take a leave, and why.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct MasterVerdict {
    pub allowed: bool,
    pub reason: String,
    pub member: MasterStatus,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct StepDown {
    pub leader: String,
    pub previous: String,
}

/// The cluster, as one master sees it.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ClusterStatus {
    pub name: String,
    pub leader: Option<String>,
    /// Why etcd cannot be reached, if it cannot.
    pub etcd_error: Option<String>,
    /// The other masters that this one has a link with.
    pub linked: Vec<String>,
    /// The masters from which this one has yet to fetch what it missed.
    pub catching_up: Vec<String>,
    /// Whatever else an operator should look into.
    pub problems: Vec<String>,
}

/// The outcome of `reload --cluster`. `report` is that of the master that was asked, but its
/// `result` and `errors` are those of the whole cluster.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ClusterReload {
    #[serde(flatten)]
    pub report: ReloadReport,
    pub masters: Vec<MasterReload>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct MasterReload {
    pub name: String,
    #[serde(flatten)]
    pub report: ReloadReport,
}

/// The answer to `git update`. It is [`Remotes`](crate::Remotes), with the other masters added.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ClusterRemotes {
    pub remotes: Vec<RemoteStatus>,
    #[serde(default)]
    pub masters: Vec<MasterRemotes>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct MasterRemotes {
    pub name: String,
    pub remotes: Vec<RemoteStatus>,
    /// Why the master did not fetch, if it did not.
    pub error: Option<String>,
}
