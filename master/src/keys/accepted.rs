//! Looks at the accepted keys that may have changed, and at no others.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use saltern_common::MinionId;
use saltern_store::{KeyChanges, KeyState, KeyStore, KeyWatch, disk};

use super::holders::Holders;
use super::keyring::DirectoryId;
use super::sighting::Sighting;

/// A key that is incomplete, and no older than this, is still being written.
const WRITING_TIME: Duration = Duration::from_secs(2);
/// The kernel does not tell of a write by another machine, or through a link.
const REREAD_INTERVAL: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct AcceptedKeys {
    watch: KeyWatch,
    all_read: Option<Instant>,
    /// The keys that were being written, and must be read again.
    unfinished: BTreeSet<MinionId>,
}

pub(super) struct Sightings {
    pub(super) directory: DirectoryId,
    pub(super) keys: Vec<(MinionId, Sighting)>,
}

impl AcceptedKeys {
    /// A missing directory is an error, and changes nothing.
    pub(super) fn look(
        &mut self,
        keys: KeyStore<'_>,
        holders: &Holders,
    ) -> disk::Result<Sightings> {
        if self.all_read.is_some_and(|at| at.elapsed() >= REREAD_INTERVAL) {
            *self = Self::default();
        }
        self.try_look(keys, holders).inspect_err(|_| *self = Self::default())
    }

    fn try_look(&mut self, keys: KeyStore<'_>, holders: &Holders) -> disk::Result<Sightings> {
        let directory = directory_of(keys)?;
        let mut ids = std::mem::take(&mut self.unfinished);
        match self.watch.changes(keys)? {
            KeyChanges::These(touched) => ids.extend(touched),
            KeyChanges::Unlisted(touched) => {
                let listed = BTreeSet::from_iter(keys.accepted()?);
                let known: BTreeSet<_> = holders.present().cloned().collect();
                ids.extend(touched);
                ids.extend(listed.symmetric_difference(&known).cloned());
            }
            KeyChanges::Unknown => {
                self.all_read = Some(Instant::now());
                ids.extend(keys.accepted()?);
                ids.extend(holders.present().cloned());
            }
        }

        let mut sightings = Vec::new();
        for id in ids {
            let sighting = self.sight(keys, &id)?;
            sightings.push((id, sighting));
        }
        // A key that is absent from another directory than was thought may not have been deleted.
        if directory_of(keys)? != directory {
            return Err(disk::Error::other(&keys.dir(KeyState::Accepted), "it has been replaced"));
        }
        Ok(Sightings { directory, keys: sightings })
    }

    fn sight(&mut self, keys: KeyStore<'_>, id: &MinionId) -> disk::Result<Sighting> {
        if keys.is_draft(KeyState::Accepted, id) {
            self.unfinished.insert(id.clone());
            return Ok(Sighting::Absent);
        }
        let Ok(Some(pem)) = keys.read(KeyState::Accepted, id) else {
            let is_there = keys.is_accepted(id)?;
            return Ok(if is_there { Sighting::Present(None) } else { Sighting::Absent });
        };
        let is_fresh = || {
            let file = fs::metadata(keys.dir(KeyState::Accepted).join(id.as_str()));
            let age = file.and_then(|file| file.modified()).ok()?.elapsed().ok()?;
            Some(age <= WRITING_TIME)
        };
        if !pem.ends_with("KEY-----") && is_fresh() == Some(true) {
            self.unfinished.insert(id.clone());
            return Ok(Sighting::Present(None));
        }
        Ok(Sighting::Present(Some(KeyStore::digest(&pem))))
    }
}

fn directory_of(keys: KeyStore<'_>) -> disk::Result<DirectoryId> {
    let metadata = keys.accepted_dir()?;
    Ok(DirectoryId { inode: metadata.ino(), created: metadata.created().ok() })
}
