//! Tends the [`Keyring`]: notices minion keys that are deleted or replaced, rotates the publish key, and
//! reserves serials.

mod accepted;

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_common::crypto::Secret;
use saltern_common::ipc::Keys;
use saltern_config::Config;
use saltern_store::{KeyStore, ROTATION_REQUEST, disk};

use accepted::AcceptedKeys;

use crate::hub::Input;
use crate::keyring::{Keyring, SERIAL_BLOCK};
use crate::premises::private_dir;
use crate::shared::Shared;

/// A rotation makes the whole fleet sign in, so it waits for a run of deletions to end...
const QUIET: Duration = Duration::from_secs(5);
/// ...but until it happens, a deleted minion can read jobs.
const LONGEST_DELAY: Duration = Duration::from_secs(60);
/// How long a member is remembered whose key went with its whole directory.
const RESTORE_TIME: Duration = Duration::from_secs(3600);

/// What has become of a minion's key.
pub(crate) enum KeyChange {
    /// It has the key with this digest, which may or may not be the one that it had.
    Accepted(String),
    Deleted,
}

/// For an upgrade: the keyring, and the master's own key.
pub(crate) type Luggage = (Keyring, Secret);

pub(crate) struct Keeper {
    ring: Keyring,
    master_pem: Secret,
    /// The first and the latest deletion that the next rotation is for.
    deletions: Option<(Instant, Instant)>,
    accepted: AcceptedKeys,
    /// Whether the keyring has yet to take up a change of `accepted`.
    is_behind: bool,
}

impl Keeper {
    /// Touches no disk, so an upgrade keeps the keys that are in use, whatever is there now.
    pub(crate) fn resume(config: &Config, (ring, master_pem): Luggage) -> Self {
        let now = Instant::now();
        Self {
            deletions: ring.rotation_owed.then_some((now, now)),
            ring: ring.kept_in(&private_dir(&config.cachedir)),
            master_pem,
            accepted: AcceptedKeys::default(),
            is_behind: false,
        }
    }

    pub(crate) fn pack(&self) -> Luggage {
        (self.ring.clone(), self.master_pem.clone())
    }

    /// Also gives the serial that the next job must exceed.
    pub(crate) fn open(config: &Config, master_pem: Secret) -> Result<(Self, u64)> {
        let mut keeper =
            Self::resume(config, (Keyring::open(&private_dir(&config.cachedir))?, master_pem));
        // Keys may have been deleted while we were away, even under a stock master.
        keeper.notice_changes(config, |_| {})?;
        if keeper.ring.rotation_owed || keeper.is_key_old(config) {
            keeper.rotate()?;
        }
        let serial = keeper.ring.serials_reserved;
        keeper.ring.update(|ring| ring.serials_reserved += SERIAL_BLOCK)?;
        Ok((keeper, serial))
    }

    pub(crate) fn keys(&self) -> Keys {
        self.ring.keys(self.master_pem.clone())
    }

    /// Those whose records are to be kept, each with the digest of its key if that is known.
    pub(crate) fn accepted(&self) -> BTreeMap<MinionId, Option<String>> {
        let ids = self.ring.holders.iter().chain(self.ring.missing.keys());
        ids.map(|id| (id.clone(), self.ring.digests.get(id).cloned())).collect()
    }

    pub(crate) fn tend(&mut self, shared: &Shared) -> Result<()> {
        let running = shared.running();
        let tell_hub = |changes| _ = shared.hub.blocking_send(Input::KeysChanged(changes));
        // A directory that cannot be read must not hold up a rotation.
        let noticed = self.notice_changes(running.config(), tell_hub);
        let is_owed = self.deletions.is_some_and(|(first, latest)| {
            latest.elapsed() >= QUIET || first.elapsed() >= LONGEST_DELAY
        });
        if is_owed || self.is_key_old(running.config()) {
            self.rotate()?;
            let _ = shared.hub.blocking_send(Input::Rotate(self.keys()));
        }
        if shared.serial.load(Ordering::Relaxed) + SERIAL_BLOCK / 2 > self.ring.serials_reserved {
            self.ring.update(|ring| ring.serials_reserved += SERIAL_BLOCK)?;
        }
        noticed
    }

    fn rotate(&mut self) -> Result<()> {
        self.ring.rotate()?;
        self.deletions = None;
        log::info!("the publish key was rotated");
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
        tell: impl FnOnce(BTreeMap<MinionId, KeyChange>),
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
        // Before the keyring is stored, so that a full disk leaves no job to the wrong key.
        if !changes.is_empty() {
            tell(changes);
        }
        if must_store {
            next.rotation_owed |= is_owed;
            self.ring.update(|ring| *ring = next)?;
        }
        self.is_behind = false;
        if is_owed {
            let now = Instant::now();
            self.deletions = Some((self.deletions.map_or(now, |(first, _)| first), now));
            disk::remove(&request)?;
        }
        Ok(())
    }
}

/// Makes the accepted minions the holders, and gives what the members must hear of.
fn take_up(
    ring: &mut Keyring,
    accepted: &AcceptedKeys,
    now: Timestamp,
) -> BTreeMap<MinionId, KeyChange> {
    let mut changes = BTreeMap::new();
    let is_accepted = |id: &MinionId| accepted.digests.contains_key(id);
    for id in ring.holders.iter().filter(|id| !is_accepted(id)) {
        ring.digests.remove(id);
        if ring.directory == accepted.directory {
            changes.insert(id.clone(), KeyChange::Deleted);
        } else {
            ring.missing.insert(id.clone(), now);
        }
    }
    ring.missing.retain(|id, _| !is_accepted(id));
    for (id, _) in ring.missing.extract_if(.., |_, since| now >= *since + RESTORE_TIME) {
        changes.insert(id, KeyChange::Deleted);
    }
    for (id, digest) in &accepted.digests {
        if let Some(digest) = digest.as_ref().filter(|new| ring.digests.get(id) != Some(new)) {
            ring.digests.insert(id.clone(), digest.clone());
            changes.insert(id.clone(), KeyChange::Accepted(digest.clone()));
        }
    }
    ring.holders = accepted.digests.keys().cloned().collect();
    ring.directory = accepted.directory;
    changes
}
