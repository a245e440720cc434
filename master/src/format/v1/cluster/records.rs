//! The records in etcd, each with its name or the start of its name.

use std::collections::BTreeMap;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_common::crypto::Secret;
use serde::{Deserialize, Serialize};

use crate::format::v1;

pub(crate) const IDENTITY: &str = "identity";
/// This holds `true`, once the members, the queue and the rollouts of the first master are there.
pub(crate) const SEEDED: &str = "seeded";
pub(crate) const KEYRING: &str = "keyring";
/// This holds `true` while a new publish key is wanted.
pub(crate) const ROTATION: &str = "rotation";
/// This holds all [tokens](crate::format::tokens::Tokens) of the HTTP API.
pub(crate) const TOKENS: &str = "tokens";
pub(crate) const KEYS: &str = "keys/";
pub(crate) const MASTERS: &str = "masters/";
/// Each running master holds its address here, under its lease.
pub(crate) const ALIVE: &str = "alive/";
/// This holds a master's name, under its lease. The record's revision is that leader's *term*.
pub(crate) const LEADER: &str = "leader";
pub(crate) const MEMBERS: &str = "members/";
/// `JID/` is a [`QueuedJob`]. `JID/ID` is the claim to send it to one minion, and holds the number
/// that the sending process has drawn for itself.
pub(crate) const QUEUE: &str = "queue/";
/// These are the records that `state.db` has of rollouts, as `FAMILY/NAME`.
pub(crate) const ROLLOUTS: &str = "rollouts/";
/// Each holds whether that reload of the whole cluster is to be committed.
pub(crate) const RELOADS: &str = "reloads/";

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) master_pem: Secret,
    /// The files of `master_sign_pubkey`, by their names in `pki_dir`.
    pub(crate) signing_files: BTreeMap<String, Secret>,
    /// The master whose records the cluster begins with.
    pub(crate) seeder: String,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Keyring {
    pub(crate) publish_key: Secret,
    pub(crate) session_secret: Secret,
    pub(crate) epoch: u64,
    pub(crate) rotated_at: Timestamp,
}

/// The record stays when the keys are deleted, so that no master can bring them back.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct MinionKeys {
    pub(crate) files: KeyFiles,
    /// This rises with each change, and so shows an etcd that was restored from a backup.
    pub(crate) version: u64,
    /// How often an accepted key has gone.
    pub(crate) revocations: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct KeyFiles {
    pub(crate) accepted: Option<String>,
    pub(crate) pending: Option<String>,
    pub(crate) rejected: Option<String>,
    pub(crate) denied: Option<String>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Master {
    pub(crate) address: String,
    pub(crate) slot: u32,
    pub(crate) tags: BTreeMap<String, String>,
    pub(crate) leave: Option<v1::members::Leave>,
    pub(crate) is_stopping: bool,
    pub(crate) has_served: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) member: v1::members::Member,
    /// The digest of the key that the leave and the tags belong to.
    pub(crate) key: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct QueuedJob {
    pub(crate) job: Bytes,
    pub(crate) until: Timestamp,
    /// The digest of each minion's key, where it was known.
    pub(crate) minions: BTreeMap<MinionId, Option<String>>,
}
