//! The records that the master keeps across restarts.
//!
//! Whatever grows with the fleet is a [`Collection`] of small records in one [`database`], so that
//! a change costs its own size. The keyring is a single [`Record`], in a [`file`] of its own.
//!
//! Both have a [`Revision`], and a write names the revision that it replaces. So a writer that has
//! fallen behind cannot undo the work of another.

mod collection;
mod database;
mod file;
mod key;
mod writer;

use std::collections::HashMap;
use std::marker::PhantomData;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use saltern_common::lock;
use saltern_config::Config;
use saltern_store::disk;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) use collection::{Change, Collection};
use database::Database;
pub(crate) use key::Key;
pub(crate) use writer::{Found, Stored, Writer};

use crate::sys::dirs::private_dir;

const COPY_PREFIX: &str = "state-copy.";
const COPY_LIFETIME: Duration = Duration::from_secs(60);

/// The records of one master.
#[derive(Clone)]
pub(crate) struct Store {
    dir: PathBuf,
    revisions: Arc<Mutex<HashMap<&'static str, SharedRevision>>>,
    database: Arc<Database>,
}

/// Describes a record in a file, or the collection that has taken the place of that file.
#[derive(Clone, Copy)]
pub(crate) struct RecordKind {
    pub(crate) name: &'static str,
    /// The version of the file's format.
    pub(crate) version: u64,
    /// What the operator is told to expect if the record is found damaged.
    pub(crate) if_lost: &'static str,
}

/// Counts the writes to a record. The lock on `cachedir` keeps other processes from writing, so
/// the count lives in memory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Revision(u64);

/// Every handle on a record shares this, and holds the lock while it reads or writes.
type SharedRevision = Arc<Mutex<Revision>>;

/// A handle on one record. Its methods wait for the disk.
pub(crate) struct Record<T> {
    kind: RecordKind,
    path: PathBuf,
    revision: SharedRevision,
    value: PhantomData<fn(T) -> T>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum PutError {
    #[error("{0} was changed by another writer")]
    Conflict(&'static str),
    #[error("the earlier records have been lost, so all must be written again")]
    Lost,
    #[error(transparent)]
    Disk(#[from] disk::Error),
}

impl Store {
    pub(crate) fn new(config: &Config) -> Self {
        let dir = private_dir(&config.cachedir);
        Self { database: Arc::new(Database::new(&dir)), dir, revisions: Arc::default() }
    }

    pub(crate) fn collection<T>(&self, kind: RecordKind) -> Collection<T> {
        Collection::new(kind.name, Arc::clone(&self.database), self.revision_of(kind))
    }

    fn revision_of(&self, kind: RecordKind) -> SharedRevision {
        Arc::clone(lock(&self.revisions).entry(kind.name).or_default())
    }

    fn path_of(&self, kind: RecordKind) -> PathBuf {
        self.dir.join(kind.name).with_extension("json")
    }

    pub(crate) fn record<T>(&self, kind: RecordKind) -> Record<T> {
        Record {
            kind,
            path: self.path_of(kind),
            revision: self.revision_of(kind),
            value: PhantomData,
        }
    }

    /// Writes the records as they are at one moment to a file of their own, and returns its path.
    pub(crate) fn copy_database(&self) -> anyhow::Result<PathBuf> {
        // A backup that was interrupted may have left its copy behind.
        for name in disk::list(&self.dir)?.iter().filter(|name| name.starts_with(COPY_PREFIX)) {
            let path = self.dir.join(name);
            let written = path.metadata().and_then(|file| file.modified());
            if written.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > COPY_LIFETIME)) {
                disk::remove(&path)?;
            }
        }
        let file = tempfile::Builder::new().prefix(COPY_PREFIX).tempfile_in(&self.dir)?;
        self.database.copy_to(file.path())?;
        Ok(file.into_temp_path().keep()?)
    }

    /// The files that were found damaged, and that nobody has removed yet.
    pub(crate) fn set_aside(&self) -> Vec<PathBuf> {
        file::set_aside(&self.dir)
    }
}

impl<T: Serialize + DeserializeOwned> Record<T> {
    pub(crate) fn revision(&self) -> Revision {
        *lock(&self.revision)
    }

    /// A record that is damaged is set aside, and then counts as missing.
    pub(crate) fn get(&self) -> anyhow::Result<(Option<T>, Revision)> {
        let revision = lock(&self.revision);
        Ok((file::read(&self.path, self.kind)?, *revision))
    }

    /// Returns how long ago the record was written, or zero if that is not known.
    pub(crate) fn age(&self) -> Duration {
        let written = self.path.metadata().and_then(|file| file.modified()).ok();
        written.and_then(|written| written.elapsed().ok()).unwrap_or_default()
    }

    /// Returns the value if it can be read, and changes nothing if it cannot.
    pub(crate) fn peek(&self) -> Option<T> {
        serde_json::from_slice(&std::fs::read(&self.path).ok()?).ok()
    }

    /// Stores `value` if the record is still at `expected`. Once this returns the new revision,
    /// the value would survive a power loss.
    pub(crate) fn put_if(&self, expected: Revision, value: &T) -> Result<Revision, PutError> {
        let mut revision = lock(&self.revision);
        if *revision != expected {
            return Err(PutError::Conflict(self.kind.name));
        }
        file::write(&self.path, self.kind.version, value)?;
        revision.0 += 1;
        Ok(*revision)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::shared::testing::live_config;

    type Counts = BTreeMap<String, u64>;

    const COUNTS: RecordKind = RecordKind { name: "counts", version: 1, if_lost: "" };

    fn counts(count: u64) -> Counts {
        [("count".into(), count)].into()
    }

    #[test]
    fn a_writer_that_has_fallen_behind_changes_nothing() {
        let (live, _root) = live_config("");
        let store = Store::new(live.running().config());
        let first = store.record::<Counts>(COUNTS);
        let second = store.record::<Counts>(COUNTS);
        let (missing, start) = first.get().unwrap();
        assert_eq!(missing, None);

        let next = second.put_if(start, &counts(1)).unwrap();
        assert!(matches!(first.put_if(start, &counts(2)), Err(PutError::Conflict("counts"))));
        let (stored, revision) = first.get().unwrap();
        assert_eq!((stored.unwrap()["count"], revision), (1, next));
    }

    #[test]
    fn a_failed_write_can_be_tried_again_at_the_same_revision() {
        let (live, _root) = live_config("");
        let record = Store::new(live.running().config()).record::<Counts>(COUNTS);
        let start = record.revision();
        std::fs::create_dir(&record.path).unwrap();
        assert!(matches!(record.put_if(start, &counts(1)), Err(PutError::Disk(_))));

        std::fs::remove_dir(&record.path).unwrap();
        assert_ne!(record.put_if(start, &counts(1)).unwrap(), start);
    }
}
