//! Each minion's keys, as they were when this master's disk and etcd last agreed on them. Against
//! these, a change on either side can be told from one on the other.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;

use anyhow::Result;
use saltern_common::MinionId;
use saltern_store::KeyStore;

use super::files;
use crate::format::v1::cluster::AgreedKey;
use crate::format::v1::cluster::records::MinionKeys;
use crate::format::v1::keyring::Directory;
use crate::state::{Change, Collection, Key, PutError, RecordKind, Store};

const RECORDS: RecordKind = RecordKind { name: "agreed keys", version: 1, if_lost: "" };

pub(super) struct Bases {
    keys: HashMap<MinionId, MinionKeys>,
    directory: Option<Directory>,
    records: Collection<AgreedKey>,
    unsaved: BTreeSet<MinionId>,
    /// Whether the next save replaces all records.
    rewrites: bool,
}

impl Bases {
    pub(super) fn load(store: &Store) -> Result<Self> {
        let mut bases = Self {
            keys: HashMap::new(),
            directory: None,
            records: store.collection(RECORDS),
            unsaved: BTreeSet::new(),
            rewrites: false,
        };
        for record in bases.records.read()? {
            match record {
                AgreedKey::Minion(id, keys) => _ = bases.keys.insert(id, keys),
                AgreedKey::Directory(directory) => bases.directory = Some(directory),
            }
        }
        Ok(bases)
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = &MinionId> {
        self.keys.keys()
    }

    pub(super) fn of(&self, id: &MinionId) -> MinionKeys {
        self.keys.get(id).cloned().unwrap_or_default()
    }

    pub(super) fn set(&mut self, id: &MinionId, keys: &MinionKeys) {
        if self.keys.get(id) != Some(keys) {
            self.keys.insert(id.clone(), keys.clone());
            self.unsaved.insert(id.clone());
        }
    }

    /// A directory that has taken the place of another, empty or from a backup, shows no operator's
    /// changes. So it is compared with nothing, and is filled from etcd. Returns whether it is new.
    pub(super) fn follow_directory(&mut self, keys: KeyStore<'_>) -> Result<bool> {
        let found = keys.accepted_dir()?;
        let directory = Some(Directory { inode: found.ino(), created: found.created().ok() });
        let is_new = self.directory != directory;
        if is_new {
            self.directory = directory;
            self.keys.clear();
            self.rewrites = true;
        }
        Ok(is_new)
    }

    pub(super) fn save(&mut self, keys: KeyStore<'_>) -> Result<()> {
        if self.unsaved.is_empty() && !self.rewrites && !self.records.is_behind() {
            return Ok(());
        }
        files::flush(keys, &self.unsaved)?;
        let mut changes = Vec::new();
        if std::mem::take(&mut self.rewrites) {
            changes.push(Change::DeleteAll);
            let directory = self.directory.map(AgreedKey::Directory);
            changes.extend(directory.map(|record| Change::Put(Key::new("directory", ""), record)));
            self.unsaved = self.keys.keys().cloned().collect();
        }
        for id in std::mem::take(&mut self.unsaved) {
            changes
                .push(Change::Put(Key::new("", &id), AgreedKey::Minion(id.clone(), self.of(&id))));
        }
        let written = self.records.write(changes);
        self.rewrites = matches!(written, Err(PutError::Lost));
        Ok(written?)
    }
}
