//! Writes a record from the hub's thread, which must never wait for a disk.

use std::sync::{Arc, Mutex};

use anyhow::Result;
use saltern_common::lock;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Record, Revision};
use crate::sys::disk_threads::DiskThreads;

pub(crate) struct Writer<T> {
    record: Arc<Record<T>>,
    /// The revision that this writer last read or wrote. The disk thread updates it, because the
    /// caller may have stopped waiting by then.
    revision: Arc<Mutex<Revision>>,
    /// There is one thread, so that an older value never lands on a newer one.
    thread: DiskThreads,
}

impl<T: Serialize + DeserializeOwned + Send + 'static> Writer<T> {
    pub(crate) fn new(record: Record<T>) -> Self {
        Self {
            revision: Arc::new(Mutex::new(record.revision())),
            record: Arc::new(record),
            thread: DiskThreads::new(1),
        }
    }

    /// Waits for the disk, so it is only for the start, before any minion is served.
    pub(crate) fn load(&self) -> Result<Option<T>> {
        let (value, revision) = self.record.get()?;
        *lock(&self.revision) = revision;
        Ok(value)
    }

    /// Returns once the value of this moment, or a later one, would survive a power loss.
    /// `current` is called when the earlier writes have ended.
    pub(crate) async fn save(&self, current: impl FnOnce() -> T) -> Result<()> {
        let thread = self.thread.reserve().await?;
        let value = current();
        let record = Arc::clone(&self.record);
        let revision = Arc::clone(&self.revision);
        let put = move || {
            let mut revision = lock(&revision);
            *revision = record.put_if(*revision, &value)?;
            Ok(())
        };
        thread.run(put).await?
    }
}
