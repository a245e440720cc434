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

use super::accepted::AcceptedKeys;
use super::holders::Holders;
use super::keyring::{self, Keyring};
use super::{Deletions, NoticedKey, Serials, is_key_old};
use crate::format::v1;
use crate::format::v1::cluster::records;
use crate::state::{PutError, Record, Revision, Store};

/// Serials are reserved ahead, so publishing never waits for a disk. Minions do not mind the gaps.
const SERIAL_BLOCK: u64 = 1 << 32;
/// No master restarts within this many microseconds.
const SHARED_SLACK: u64 = 100_000;
/// An upgrade goes ahead within this time, or not at all.
const UPGRADE_TIME: Duration = Duration::from_secs(30);
/// The hub takes many messages in one turn, so each holds only this many changes of keys.
const CHANGES_AT_ONCE: usize = 16;

/// What the rotator tells the hub.
pub(crate) enum KeyUpdate {
    MinionKeys(Vec<(MinionId, NoticedKey)>),
    Rotated(Keys),
}

/// Its methods wait for the disk. A change takes effect even if it cannot be stored, so that a full
/// disk leaves no deleted minion with the key.
pub(crate) struct KeyRotator {
    ring: Keyring,
    record: Record<v1::keyring::Keyring>,
    revision: Revision,
    master_pem: Secret,
    serials: Serials,
    /// The deletions that the next rotation is for.
    deletions: Option<Deletions>,
    accepted: AcceptedKeys,
    holders: Holders,
    is_ring_unsaved: bool,
    /// Whether the keyring's file is to list the holders, because `state.db` lacks them.
    lists_holders: bool,
    /// When the latest upgrade was asked for.
    upgrade_asked: Option<Instant>,
    /// Whether the keyring is a cluster's, which this master does not rotate by itself.
    is_shared: bool,
}

impl KeyRotator {
    /// Opens the stored keyring, or makes one.
    pub(crate) fn open(config: &Config, store: &Store, master_pem: Secret) -> Result<Self> {
        let record = store.record::<v1::keyring::Keyring>(keyring::RECORD);
        let (stored, _) = record.get()?;
        let mut ring = match &stored {
            Some(stored) => stored.into(),
            None => Keyring::generate()?,
        };
        // Time keeps serials rising across starts that could not store their reservations.
        let age = if stored.is_some() { record.age().as_micros() as u64 } else { 0 };
        let serials = Serials::after(ring.serials_reserved.saturating_add(age));
        let listing = stored.filter(|ring| !ring.holders.is_empty() || !ring.missing.is_empty());
        let holders = match &listing {
            Some(listing) => Holders::listed_in(listing, store),
            None => Holders::load(store)?,
        };
        // Without the records, nobody can say whether a key was deleted meanwhile.
        ring.rotation_owed |= ring.has_holders && holders.is_empty() && config.rotate_aes_key;
        let mut rotator = Self::new(store, ring, holders, master_pem, serials);
        rotator.lists_holders = listing.is_some();

        // Keys may have been deleted while no master ran, or under salt-master.
        rotator.notice_changes(config, |_| {})?;
        if config.saltern.cluster.is_some() {
            rotator.share(config)?;
        } else if rotator.ring.rotation_owed || is_key_old(config, rotator.ring.rotated_at) {
            rotator.rotate()?;
        }
        rotator.reserve_serials();
        match rotator.save_ring() {
            Err(PutError::Disk(error)) if error.is_full() => {}
            saved => saved?,
        }
        // If the holders cannot be stored now, `watch` keeps trying, and reports the error.
        let _ = rotator.save();
        Ok(rotator)
    }

    /// In a cluster it is the leader that rotates, so what this master owes becomes a request.
    fn share(&mut self, config: &Config) -> Result<()> {
        if std::mem::take(&mut self.ring.rotation_owed) {
            KeyStore::request_rotation(&config.cachedir)?;
        }
        self.deletions = None;
        self.is_shared = true;
        Ok(())
    }

    pub(crate) fn shared_ring(&self) -> records::Keyring {
        self.ring.shared()
    }

    pub(crate) fn is_behind(&self, shared: &records::Keyring) -> bool {
        let own = self.ring.shared();
        let is_other = !own.publish_key.is(shared.publish_key.expose().as_bytes());
        shared.epoch >= own.epoch && is_other
    }

