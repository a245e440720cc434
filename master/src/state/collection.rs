//! Records of one kind, of which any can be changed without touching the others.

use std::marker::PhantomData;
use std::sync::Arc;

use saltern_common::lock;
use saltern_store::disk;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::database::{Batch, Database};
use super::{Key, PutError, Revision, SharedRevision};

/// A handle on a collection. Its methods wait for the disk, so the hub uses a
/// [`Writer`](super::Writer).
pub(crate) struct Collection<T> {
    name: &'static str,
    database: Arc<Database>,
    revision: SharedRevision,
    /// The revision that this handle last read or wrote.
    known_revision: Revision,
    /// The database's count of losses, as of then.
    known_losses: u64,
    /// The changes of writes that failed, which go along with the next one.
    unwritten: Batch,
    record: PhantomData<fn(T) -> T>,
}

pub(crate) enum Change<T> {
    Put(Key, T),
    Delete(Key),
    DeleteFamily(String),
    DeleteAll,
}

impl<T> Collection<T> {
    pub(super) fn new(
        name: &'static str,
        database: Arc<Database>,
        revision: SharedRevision,
    ) -> Self {
        let known_revision = *lock(&revision);
        Self {
            name,
            known_losses: database.losses(),
            database,
            revision,
            known_revision,
            unwritten: Batch::default(),
            record: PhantomData,
        }
    }
}

impl<T: Serialize + DeserializeOwned> Collection<T> {
    /// Returns every record, in no order. One that is damaged is left out.
    pub(crate) fn read(&mut self) -> disk::Result<Vec<T>> {
        let revision = lock(&self.revision);
        let values = self.database.read(self.name)?;
        self.known_revision = *revision;
        self.known_losses = self.database.losses();

        let records: Vec<_> =
            values.iter().filter_map(|value| rmp_serde::from_slice(value).ok()).collect();
        if let damaged @ 1.. = values.len() - records.len() {
            let path = self.database.path().display();
            log::error!("{path}: {damaged} records of the {} are damaged, and left out", self.name);
        }
        Ok(records)
    }

    /// Stores the changes, and those of earlier calls that failed. Once this succeeds, they would
    /// survive a power loss. After [`PutError::Lost`], the next must begin with
    /// [`Change::DeleteAll`].
    pub(crate) fn write(&mut self, changes: Vec<Change<T>>) -> Result<(), PutError> {
        for change in changes {
            self.add(change);
        }
        let mut revision = lock(&self.revision);
        if *revision != self.known_revision {
            return Err(PutError::Conflict(self.name));
        }
        self.known_losses = self.database.write(self.name, &self.unwritten, self.known_losses)?;
        self.unwritten = Batch::default();
        revision.0 += 1;
        self.known_revision = *revision;
        Ok(())
    }

    /// Whether a write is due though nothing has changed: one has failed, or the records are lost.
    pub(crate) fn is_behind(&self) -> bool {
        self.database.notice_removal();
        let Batch { is_whole, cleared, records } = &self.unwritten;
        let has_unwritten = *is_whole || !cleared.is_empty() || !records.is_empty();
        has_unwritten || self.known_losses != self.database.losses()
    }

    fn add(&mut self, change: Change<T>) {
        let batch = &mut self.unwritten;
        match change {
            Change::Put(key, record) => {
                let value = rmp_serde::to_vec_named(&record).expect("records always serialize");
                batch.records.insert(key, Some(value));
            }
            Change::Delete(key) => _ = batch.records.insert(key, None),
            Change::DeleteFamily(family) => {
                batch.records.retain(|key, _| key.family != family);
                batch.cleared.insert(family);
            }
            Change::DeleteAll => *batch = Batch { is_whole: true, ..Batch::default() },
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::shared::testing::live_config;
    use crate::state::{RecordKind, Store};

    const NUMBERS: RecordKind = RecordKind { name: "numbers", version: 1, if_lost: "" };

    fn put(family: &str, number: u32) -> Change<u32> {
        Change::Put(Key::new(family, number), number)
    }

    fn stored(store: &Store) -> Vec<u32> {
        let mut numbers = store.collection(NUMBERS).read().unwrap();
        numbers.sort_unstable();
        numbers
    }

    #[test]
    fn changes_apply_in_order_and_a_handle_that_has_fallen_behind_changes_nothing() {
        let (live, _root) = live_config("");
        let store = Store::new(live.running().config());
        let [mut numbers, mut behind] = [(); 2].map(|()| store.collection(NUMBERS));
        numbers.write(vec![put("a", 1), put("a", 2), put("b", 3), put("b", 4)]).unwrap();
        let delete = Change::Delete(Key::new("b", 3));
        numbers
            .write(vec![put("a", 5), Change::DeleteFamily("a".into()), put("a", 6), delete])
            .unwrap();
        assert!(matches!(behind.write(vec![put("a", 7)]), Err(PutError::Conflict("numbers"))));
        assert_eq!(stored(&store), [4, 6]);
    }

    #[test]
    fn a_failed_write_goes_along_with_the_next_and_a_removed_file_calls_for_everything() {
        let (live, _root) = live_config("");
        let store = Store::new(live.running().config());
        let path = store.database.path();
        let mut numbers = store.collection(NUMBERS);
        fs::create_dir(path).unwrap();
        assert!(matches!(numbers.write(vec![put("a", 1)]), Err(PutError::Disk(_))));
        assert!(numbers.is_behind());
        fs::remove_dir(path).unwrap();
        numbers.write(vec![put("a", 2)]).unwrap();
        assert_eq!(stored(&store), [1, 2]);

        fs::remove_file(path).unwrap();
        assert!(numbers.is_behind());
        assert!(matches!(numbers.write(vec![put("a", 3)]), Err(PutError::Lost)));
        numbers.write(vec![Change::DeleteAll, put("a", 4)]).unwrap();
        assert_eq!(stored(&store), [4]);
    }

    #[test]
    fn a_file_that_was_emptied_counts_as_damaged() {
        let (live, _root) = live_config("");
        let open = || Store::new(live.running().config());
        open().collection(NUMBERS).write(vec![put("a", 1)]).unwrap();
        let store = open();
        fs::write(store.database.path(), "").unwrap();
        assert_eq!(stored(&store), [0_u32; 0]);
        assert_eq!(store.set_aside().len(), 1);
    }

    #[test]
    fn a_damaged_file_is_set_aside_and_one_of_a_newer_version_is_left_alone() {
        let (live, _root) = live_config("");
        let store = Store::new(live.running().config());
        let path = store.database.path();
        fs::write(path, "These are no records at all.".repeat(100)).unwrap();
        assert_eq!(stored(&store), [0_u32; 0]);
        assert_eq!(store.set_aside(), [path.with_extension("damaged")]);

        rusqlite::Connection::open(path).unwrap().pragma_update(None, "user_version", 3).unwrap();
        let error = store.collection::<u32>(NUMBERS).read().unwrap_err();
        assert!(error.to_string().contains("version 3, from a newer saltern"), "{error}");
    }
}
