//! The publish key, the session secret and the serial, kept on disk so that not even a crash makes
//! the fleet sign in again.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_common::crypto::{SealingKey, Secret};
use saltern_common::ipc::Keys;
use saltern_store::disk::{self, At, Draft, PRIVATE_FILE};
use serde::{Deserialize, Serialize};

const VERSION: u64 = 1;
/// Serials are reserved ahead, so publishing never waits for a disk. Minions do not mind the gaps.
pub(crate) const SERIAL_BLOCK: u64 = 1 << 32;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Keyring {
    version: u64,
    publish_key: Secret,
    session_secret: Secret,
    epoch: u64,
    pub(crate) rotated_at: Timestamp,
    /// No job has had a higher serial.
    pub(crate) serials_reserved: u64,
    /// The minions that may know the publish key. When one of them goes, the key must.
    pub(crate) holders: BTreeSet<MinionId>,
    pub(crate) rotation_owed: bool,
    #[serde(skip)]
    path: PathBuf,
}

impl Keyring {
    pub(crate) fn open(dir: &Path) -> Result<Self> {
        let path = dir.join("keyring.json");
        let Some(bytes) = disk::read(&path)? else { return Self::fresh(path) };
        let json: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if let Some(version) = json["version"].as_u64().filter(|version| *version > VERSION) {
            bail!(
                "{} has format version {version}, from a newer saltern; run that, or remove the file",
                path.display()
            );
        }
        let is_sound = |ring: &Self| {
            [&ring.publish_key, &ring.session_secret]
                .iter()
                .all(|key| SealingKey::parse(key.expose()).is_ok())
        };
        if let Some(ring) = serde_json::from_value(json).ok().filter(is_sound) {
            return Ok(Self { path, ..ring });
        }
        let aside = path.with_extension("damaged");
        fs::rename(&path, &aside).at(&path)?;
        log::error!(
            "{} is damaged, and was set aside as {}; minions will sign in again",
            path.display(),
            aside.display()
        );
        Self::fresh(path)
    }

    fn fresh(path: PathBuf) -> Result<Self> {
        Ok(Self {
            version: VERSION,
            publish_key: SealingKey::generate()?.key_string(),
            session_secret: SealingKey::generate()?.key_string(),
            epoch: 1,
            rotated_at: Timestamp::now(),
            serials_reserved: 0,
            holders: BTreeSet::new(),
            rotation_owed: false,
            path,
        })
    }

    /// Takes effect here only if it could be stored.
    pub(crate) fn update(&mut self, change: impl FnOnce(&mut Self)) -> Result<()> {
        let mut next = self.clone();
        change(&mut next);
        Draft::new(&self.path, &serde_json::to_vec(&next)?, PRIVATE_FILE)?.durable()?.replace()?;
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
