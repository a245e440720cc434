//! Keeps the minions' keys on this master's disk in step with those in etcd, on a thread of its
//! own.
//!
//! Stock `salt-key` only moves files, so the disk is watched, and a change there is as good as a
//! command. Workers read the disk alone, so a key that is deleted here is barred here at once.

mod bases;
mod files;
mod merge;

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use bases::Bases;
use crossbeam_channel::{Receiver, Sender};
use saltern_cluster::{Record, Records, Revision, Transaction};
use saltern_common::{MinionId, lock};
use saltern_config::Config;
use saltern_store::{KeyStore, ROTATION_REQUEST, disk};
use tokio::runtime::Handle;
use tokio::sync::mpsc;

use super::join::Joined;
use super::{Handles, LINK_TIME};
use crate::format::v1::cluster::records::{KEYS, KeyFiles, Keyring, MinionKeys, ROTATION};
use crate::keys::{KeyRotator, KeyUpdate};
use crate::shared::LiveConfig;
use crate::sys::throttle::Outage;

const LOOK_INTERVAL: Duration = Duration::from_millis(100);
/// The kernel does not tell of a write by another machine, or through a link.
const REREAD_INTERVAL: Duration = Duration::from_secs(300);
const KEYS_AT_ONCE: usize = 64;

type Changes = Vec<(MinionId, MinionKeys)>;

/// The hub's handle on the thread.
pub(super) struct KeySync {
    /// This needs no bound of its own, because it holds no more than etcd has sent.
    inputs: Sender<Input>,
    report: Arc<Report>,
}

#[derive(Default)]
struct Report {
    is_in_step: AtomicBool,
    problem: Mutex<Option<String>>,
}

enum Input {
    Record(MinionId, Option<Record>),
    /// Whether etcd answers. When it begins to, every record has been sent.
    Available(bool),
    Keyring(Keyring),
}

struct Syncer {
    live: LiveConfig,
    runtime: Handle,
    records: Records,
    rotator: Arc<Mutex<KeyRotator>>,
    key_updates: mpsc::Sender<KeyUpdate>,
    bases: Bases,
    /// What etcd has of each minion. A record that cannot be read has only a revision.
    agreed: HashMap<MinionId, (Revision, Option<MinionKeys>)>,
    watches: (files::Watches, Instant),
    /// The minions whose keys may differ between the disk and etcd.
    unsettled: BTreeSet<MinionId>,
    is_available: bool,
    keyring: Option<Keyring>,
    /// When this master got its publish key, if that was at its start, and before any comparison.
    keyed_at_start: Option<Instant>,
}

impl KeySync {
    pub(super) fn start(parts: &Handles, joined: &Joined) -> Result<Self> {
        let (inputs, waiting) = crossbeam_channel::unbounded();
        let report = Arc::<Report>::default();
        let syncer = Syncer {
            live: parts.live.clone(),
            runtime: joined.runtime.clone(),
            records: parts.peers.agreement.records.clone(),
            rotator: Arc::clone(&parts.rotator),
            key_updates: parts.key_updates.clone(),
            bases: Bases::load(&parts.store)?,
            agreed: HashMap::new(),
            watches: (files::Watches::default(), Instant::now()),
            unsettled: BTreeSet::new(),
            is_available: false,
            keyring: None,
            keyed_at_start: joined.has_new_keyring.then(Instant::now),
        };
        let own_report = Arc::clone(&report);
        let run = move || syncer.run(&waiting, &own_report);
        thread::Builder::new().name("cluster keys".into()).spawn(run)?;
        Ok(Self { inputs, report })
    }

    pub(super) fn take(&self, id: MinionId, record: Option<Record>) {
        let _ = self.inputs.send(Input::Record(id, record));
    }

    pub(super) fn set_available(&self, is_available: bool) {
        let _ = self.inputs.send(Input::Available(is_available));
    }

