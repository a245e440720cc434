//! Asynchronous work on a thread of its own, for callers that are not asynchronous.

use std::thread::{self, JoinHandle};

use anyhow::{Result, anyhow};
use saltern_client::block_on;
use tokio::task::LocalSet;
use tokio_util::sync::{CancellationToken, DropGuard};

/// A handle to the work. Dropping it asks the work to stop.
pub(super) struct Background<T> {
    stop_guard: DropGuard,
    thread: JoinHandle<Result<T>>,
}

impl<T: Send + 'static> Background<T> {
    pub(super) fn start<Work: Future<Output = Result<T>>>(
        work: impl FnOnce(CancellationToken) -> Work + Send + 'static,
    ) -> Self {
        let stop = CancellationToken::new();
        let stop_guard = stop.clone().drop_guard();
        let thread = thread::spawn(move || block_on(LocalSet::new().run_until(work(stop))));
        Self { stop_guard, thread }
    }

    /// Asks the work to stop, and waits for its result.
    pub(super) fn finish(self) -> Result<T> {
        drop(self.stop_guard);
        self.thread.join().map_err(|_| anyhow!("the simulation panicked"))?
    }
}
