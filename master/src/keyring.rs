//! The publish key, the session secret and the serial, kept on disk so that not even a crash makes
//! the fleet sign in again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::Result;
use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_common::crypto::{SealingKey, Secret};
use saltern_common::ipc::Keys;
use serde::{Deserialize, Deserializer, Serialize};

use crate::state_file::StateFile;

const FILE: &str = "keyring.json";
const VERSION: u64 = 1;
/// Serials are reserved ahead, so publishing never waits for a disk. Minions do not mind the gaps.
pub(crate) const SERIAL_BLOCK: u64 = 1 << 32;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Keyring {
    #[serde(deserialize_with = "key_string")]
    publish_key: Secret,
    #[serde(deserialize_with = "key_string")]
    session_secret: Secret,
    epoch: u64,
    pub(crate) rotated_at: Timestamp,
    /// No job has had a higher serial.
    pub(crate) serials_reserved: u64,
    /// The minions that may know the publish key. When one of them goes, the key must.
    pub(crate) holders: BTreeSet<MinionId>,
    /// Of the holders' keys, so that another key under the same id is noticed.
    #[serde(default)]
    pub(crate) digests: BTreeMap<MinionId, String>,
    /// The one in which the holders' keys were found.
    #[serde(default)]
    pub(crate) directory: Option<DirectoryId>,
    /// Since when each is missing whose key was in an earlier directory, and may yet be restored.
    #[serde(default)]
    pub(crate) missing: BTreeMap<MinionId, Timestamp>,
    pub(crate) rotation_owed: bool,
    #[serde(skip)]
    path: PathBuf,
}

/// Tells a directory from another that has taken its name.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct DirectoryId {
    pub(crate) inode: u64,
    pub(crate) created: Option<SystemTime>,
}

impl Keyring {
    pub(crate) fn open(dir: &Path) -> Result<Self> {
        let path = dir.join(FILE);
        match StateFile::new(path.clone(), VERSION).load::<Self>("minions will sign in again")? {
            Some(ring) => Ok(Self { path, ..ring }),
            None => Self::fresh(path),
        }
    }

    /// Whether the one in `dir` can be read, and knows of a minion. Changes nothing.
    pub(crate) fn has_holders(dir: &Path) -> bool {
        let stored = std::fs::read(dir.join(FILE)).unwrap_or_default();
        serde_json::from_slice::<Self>(&stored).is_ok_and(|ring| !ring.holders.is_empty())
    }

    pub(crate) fn kept_in(self, dir: &Path) -> Self {
        Self { path: dir.join(FILE), ..self }
    }

    fn fresh(path: PathBuf) -> Result<Self> {
        Ok(Self {
            publish_key: SealingKey::generate()?.key_string(),
            session_secret: SealingKey::generate()?.key_string(),
            epoch: 1,
            rotated_at: Timestamp::now(),
            serials_reserved: 0,
            holders: BTreeSet::new(),
            digests: BTreeMap::new(),
            directory: None,
            missing: BTreeMap::new(),
            rotation_owed: false,
            path,
        })
    }

    /// Takes effect here only if it could be stored.
    pub(crate) fn update(&mut self, change: impl FnOnce(&mut Self)) -> Result<()> {
        let mut next = self.clone();
        change(&mut next);
        StateFile::new(self.path.clone(), VERSION).save_now(&next)?;
        *self = next;
        Ok(())
    }

    pub(crate) fn rotate(&mut self) -> Result<()> {
        let publish_key = SealingKey::generate()?.key_string();
        self.update(|ring| {
            (ring.publish_key, ring.rotated_at, ring.rotation_owed) =
                (publish_key, Timestamp::now(), false);
            ring.epoch += 1;
        })
    }

    pub(crate) fn keys(&self, master_pem: Secret) -> Keys {
        Keys {
            master_pem,
            publish_key: self.publish_key.clone(),
            session_secret: self.session_secret.clone(),
            epoch: self.epoch,
        }
    }
}

fn key_string<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Secret, D::Error> {
    let key = Secret::deserialize(deserializer)?;
    SealingKey::parse(key.expose()).map(|_| key).map_err(serde::de::Error::custom)
}
