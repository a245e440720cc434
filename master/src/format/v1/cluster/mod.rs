//! Version 1 of all that the masters of a cluster share. It is msgpack, with named fields.
//!
//! Masters of adjacent releases work together. So a struct may gain a field that has a default, and
//! an enum a variant that an earlier release can do without: it skips what it cannot read.

pub(crate) mod messages;
pub(crate) mod records;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};

use jiff::Timestamp;
use saltern_cluster::links::StoredLinks;
use saltern_cluster::{ClusterSecret, LeaseId, Revision};
use saltern_common::MinionId;
use serde::{Deserialize, Serialize};

/// `cluster.json`, with which a master can start while etcd is away.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Membership {
    pub(crate) name: String,
    pub(crate) slot: u32,
    /// Whether the master has since been started without its cluster.
    #[serde(default)]
    pub(crate) has_run_alone: bool,
    /// The address of each other master.
    pub(crate) addresses: BTreeMap<String, String>,
    /// When this master last had all that each other master had stored.
    pub(crate) in_step: BTreeMap<String, Timestamp>,
}

/// A key, as it was when this master's disk and etcd last agreed on it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum AgreedKey {
    Minion(MinionId, records::MinionKeys),
    /// The directory of accepted keys that these records are about.
    Directory(super::keyring::Directory),
}

/// The cluster's part of an upgrade's hand-over.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct HandOver {
    /// An upgrade applies no edit, and must not fail for want of the secret's file.
    pub(crate) secret: ClusterSecret,
    pub(crate) slot: u32,
    pub(crate) links: StoredLinks,
    pub(crate) lease: Option<LeaseId>,
    pub(crate) has_enlisted: bool,
    pub(crate) is_speaker: bool,
    /// The stream and the last heartbeat of each master that is linked.
    pub(crate) linked: BTreeMap<String, (u64, messages::Heartbeat)>,
    pub(crate) locations: Locations,
    /// The members are as new as their records up to this revision.
    pub(crate) members_known: Revision,
    /// The members that are newer than their records.
    pub(crate) unshared: BTreeSet<MinionId>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Locations {
    /// The minions of each other master, and whether that master is linked.
    pub(crate) masters: BTreeMap<String, (bool, Vec<messages::Connected>)>,
    /// Each minion that is moving, with the master that it leaves and the end of the wait.
    pub(crate) moving: Vec<(MinionId, String, Timestamp)>,
}