    /// Takes the cluster's keyring in place of this master's.
    pub(crate) fn adopt(&mut self, shared: &records::Keyring) -> Result<()> {
        self.ring.adopt(shared);
        self.is_ring_unsaved = true;
        Ok(self.save_ring()?)
    }

    /// This touches no disk, so an upgrade keeps the keys that are in use, whatever is stored.
    pub(crate) fn unpack(
        config: &Config,
        store: &Store,
        v1::Keys(ring, master_pem): v1::Keys,
        serial: u64,
    ) -> Self {
        let holders = Holders::listed_in(&ring, store);
        let rotator = Self::new(store, (&ring).into(), holders, master_pem, Serials::after(serial));
        Self { lists_holders: true, is_shared: config.saltern.cluster.is_some(), ..rotator }
    }

    fn new(
        store: &Store,
        ring: Keyring,
        holders: Holders,
        master_pem: Secret,
        serials: Serials,
    ) -> Self {
        let record = store.record(keyring::RECORD);
        Self {
            deletions: ring.rotation_owed.then(|| Deletions::after(None, Instant::now())),
            ring,
            revision: record.revision(),
            record,
            master_pem,
            serials,
            accepted: AcceptedKeys::default(),
            holders,
            is_ring_unsaved: false,
            lists_holders: false,
            upgrade_asked: None,
            is_shared: false,
        }
    }

    /// The next binary may be of a release that looks for the holders in the keyring's file alone.
    pub(crate) fn prepare_upgrade(&mut self) {
        self.upgrade_asked = Some(Instant::now());
        self.lists_holders = true;
        self.is_ring_unsaved = true;
        // A full disk must not stop an upgrade, and `watch` reports the error.
        let _ = self.save_ring();
    }

    pub(crate) fn pack(&self) -> v1::Keys {
        let mut ring = self.ring.clone().into();
        self.holders.list_in(&mut ring);
        v1::Keys(ring, self.master_pem.clone())
    }

    pub(crate) fn keys(&self) -> Keys {
        self.ring.keys(self.master_pem.clone())
    }

    pub(crate) fn serials(&self) -> &Serials {
        &self.serials
    }

    /// The minions whose records are to be kept, each with the digest of its key if that is known.
    pub(crate) fn accepted(&self) -> BTreeMap<MinionId, Option<String>> {
        self.holders.all()
    }

    /// Takes up changes to the minions' keys, keeps serials in reserve, and stores what is unsaved.
    pub(crate) fn watch(&mut self, config: &Config, hub: &mpsc::Sender<KeyUpdate>) -> Result<()> {
        let tell_hub = |changes| {
            let _ = hub.blocking_send(KeyUpdate::MinionKeys(changes));
        };
        // A directory that cannot be read must not hold up the serials.
        let noticed = self.notice_changes(config, tell_hub);
        if self.is_reserve_low() {
            self.reserve_serials();
        }
        self.save()?;
        noticed
    }

    pub(crate) fn rotate_if_due(
        &mut self,
        config: &Config,
        hub: &mpsc::Sender<KeyUpdate>,
    ) -> Result<()> {
        let is_owed = self.deletions.as_ref().is_some_and(Deletions::is_due);
        if !is_owed && !is_key_old(config, self.ring.rotated_at) {
            return Ok(());
        }
        self.rotate()?;
        let saved = self.save();
        let _ = hub.blocking_send(KeyUpdate::Rotated(self.keys()));
        Ok(saved?)
    }

    fn rotate(&mut self) -> Result<()> {
        self.ring = self.ring.rotated()?;
        self.is_ring_unsaved = true;
        self.deletions = None;
        log::info!("the publish key was rotated");
        Ok(())
    }

    /// A cluster's serials go with the clock, as do those of a start. A reserve on top of that
    /// would put each master that restarts ahead of the others.
    fn is_reserve_low(&self) -> bool {
        if self.is_shared {
            let at_a_start = self.ring.serials_reserved + self.record.age().as_micros() as u64;
            self.serials.latest() > at_a_start + SHARED_SLACK
        } else {
            self.serials.latest() + SERIAL_BLOCK / 2 > self.ring.serials_reserved
        }
    }

    fn reserve_serials(&mut self) {
        let reserve = if self.is_shared { 0 } else { SERIAL_BLOCK };
        self.ring.serials_reserved = self.serials.latest() + reserve;
        self.is_ring_unsaved = true;
    }

