//! `keyring.json`. The hand-over carries the same struct.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_common::crypto::{SealingKey, Secret};
use serde::{Deserialize, Deserializer, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Keyring {
    #[serde(deserialize_with = "sealing_key")]
    pub(crate) publish_key: Secret,
    #[serde(deserialize_with = "sealing_key")]
    pub(crate) session_secret: Secret,
    pub(crate) epoch: u64,
    pub(crate) rotated_at: Timestamp,
    pub(crate) serials_reserved: u64,
    pub(crate) holders: BTreeSet<MinionId>,
    #[serde(default)]
    pub(crate) digests: BTreeMap<MinionId, String>,
    #[serde(default)]
    pub(crate) directory: Option<Directory>,
    #[serde(default)]
    pub(crate) missing: BTreeMap<MinionId, Timestamp>,
    pub(crate) rotation_owed: bool,
    /// Whether `state.db` has holders. The file then lists none itself.
    #[serde(default)]
    pub(crate) has_stored_holders: bool,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Directory {
    pub(crate) inode: u64,
    pub(crate) created: Option<SystemTime>,
}

/// A keyring whose keys cannot be used counts as damaged.
fn sealing_key<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Secret, D::Error> {
    let key = Secret::deserialize(deserializer)?;
    SealingKey::parse(key.expose()).map_err(serde::de::Error::custom)?;
    Ok(key)
}