    pub(super) fn adopt(&self, keyring: Keyring) {
        let _ = self.inputs.send(Input::Keyring(keyring));
    }

    /// Whether the disk has been compared with etcd since the start.
    pub(super) fn is_in_step(&self) -> bool {
        self.report.is_in_step.load(Ordering::Acquire)
    }

    pub(super) fn problem(&self) -> Option<String> {
        lock(&self.report.problem).clone()
    }
}

impl Syncer {
    fn run(mut self, inputs: &Receiver<Input>, report: &Report) {
        let mut outage = Outage::default();
        loop {
            for input in inputs.recv_timeout(LOOK_INTERVAL).into_iter().chain(inputs.try_iter()) {
                self.take(input);
            }
            let running = self.live.running();
            let result = if self.is_available { self.settle(running.config()) } else { Ok(()) };
            report.is_in_step.fetch_or(self.is_available, Ordering::Release);
            // A new publish key comes after the deletions that it is for.
            let result = result.and(self.adopt_keyring());
            let describe = |error| format!("the keys are not in step with the cluster: {error:#}");
            let result = result.map_err(describe);
            *lock(&report.problem) = result.clone().err();
            if let Some(problem) = outage.begins(result) {
                log::error!("{problem}");
            }
        }
    }

    fn take(&mut self, input: Input) {
        match input {
            Input::Available(is_available) => self.is_available = is_available,
            Input::Keyring(keyring) => self.keyring = Some(keyring),
            Input::Record(id, record) => {
                match record {
                    Some(record) => {
                        let keys = record.decode().inspect_err(|error| log::error!("{error}"));
                        self.agreed.insert(id.clone(), (record.revision, keys.ok()))
                    }
                    None => self.agreed.remove(&id),
                };
                self.unsettled.insert(id);
            }
        }
    }

    fn adopt_keyring(&mut self) -> Result<()> {
        let Some(keyring) = self.keyring.take() else { return Ok(()) };
        let mut rotator = lock(&self.rotator);
        if !rotator.is_behind(&keyring) {
            return Ok(());
        }

        let stored = rotator.adopt(&keyring);
        log::info!("the publish key was rotated");
        let _ = self.key_updates.blocking_send(KeyUpdate::Rotated(rotator.keys()));
        stored
    }

    fn settle(&mut self, config: &Config) -> Result<()> {
        let keys = KeyStore::new(&config.pki_dir);
        let is_new_directory = self.bases.follow_directory(keys)?;
        if is_new_directory || self.watches.1.elapsed() >= REREAD_INTERVAL {
            self.watches = (files::Watches::default(), Instant::now());
        }
        let looked = self.watches.0.look(keys, &mut self.unsettled);
        if looked.inspect_err(|_| self.watches.0 = files::Watches::default())? {
            self.unsettled.extend(self.bases.ids().chain(self.agreed.keys()).cloned());
        }
        let (changed_here, unreadable) = self.take_from_etcd(config)?;
        let given = self.give_to_etcd(config, &changed_here);
        self.bases.save(keys)?;
        given?;
        self.pass_on_rotation_request(config)?;
        Ok(unreadable?)
    }

