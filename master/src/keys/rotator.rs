//! Looks after the [`Keyring`]. It notices minion keys that are deleted or replaced, rotates the
//! publish key, and reserves serials.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_common::crypto::Secret;
use saltern_common::ipc::Keys;
use saltern_config::Config;
use saltern_store::{KeyStore, ROTATION_REQUEST, disk};
use tokio::sync::mpsc;

use super::Serials;
use super::accepted::AcceptedKeys;
use super::keyring::{self, Keyring};
use crate::format::v1;
use crate::state::{Record, Revision, Store};

/// A rotation makes the whole fleet sign in, so it waits until deletions have paused this long.
const QUIET: Duration = Duration::from_secs(5);
/// A deleted minion can read jobs until the rotation, so that waits no longer than this.
const LONGEST_DELAY: Duration = Duration::from_secs(60);
/// How long a member is remembered whose key went with its whole directory.
const RESTORE_TIME: Duration = Duration::from_secs(3600);
/// Serials are reserved ahead, so publishing never waits for a disk. Minions do not mind the gaps.
const SERIAL_BLOCK: u64 = 1 << 32;

/// What the rotator tells the hub.
pub(crate) enum KeyUpdate {
    MinionKeys(BTreeMap<MinionId, NoticedKey>),
    Rotated(Keys),
}

/// What has become of a minion's key.
pub(crate) enum NoticedKey {
    /// The minion has the key with this digest, which may or may not be the key that it had.
    Accepted(String),
    Deleted,
}

/// Its methods wait for the disk.
pub(crate) struct KeyRotator {
    ring: Keyring,
    record: Record<v1::keyring::Keyring>,
    revision: Revision,
    master_pem: Secret,
    serials: Serials,
    /// The deletions that the next rotation is for.
    deletions: Option<Deletions>,
    accepted: AcceptedKeys,
    /// Whether the keyring has yet to take up a change of `accepted`.
    is_behind: bool,
}

struct Deletions {
    first: Instant,
    latest: Instant,
}

impl KeyRotator {
    /// Opens the stored keyring, or makes one.
    pub(crate) fn open(config: &Config, store: &Store, master_pem: Secret) -> Result<Self> {
        let (stored, _) = store.record::<v1::keyring::Keyring>(keyring::RECORD).get()?;
        let ring = match stored {
            Some(stored) => stored.into(),
            None => Keyring::generate()?,
        };
        let serials = Serials::after(ring.serials_reserved);
        let mut rotator = Self::new(store, ring, master_pem, serials);

        // Keys may have been deleted while no master ran, or under salt-master.
        rotator.notice_changes(config, |_| {})?;
        if rotator.ring.rotation_owed || rotator.is_key_old(config) {
            rotator.rotate()?;
        }
        rotator.reserve_serials()?;
        Ok(rotator)
    }

    /// This touches no disk, so an upgrade keeps the keys that are in use, whatever is stored.
    pub(crate) fn unpack(store: &Store, v1::Keys(ring, master_pem): v1::Keys, serial: u64) -> Self {
        Self::new(store, ring.into(), master_pem, Serials::after(serial))
    }

    fn new(store: &Store, ring: Keyring, master_pem: Secret, serials: Serials) -> Self {
        let record = store.record(keyring::RECORD);
        let now = Instant::now();
        Self {
            deletions: ring.rotation_owed.then_some(Deletions { first: now, latest: now }),
            ring,
            revision: record.revision(),
            record,
            master_pem,
            serials,
            accepted: AcceptedKeys::default(),
            is_behind: false,
        }
    }

    pub(crate) fn pack(&self) -> v1::Keys {
        v1::Keys(self.ring.clone().into(), self.master_pem.clone())
    }

    pub(crate) fn keys(&self) -> Keys {
        self.ring.keys(self.master_pem.clone())
    }

    pub(crate) fn serials(&self) -> &Serials {
        &self.serials
    }

    /// The minions whose records are to be kept, each with the digest of its key if that is known.
    pub(crate) fn accepted(&self) -> BTreeMap<MinionId, Option<String>> {
        let ids = self.ring.holders.iter().chain(self.ring.missing.keys());
        ids.map(|id| (id.clone(), self.ring.digests.get(id).cloned())).collect()
    }

    /// Takes up changes to the minions' keys, and keeps serials in reserve.
    pub(crate) fn watch(&mut self, config: &Config, hub: &mpsc::Sender<KeyUpdate>) -> Result<()> {
        let tell_hub = |changes| {
            let _ = hub.blocking_send(KeyUpdate::MinionKeys(changes));
        };
        // A directory that cannot be read must not hold up the serials.
        let noticed = self.notice_changes(config, tell_hub);
        if self.serials.latest() + SERIAL_BLOCK / 2 > self.ring.serials_reserved {
            self.reserve_serials()?;
        }
        noticed
    }

