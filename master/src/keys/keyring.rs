//! The publish key, the session secret and the serial. They are stored, so that not even a crash
//! makes the fleet sign in again.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use anyhow::Result;
use jiff::Timestamp;
use saltern_common::crypto::{SealingKey, Secret};
use saltern_common::ipc::Keys;
use saltern_config::Config;

use crate::format::v1::cluster::records;
use crate::format::v1::keyring as wire;
use crate::state::{RecordKind, Store};

pub(super) const RECORD: RecordKind =
    RecordKind { name: "keyring", version: 1, if_lost: "minions will sign in again" };

#[derive(Clone)]
pub(super) struct Keyring {
    publish_key: Secret,
    session_secret: Secret,
    epoch: u64,
    pub(super) rotated_at: Timestamp,
    /// No job has had a higher serial.
    pub(super) serials_reserved: u64,
    /// The directory in which the holders' keys were found.
    pub(super) directory: Option<DirectoryId>,
    pub(super) rotation_owed: bool,
    /// Whether any minion may know the publish key. This shows if their records have been lost.
    pub(super) has_holders: bool,
}

/// Tells a directory from another that has taken its name.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct DirectoryId {
    pub(super) inode: u64,
    pub(super) created: Option<SystemTime>,
}

/// Whether the stored keyring can be read, and knows of a minion. This changes nothing.
pub(crate) fn has_holders(store: &Store) -> bool {
    store
        .record::<wire::Keyring>(RECORD)
        .peek()
        .is_some_and(|ring| Keyring::from(&ring).has_holders)
}

/// Whether a publish key from then has outlived `publish_session`.
pub(crate) fn is_key_old(config: &Config, rotated_at: Timestamp) -> bool {
    let age = Timestamp::now().duration_since(rotated_at);
    let lifetime = config.publish_session.unless_zero();
    lifetime.is_some_and(|lifetime| age.is_positive() && age.unsigned_abs() >= lifetime)
}

impl Keyring {
    pub(super) fn generate() -> Result<Self> {
        Ok(Self {
            publish_key: SealingKey::generate()?.key_string(),
            session_secret: SealingKey::generate()?.key_string(),
            epoch: 1,
            rotated_at: Timestamp::now(),
            serials_reserved: 0,
            directory: None,
            rotation_owed: false,
            has_holders: false,
        })
    }

    /// Returns a copy with a new publish key.
    pub(super) fn rotated(&self) -> Result<Self> {
        Ok(Self {
            publish_key: SealingKey::generate()?.key_string(),
            epoch: self.epoch + 1,
            rotated_at: Timestamp::now(),
            rotation_owed: false,
            ..self.clone()
        })
    }

    pub(super) fn shared(&self) -> records::Keyring {
        let Self { publish_key, session_secret, epoch, rotated_at, .. } = self.clone();
        records::Keyring { publish_key, session_secret, epoch, rotated_at }
    }

    pub(super) fn adopt(&mut self, shared: &records::Keyring) {
        let records::Keyring { publish_key, session_secret, epoch, rotated_at } = shared.clone();
        *self = Self { publish_key, session_secret, epoch, rotated_at, ..self.clone() };
    }

    pub(super) fn keys(&self, master_pem: Secret) -> Keys {
        Keys {
            master_pem,
            publish_key: self.publish_key.clone(),
            session_secret: self.session_secret.clone(),
            epoch: self.epoch,
        }
    }
}

/// The result lists no holders.
impl From<Keyring> for wire::Keyring {
    fn from(ring: Keyring) -> Self {
        let directory = |DirectoryId { inode, created }| wire::Directory { inode, created };
        Self {
            publish_key: ring.publish_key,
            session_secret: ring.session_secret,
            epoch: ring.epoch,
            rotated_at: ring.rotated_at,
            serials_reserved: ring.serials_reserved,
            holders: BTreeSet::new(),
            digests: BTreeMap::new(),
            directory: ring.directory.map(directory),
            missing: BTreeMap::new(),
            rotation_owed: ring.rotation_owed,
            has_stored_holders: ring.has_holders,
        }
    }
}

impl From<&wire::Keyring> for Keyring {
    fn from(ring: &wire::Keyring) -> Self {
        let directory = |wire::Directory { inode, created }| DirectoryId { inode, created };
        Self {
            publish_key: ring.publish_key.clone(),
            session_secret: ring.session_secret.clone(),
            epoch: ring.epoch,
            rotated_at: ring.rotated_at,
            serials_reserved: ring.serials_reserved,
            directory: ring.directory.map(directory),
            rotation_owed: ring.rotation_owed,
            has_holders: ring.has_stored_holders || !ring.holders.is_empty(),
        }
    }
}