    /// The keyring goes first. A crash in between then leaves a deleted holder on record, which
    /// costs a second rotation, and never loses one that is owed.
    fn save(&mut self) -> Result<(), PutError> {
        self.save_ring()?;
        self.holders.save()?;
        let may_upgrade = self.upgrade_asked.is_some_and(|asked| asked.elapsed() < UPGRADE_TIME);
        if self.lists_holders && !may_upgrade {
            self.lists_holders = false;
            self.is_ring_unsaved = true;
            self.save_ring()?;
        }
        Ok(())
    }

    fn save_ring(&mut self) -> Result<(), PutError> {
        if self.is_ring_unsaved {
            if self.is_shared {
                self.reserve_serials();
            }
            let ring = if self.lists_holders { self.pack().0 } else { self.ring.clone().into() };
            self.revision = self.record.put_if(self.revision, &ring)?;
            self.is_ring_unsaved = false;
        }
        Ok(())
    }

    /// A key that was removed or replaced by hand counts as much as one deleted by `salt-key`.
    fn notice_changes(
        &mut self,
        config: &Config,
        tell: impl Fn(Vec<(MinionId, NoticedKey)>),
    ) -> Result<()> {
        let request = config.cachedir.join(ROTATION_REQUEST);
        let is_requested = request.exists();
        let seen = self.accepted.look(KeyStore::new(&config.pki_dir), &self.holders)?;
        let is_new_directory = self.ring.directory != Some(seen.directory);
        let findings = self.holders.take_up(seen.keys, is_new_directory, Timestamp::now());
        for changes in findings.changes.chunks(CHANGES_AT_ONCE) {
            tell(changes.to_vec());
        }

        let has_holders = !self.holders.is_empty();
        self.is_ring_unsaved |= is_new_directory || has_holders != self.ring.has_holders;
        self.is_ring_unsaved |= self.lists_holders && !findings.changes.is_empty();
        self.ring.directory = Some(seen.directory);
        self.ring.has_holders = has_holders;

        // In open mode, anyone who asks is given the next key too.
        let is_leaked = findings.is_any_gone || (findings.is_any_replaced && !config.open_mode);
        if !self.is_shared && (is_requested || (config.rotate_aes_key && is_leaked)) {
            self.owe_rotation();
            // If that cannot be stored now, the next save will try again, and report the error.
            let _ = self.save_ring();
            disk::remove(&request)?;
        }
        Ok(())
    }

    fn owe_rotation(&mut self) {
        self.deletions = Some(Deletions::after(self.deletions.take(), Instant::now()));
        self.is_ring_unsaved |= !self.ring.rotation_owed;
        self.ring.rotation_owed = true;
    }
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
        let first_key = first.keys().publish_key;
        drop(first);

        let second = open();
        assert_eq!(second.keys().publish_key.expose(), first_key.expose());
        assert!(second.serials().next() > last_serial);
    }

    #[test]
    fn the_file_lists_the_holders_only_when_an_upgrade_may_lead_to_an_older_release() {
        let (live, _root) = live_config("");
        let running = live.running();
        let config = running.config();
        let web = MinionId::parse("web").unwrap();
        let keys = KeyStore::new(&config.pki_dir);
        keys.add(saltern_store::KeyState::Accepted, &web, "KEY-----").unwrap();
        let mut rotator =
            KeyRotator::open(config, &Store::new(config), Secret::new("pem")).unwrap();
        assert!(rotator.record.peek().unwrap().holders.is_empty());

        rotator.prepare_upgrade();
        rotator.save().unwrap();
        assert_eq!(rotator.record.peek().unwrap().holders, [web].into());
    }

    #[test]
    fn a_start_that_has_lost_the_holders_rotates() {
        let (live, _root) = live_config("");
        let running = live.running();
        let config = running.config();
        let keys = KeyStore::new(&config.pki_dir);
        keys.add(saltern_store::KeyState::Accepted, &MinionId::parse("web").unwrap(), "KEY-----")
            .unwrap();
        let epoch_of_a_start = || {
            KeyRotator::open(config, &Store::new(config), Secret::new("pem")).unwrap().keys().epoch
        };
        assert_eq!([epoch_of_a_start(), epoch_of_a_start()], [1, 1]);
        std::fs::remove_file(config.cachedir.join("saltern/state.db")).unwrap();
        assert_eq!([epoch_of_a_start(), epoch_of_a_start()], [2, 2]);
    }
}