    pub(crate) fn rotate_if_due(
        &mut self,
        config: &Config,
        hub: &mpsc::Sender<KeyUpdate>,
    ) -> Result<()> {
        let is_owed = self.deletions.as_ref().is_some_and(|Deletions { first, latest }| {
            latest.elapsed() >= QUIET || first.elapsed() >= LONGEST_DELAY
        });
        if is_owed || self.is_key_old(config) {
            self.rotate()?;
            let _ = hub.blocking_send(KeyUpdate::Rotated(self.keys()));
        }
        Ok(())
    }

    fn rotate(&mut self) -> Result<()> {
        self.store(self.ring.rotated()?)?;
        self.deletions = None;
        log::info!("the publish key was rotated");
        Ok(())
    }

    fn reserve_serials(&mut self) -> Result<()> {
        let mut next = self.ring.clone();
        next.serials_reserved += SERIAL_BLOCK;
        self.store(next)
    }

    /// The new keyring takes effect only if it could be stored.
    fn store(&mut self, next: Keyring) -> Result<()> {
        self.revision = self.record.put_if(self.revision, &next.clone().into())?;
        self.ring = next;
        Ok(())
    }

    fn is_key_old(&self, config: &Config) -> bool {
        let age = Timestamp::now().duration_since(self.ring.rotated_at);
        config
            .publish_session
            .unless_zero()
            .is_some_and(|lifetime| age.is_positive() && age.unsigned_abs() >= lifetime)
    }

    /// A key that was removed or replaced by hand counts as much as one deleted by `salt-key`.
    fn notice_changes(
        &mut self,
        config: &Config,
        tell: impl FnOnce(BTreeMap<MinionId, NoticedKey>),
    ) -> Result<()> {
        let request = config.cachedir.join(ROTATION_REQUEST);
        let is_requested = request.exists();
        let now = Timestamp::now();
        self.is_behind |= self.accepted.refresh(KeyStore::new(&config.pki_dir))?;
        let has_expired = self.ring.missing.values().any(|since| now >= *since + RESTORE_TIME);
        if !self.is_behind && !is_requested && !has_expired {
            return Ok(());
        }
        let mut next = self.ring.clone();
        let changes = take_up(&mut next, &self.accepted, now);
        let is_any_gone = !self.ring.holders.is_subset(&next.holders);
        let is_any_replaced =
            self.ring.digests.iter().any(|(id, old)| next.digests.get(id) != Some(old));
        // In open mode, anyone who asks is given the next key too.
        let is_leaked = is_any_gone || (is_any_replaced && !config.open_mode);
        let is_owed = is_requested || (config.rotate_aes_key && is_leaked);
        let must_store = is_owed
            || !changes.is_empty()
            || next.holders != self.ring.holders
            || next.directory != self.ring.directory;
        // The hub is told first, so that a full disk leaves no job to the wrong key.
        if !changes.is_empty() {
            tell(changes);
        }
        if must_store {
            next.rotation_owed |= is_owed;
            self.store(next)?;
        }
        self.is_behind = false;
        if is_owed {
            let now = Instant::now();
            let first = self.deletions.as_ref().map_or(now, |deletions| deletions.first);
            self.deletions = Some(Deletions { first, latest: now });
            disk::remove(&request)?;
        }
        Ok(())
    }
}

/// Makes the accepted minions the holders, and returns what the members must be told.
fn take_up(
    ring: &mut Keyring,
    accepted: &AcceptedKeys,
    now: Timestamp,
) -> BTreeMap<MinionId, NoticedKey> {
    let mut changes = BTreeMap::new();
    let is_accepted = |id: &MinionId| accepted.digests.contains_key(id);
    for id in ring.holders.iter().filter(|id| !is_accepted(id)) {
        ring.digests.remove(id);
        if ring.directory == accepted.directory {
            changes.insert(id.clone(), NoticedKey::Deleted);
        } else {
            ring.missing.insert(id.clone(), now);
        }
    }
    ring.missing.retain(|id, _| !is_accepted(id));
    for (id, _) in ring.missing.extract_if(.., |_, since| now >= *since + RESTORE_TIME) {
        changes.insert(id, NoticedKey::Deleted);
    }
    for (id, digest) in &accepted.digests {
        if let Some(digest) = digest.as_ref().filter(|new| ring.digests.get(id) != Some(new)) {
            ring.digests.insert(id.clone(), digest.clone());
            changes.insert(id.clone(), NoticedKey::Accepted(digest.clone()));
        }
    }
    ring.holders = accepted.digests.keys().cloned().collect();
    ring.directory = accepted.directory;
    changes
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shared::testing::live_config;

    #[test]
    fn a_restart_keeps_the_publish_key_and_goes_on_above_every_serial() {
        let (live, _root) = live_config("");
        let running = live.running();
        let open = || {
            let store = Store::new(running.config());
            KeyRotator::open(running.config(), &store, Secret::new("pem")).unwrap()
        };
        let first = open();
        let last_serial = first.serials().next();

        let second = open();
        assert_eq!(second.keys().publish_key.expose(), first.keys().publish_key.expose());
        assert!(second.serials().next() > last_serial);
    }
}
