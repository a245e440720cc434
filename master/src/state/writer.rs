//! Keeps a [`Collection`] up to date from the hub's thread, which must never wait for a disk.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use anyhow::Result;
use saltern_common::lock;
use saltern_store::disk;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Change, Collection, PutError, RecordKind, Store, file};
use crate::sys::disk_threads::DiskThreads;

/// A part of the master that notes which of its records have changed.
pub(crate) trait Stored {
    type Record;

    /// Notes every record as changed.
    fn mark_all_changed(&self);

    /// Adds a slice of the noted changes to `changes`, and returns whether there may be more.
    fn take_changes(&self, changes: &mut Vec<Change<Self::Record>>) -> bool;
}

pub(crate) struct Writer<T> {
    kind: RecordKind,
    /// Only the holder of the thread locks this, so the hub never waits for it.
    collection: Arc<Mutex<Collection<T>>>,
    /// There is one thread, so that an older value never lands on a newer one.
    thread: DiskThreads,
    /// The changes that have been taken so far. They are kept here, as a save may be cancelled.
    taken: RefCell<Vec<Change<T>>>,
    /// Whether the next save replaces all records.
    rewrites: Cell<bool>,
    /// Where version 1 had these records. Only a release of that version writes there, so the file
    /// is newer than the collection for as long as it exists.
    old_file: PathBuf,
}

/// What a start has found on the disk.
pub(crate) enum Found<File, T> {
    OldFile(File),
    Records(Vec<T>),
}

impl<T: Serialize + DeserializeOwned + Send + 'static> Writer<T> {
    pub(crate) fn new(store: &Store, kind: RecordKind) -> Self {
        Self {
            kind,
            collection: Arc::new(store.collection(kind).into()),
            thread: DiskThreads::new(1),
            taken: RefCell::default(),
            rewrites: Cell::new(false),
            old_file: store.path_of(kind),
        }
    }

    /// Waits for the disk, so it is only for the start, before any minion is served.
    pub(crate) fn load<File: DeserializeOwned>(&self) -> Result<Found<File, T>> {
        if let Some(old) = file::read(&self.old_file, self.kind)? {
            self.rewrite();
            return Ok(Found::OldFile(old));
        }
        Ok(Found::Records(lock(&self.collection).read()?))
    }

    /// Makes the next save replace all records, and then remove the file of version 1.
    pub(crate) fn rewrite(&self) {
        self.rewrites.set(true);
    }

    /// Returns once the state of this moment, or a later one, would survive a power loss. If
    /// nothing has changed, this writes nothing.
    pub(crate) async fn save(&self, part: &impl Stored<Record = T>) -> Result<()> {
        match self.write(part).await? {
            Err(PutError::Lost) => {
                self.rewrite();
                Ok(self.write(part).await??)
            }
            written => Ok(written?),
        }
    }

    async fn write(&self, part: &impl Stored<Record = T>) -> Result<Result<(), PutError>> {
        let thread = self.thread.reserve().await?;
        if self.rewrites.take() {
            self.taken.replace(vec![Change::DeleteAll]);
            part.mark_all_changed();
        }
        while part.take_changes(&mut self.taken.borrow_mut()) {
            tokio::task::yield_now().await;
        }
        let changes = self.taken.take();

        let collection = Arc::clone(&self.collection);
        let old_file = self.old_file.clone();
        let write = move || {
            let mut collection = lock(&collection);
            if changes.is_empty() && !collection.is_behind() {
                return Ok(());
            }
            collection.write(changes)?;
            if disk::remove(&old_file)? {
                disk::sync(old_file.parent().unwrap_or(&old_file))?;
            }
            Ok(())
        };
        thread.run(write).await
    }
}
