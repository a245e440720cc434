//! Tasks and threads that are stopped together.

use std::io;
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle, Thread};
use std::time::Duration;

use saltern_common::lock;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::throttle::Outage;

/// The pause between two runs of a repeated step.
const TICK: Duration = Duration::from_millis(500);

#[derive(Clone)]
pub(crate) struct TaskGroup {
    stop: CancellationToken,
    tracker: TaskTracker,
    /// The threads that sleep between ticks, and must be woken for a stop.
    repeating: Arc<Mutex<Vec<Thread>>>,
}

impl TaskGroup {
    /// Makes a group that also stops when `parent` is cancelled.
    pub(crate) fn new(parent: &CancellationToken) -> Self {
        Self { stop: parent.child_token(), tracker: TaskTracker::new(), repeating: Arc::default() }
    }

    pub(crate) fn token(&self) -> &CancellationToken {
        &self.stop
    }

    /// Spawns a task that may be dropped wherever it waits.
    pub(crate) fn spawn_until_stopped(&self, task: impl Future<Output = ()> + 'static) {
        self.tracker.spawn_local(self.stop.clone().run_until_cancelled_owned(task));
    }

    /// Spawns a task that watches the token itself, and ends where it safely can.
    pub(crate) fn spawn_local(&self, task: impl Future<Output = ()> + 'static) {
        self.tracker.spawn_local(task);
    }

    pub(crate) fn spawn_thread(
        &self,
        name: &str,
        work: impl FnOnce() + Send + 'static,
    ) -> io::Result<JoinHandle<()>> {
        let tracked = self.tracker.token();
        thread::Builder::new().name(name.into()).spawn(move || {
            work();
            drop(tracked);
        })
    }

    /// Runs `step` at every tick. It has a thread to itself, so it may block and delays no other.
    pub(crate) fn repeat(
        &self,
        name: &'static str,
        mut step: impl FnMut() -> anyhow::Result<()> + Send + 'static,
    ) -> io::Result<()> {
        let stop = self.stop.clone();
        let handle = self.spawn_thread(name, move || {
            let mut outage = Outage::default();
            while !stop.is_cancelled() {
                if let Some(error) = outage.begins(step()) {
                    log::error!("{name}: {error:#}; it will keep trying");
                }
                thread::park_timeout(TICK);
            }
        })?;
        lock(&self.repeating).push(handle.thread().clone());
        Ok(())
    }

    /// Returns once every task and thread of the group has ended.
    pub(crate) async fn stop(&self) {
        self.stop.cancel();
        for thread in lock(&self.repeating).iter() {
            thread.unpark();
        }
        self.tracker.close();
        self.tracker.wait().await;
    }
}
