//! Tends the [`Keyring`]: notices deleted minion keys, rotates the publish key, and reserves serials.

use std::collections::BTreeSet;
use std::fs;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_common::crypto::Secret;
use saltern_common::ipc::Keys;
use saltern_config::Config;
use saltern_store::{KeyState, KeyStore, ROTATION_REQUEST, disk};

use crate::hub::Input;
use crate::keyring::{Keyring, SERIAL_BLOCK};
use crate::premises::private_dir;
use crate::shared::Shared;

/// A rotation makes the whole fleet sign in, so it waits for a run of deletions to end...
const QUIET: Duration = Duration::from_secs(5);
/// ...but until it happens, a deleted minion can read jobs.
const LONGEST_DELAY: Duration = Duration::from_secs(60);
const SETTLING: Duration = Duration::from_secs(2);

/// For an upgrade: the keyring, and the master's own key.
pub(crate) type Luggage = (Keyring, Secret);

pub(crate) struct Keeper {
    ring: Keyring,
    master_pem: Secret,
    /// The first and the latest deletion that the next rotation is for.
    deletions: Option<(Instant, Instant)>,
    /// When the directory of accepted keys had last changed, as of our last look inside.
    listed: Option<SystemTime>,
}

impl Keeper {
    /// Touches no disk, so an upgrade keeps the keys that are in use, whatever is there now.
    pub(crate) fn resume(config: &Config, (ring, master_pem): Luggage) -> Self {
        let now = Instant::now();
        Self {
            deletions: ring.rotation_owed.then_some((now, now)),
            ring: ring.kept_in(&private_dir(&config.cachedir)),
            master_pem,
            listed: None,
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
        keeper.notice_deletions(config)?;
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

    pub(crate) fn accepted(&self) -> &BTreeSet<MinionId> {
        &self.ring.holders
    }

    pub(crate) fn tend(&mut self, shared: &Shared) -> Result<()> {
        let running = shared.running();
        let deleted = self.notice_deletions(running.config())?;
        if !deleted.is_empty() {
            let _ = shared.hub.blocking_send(Input::KeysDeleted(deleted));
        }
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
        Ok(())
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

    /// A key that was removed by hand counts as much as one deleted by `salt-key`.
    fn notice_deletions(&mut self, config: &Config) -> Result<BTreeSet<MinionId>> {
        let (keys, request) =
            (KeyStore::new(&config.pki_dir), config.cachedir.join(ROTATION_REQUEST));
        let is_requested = request.exists();
        let changed =
            fs::metadata(keys.dir(KeyState::Accepted)).and_then(|dir| dir.modified()).ok();
        if changed == self.listed && changed.is_some() && !is_requested {
            return Ok(BTreeSet::new());
        }
        // File times are coarse: a directory this fresh may change again and keep its time.
        let is_settled =
            changed.is_some_and(|changed| changed.elapsed().map_or(true, |age| age > SETTLING));
        let holders: BTreeSet<_> = keys.list(KeyState::Accepted)?.into_iter().collect();
        let deleted = &self.ring.holders - &holders;
        let is_owed = is_requested || (config.rotate_aes_key && !deleted.is_empty());
        if is_owed || holders != self.ring.holders {
            self.ring.update(|ring| {
                (ring.holders, ring.rotation_owed) = (holders, ring.rotation_owed || is_owed)
            })?;
        }
        if is_owed {
            let now = Instant::now();
            self.deletions = Some((self.deletions.map_or(now, |(first, _)| first), now));
            disk::remove(&request)?;
        }
        self.listed = changed.filter(|_| is_settled);
        Ok(deleted)
    }
}