    /// Brings the changes in etcd to the disk, and returns the records that etcd has yet to get. A
    /// key that cannot be read holds up no other, and its error is returned beside them.
    fn take_from_etcd(&mut self, config: &Config) -> Result<(Changes, disk::Result<()>)> {
        let keys = KeyStore::new(&config.pki_dir);
        let mut unreadable = Ok(());
        let mut writes = Vec::new();
        let mut merged = Vec::new();
        for id in &self.unsettled {
            let local = match files::read(keys, id) {
                Ok(Some(local)) => local,
                other => {
                    unreadable = unreadable.and(other.map(drop));
                    continue;
                }
            };
            let files = merge::merge(&self.bases.of(id), &local, self.agreed_on(id));
            if files != local {
                writes.push((id.clone(), local, files.clone()));
            }
            merged.push((id.clone(), files));
        }
        // A key that is absent from another directory than was thought has not been deleted.
        anyhow::ensure!(!self.bases.follow_directory(keys)?, "their directory has been replaced");
        let revokes = |(_, before, after): &(_, KeyFiles, KeyFiles)| {
            // In open mode, anyone who asks is given the next key too.
            let is_replaced_openly = config.open_mode && after.accepted.is_some();
            before.accepted.is_some() && before.accepted != after.accepted && !is_replaced_openly
        };
        if config.rotate_aes_key && writes.iter().any(revokes) && self.may_have_given_key_out() {
            KeyStore::request_rotation(&config.cachedir)?;
        }
        files::write(config, &writes)?;
        self.keyed_at_start = None;

        let mut changed_here = Vec::new();
        for (id, files) in merged {
            let base = self.bases.of(&id);
            let agreed = self.agreed_on(&id).filter(|agreed| !merge::is_outdated(agreed, &base));
            let agreed = agreed.cloned();
            if let Some(agreed) = &agreed {
                self.bases.set(&id, agreed);
            }
            let base = self.bases.of(&id);
            if files == base.files && (agreed.is_some() || base.version == 0) {
                self.unsettled.remove(&id);
            } else if files == base.files {
                changed_here.push((id, base));
            } else {
                changed_here.push((id, merge::successor(&base, files)));
            }
        }
        Ok((changed_here, unreadable))
    }

    /// Whether a minion can have had the cluster's present publish key from this master. No master
    /// serves before its first comparison, or before it has waited for its links.
    fn may_have_given_key_out(&self) -> bool {
        let is_behind = self.keyring.as_ref().is_some_and(|new| lock(&self.rotator).is_behind(new));
        !is_behind && self.keyed_at_start.is_none_or(|start| start.elapsed() >= LINK_TIME)
    }

    fn agreed_on(&self, id: &MinionId) -> Option<&MinionKeys> {
        self.agreed.get(id)?.1.as_ref()
    }

    /// A record that another master has changed meanwhile stays unsettled, and is merged again.
    fn give_to_etcd(&mut self, config: &Config, changes: &[(MinionId, MinionKeys)]) -> Result<()> {
        for lot in changes.chunks(KEYS_AT_ONCE) {
            if !self.commit(config, lot)? && lot.len() > 1 {
                for one in lot.chunks(1) {
                    self.commit(config, one)?;
                }
            }
        }
        Ok(())
    }

    fn commit(&mut self, config: &Config, changes: &[(MinionId, MinionKeys)]) -> Result<bool> {
        let mut transaction = Transaction::default();
        let mut is_leaked = false;
        for (id, keys) in changes {
            let name = format!("{KEYS}{id}");
            let revision = self.agreed.get(id).map_or(0, |(revision, _)| *revision);
            transaction.if_at(&name, revision).put(&name, keys);
            // In open mode, anyone who asks is given the next key too.
            let is_replaced_openly = config.open_mode && keys.files.accepted.is_some();
            is_leaked |= keys.revocations > self.bases.of(id).revocations && !is_replaced_openly;
        }
        if is_leaked && config.rotate_aes_key {
            transaction.put(ROTATION, &true);
        }
        let Some(revision) = self.runtime.block_on(self.records.commit(&transaction))? else {
            return Ok(false);
        };
        for (id, keys) in changes {
            self.bases.set(id, keys);
            self.agreed.insert(id.clone(), (revision, Some(keys.clone())));
            self.unsettled.remove(id);
        }
        Ok(true)
    }

    fn pass_on_rotation_request(&self, config: &Config) -> Result<()> {
        let request = config.cachedir.join(ROTATION_REQUEST);
        if request.exists() {
            self.runtime
                .block_on(self.records.commit(Transaction::default().put(ROTATION, &true)))?;
            disk::remove(&request)?;
        }
        Ok(())
    }
}
