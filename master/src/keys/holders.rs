//! The minions that may know the publish key. When one of them goes, the key must go too.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_store::disk;

use super::NoticedKey;
use super::sighting::Sighting;
use crate::format::{v1, v2};
use crate::state::{Change, Collection, Key, PutError, RecordKind, Store};

const RECORDS: RecordKind = RecordKind { name: "holders", version: 1, if_lost: "" };
/// How long a member is remembered whose key went with its whole directory.
const RESTORE_TIME: Duration = Duration::from_secs(3600);

pub(super) struct Holders {
    /// The digest of each holder's own key, so that another key under the same id is noticed.
    digests: BTreeMap<MinionId, Option<String>>,
    /// When each minion went missing whose key was in an earlier directory, and may be restored.
    missing: BTreeMap<MinionId, Timestamp>,
    records: Collection<v2::Holder>,
    unsaved: BTreeSet<MinionId>,
    /// Whether the next save replaces all records.
    rewrites: bool,
}

/// What a look at the keys has shown.
#[derive(Default)]
pub(super) struct Findings {
    /// What the members must be told.
    pub(super) changes: Vec<(MinionId, NoticedKey)>,
    pub(super) is_any_gone: bool,
    pub(super) is_any_replaced: bool,
}

impl Holders {
    pub(super) fn load(store: &Store) -> disk::Result<Self> {
        let mut holders = Self::none(store);
        for v2::Holder { id, digest, missing_since } in holders.records.read()? {
            match missing_since {
                Some(since) => _ = holders.missing.insert(id, since),
                None => _ = holders.digests.insert(id, digest),
            }
        }
        Ok(holders)
    }

    /// Takes the holders from a keyring that lists them, in place of any that are stored.
    pub(super) fn listed_in(ring: &v1::keyring::Keyring, store: &Store) -> Self {
        let with_digest = |id: &MinionId| (id.clone(), ring.digests.get(id).cloned());
        let digests = ring.holders.iter().map(with_digest).collect();
        Self { digests, missing: ring.missing.clone(), rewrites: true, ..Self::none(store) }
    }

    fn none(store: &Store) -> Self {
        Self {
            digests: BTreeMap::new(),
            missing: BTreeMap::new(),
            records: store.collection(RECORDS),
            unsaved: BTreeSet::new(),
            rewrites: false,
        }
    }

    pub(super) fn list_in(&self, ring: &mut v1::keyring::Keyring) {
        let known =
            |(id, digest): (&MinionId, &Option<String>)| Some((id.clone(), digest.clone()?));
        ring.holders = self.present().cloned().collect();
        ring.digests = self.digests.iter().filter_map(known).collect();
        ring.missing = self.missing.clone();
        ring.has_stored_holders = false;
    }

    pub(super) fn is_empty(&self) -> bool {
        self.digests.is_empty()
    }

    pub(super) fn present(&self) -> impl Iterator<Item = &MinionId> {
        self.digests.keys()
    }

    /// Returns the holders and the missing, each with the digest of its key if that is known.
    pub(super) fn all(&self) -> BTreeMap<MinionId, Option<String>> {
        let mut all = self.digests.clone();
        all.extend(self.missing.keys().map(|id| (id.clone(), None)));
        all
    }

    /// A key that is absent from a directory that `is_new` has gone missing, and is not deleted.
    pub(super) fn take_up(
        &mut self,
        sightings: Vec<(MinionId, Sighting)>,
        is_new: bool,
        now: Timestamp,
    ) -> Findings {
        let mut findings = Findings::default();
        for (id, sighting) in sightings {
            match sighting {
                Sighting::Present(digest) => self.note_present(id, digest, &mut findings),
                Sighting::Absent if self.digests.remove(&id).is_none() => {}
                Sighting::Absent => {
                    findings.is_any_gone = true;
                    self.unsaved.insert(id.clone());
                    if is_new {
                        self.missing.insert(id, now);
                    } else {
                        findings.changes.push((id, NoticedKey::Deleted));
                    }
                }
            }
        }
        for (id, _) in self.missing.extract_if(.., |_, since| now >= *since + RESTORE_TIME) {
            self.unsaved.insert(id.clone());
            findings.changes.push((id, NoticedKey::Deleted));
        }
        findings
    }

    fn note_present(&mut self, id: MinionId, digest: Option<String>, findings: &mut Findings) {
        let before = self.digests.get(&id);
        if before.is_some_and(|before| digest.is_none() || *before == digest) {
            return;
        }
        findings.is_any_replaced |= before.is_some_and(Option::is_some);
        if let Some(digest) = &digest {
            findings.changes.push((id.clone(), NoticedKey::Accepted(digest.clone())));
        }
        self.missing.remove(&id);
        self.unsaved.insert(id.clone());
        self.digests.insert(id, digest);
    }

    pub(super) fn save(&mut self) -> Result<(), PutError> {
        match self.write() {
            Err(PutError::Lost) => {
                self.rewrites = true;
                self.write()
            }
            written => written,
        }
    }

    fn write(&mut self) -> Result<(), PutError> {
        let mut changes = Vec::new();
        if std::mem::take(&mut self.rewrites) {
            changes.push(Change::DeleteAll);
            self.unsaved = self.all().into_keys().collect();
        }
        for id in std::mem::take(&mut self.unsaved) {
            let key = Key::new("", &id);
            changes.push(match (self.digests.get(&id), self.missing.get(&id).copied()) {
                (None, None) => Change::Delete(key),
                (digest, missing_since) => Change::Put(
                    key,
                    v2::Holder { digest: digest.cloned().flatten(), id, missing_since },
                ),
            });
        }
        if changes.is_empty() && !self.records.is_behind() {
            return Ok(());
        }
        self.records.write(changes)
    }
}
