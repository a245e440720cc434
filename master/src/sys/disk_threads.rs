//! Threads for work that may hang on a disk.
//!
//! Each kind of work has a few of its own, so that no kind waits for another.

use std::sync::Arc;
use std::thread;

use anyhow::{Context, Result};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

pub(crate) struct DiskThreads(Arc<Semaphore>);

pub(crate) struct Reservation(OwnedSemaphorePermit);

impl DiskThreads {
    pub(crate) fn new(count: usize) -> Self {
        Self(Arc::new(Semaphore::new(count)))
    }

    pub(crate) async fn reserve(&self) -> Result<Reservation> {
        Ok(Reservation(Arc::clone(&self.0).acquire_owned().await?))
    }
}

impl Reservation {
    /// The thread counts as taken until the work ends, even if the caller stops waiting.
    pub(crate) async fn run<T: Send + 'static>(
        self,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T> {
        let (done, result) = oneshot::channel();
        thread::Builder::new().name("disk".into()).spawn(move || {
            let _permit = self.0;
            let _ = done.send(work());
        })?;
        result.await.context("the thread panicked")
    }
}
