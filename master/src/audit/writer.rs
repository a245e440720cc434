//! The thread that appends to the audit log, and removes its old files.

use std::collections::{BTreeSet, VecDeque};
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use jiff::Timestamp;
use saltern_common::audit::AuditEntry;
use saltern_common::lock;
use saltern_store::{AuditLog, disk};
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::metrics::Metrics;
use crate::shared::{LiveConfig, UpgradeGate, UpgradeGuard};

/// This many entries may wait for the thread, and as many again for a disk that refuses them.
const MAX_WAITING: usize = 50_000;
const SYNC_INTERVAL: Duration = Duration::from_secs(1);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(3600);
const FLUSH_DEADLINE: Duration = Duration::from_secs(2);

pub(crate) struct Writer {
    tasks: Sender<Task>,
    error: Arc<Mutex<Option<String>>>,
    metrics: Metrics,
    gate: UpgradeGate,
}

enum Task {
    Append(Box<AuditEntry>, UpgradeGuard),
    Flush(oneshot::Sender<()>),
}

struct Thread {
    live: LiveConfig,
    metrics: Metrics,
    log: AuditLog,
    error: Arc<Mutex<Option<String>>>,
    unwritten: VecDeque<AuditEntry>,
    unsynced: BTreeSet<PathBuf>,
    synced: Instant,
    /// When old files were last removed, and the setting that this went by.
    expired: Option<(Instant, usize)>,
}

impl Writer {
    pub(super) fn start(live: LiveConfig, metrics: Metrics, gate: UpgradeGate) -> io::Result<Self> {
        let (tasks, receiver) = crossbeam_channel::unbounded();
        let error = Arc::default();
        let thread = Thread {
            log: AuditLog::new(&live.running().config().cachedir),
            live,
            metrics: metrics.clone(),
            error: Arc::clone(&error),
            unwritten: VecDeque::new(),
            unsynced: BTreeSet::new(),
            synced: Instant::now(),
            expired: None,
        };
        std::thread::Builder::new().name("audit".into()).spawn(move || thread.run(&receiver))?;
        Ok(Self { tasks, error, metrics, gate })
    }

    pub(super) fn append(&self, entry: AuditEntry) {
        if self.tasks.len() >= MAX_WAITING {
            return count_loss(&self.metrics);
        }
        let _ = self.tasks.send(Task::Append(entry.into(), self.gate.guard()));
    }

    /// Returns once every earlier entry has been offered to the disk, or after a short time.
    pub(crate) async fn flush(&self) {
        let (done, flushed) = oneshot::channel();
        if self.tasks.len() < MAX_WAITING && self.tasks.send(Task::Flush(done)).is_ok() {
            let _ = timeout(FLUSH_DEADLINE, flushed).await;
        }
    }

    /// Says why entries are not being written, if they are not.
    pub(crate) fn error(&self) -> Option<String> {
        let is_stuck = self.tasks.len() >= MAX_WAITING;
        lock(&self.error).clone().or(is_stuck.then(|| "the disk does not answer".into()))
    }
}

fn count_loss(metrics: &Metrics) {
    if metrics.count_overflow("audit") {
        log::error!("entries of the audit log are lost, because the disk does not take them");
    }
}

impl Thread {
    fn run(mut self, tasks: &Receiver<Task>) {
        loop {
            let task = match tasks.recv_timeout(SYNC_INTERVAL) {
                Err(RecvTimeoutError::Disconnected) => return,
                task => task.ok(),
            };
            match task {
                Some(Task::Append(entry, _guard)) => {
                    self.unwritten.push_back(*entry);
                    self.write();
                }
                Some(Task::Flush(done)) => {
                    self.write();
                    let _ = done.send(());
                }
                None => self.write(),
            }
            if self.synced.elapsed() >= SYNC_INTERVAL
                && let Err(error) = self.sync_and_expire()
                && self.metrics.may_log("audit files")
            {
                log::error!("the audit log: {error}");
            }
        }
    }

    /// An entry that cannot be written is kept, and tried again with the next.
    fn write(&mut self) {
        let mut error = None;
        while let Some(entry) = self.unwritten.front() {
            match self.log.append(entry) {
                Ok(path) => self.unsynced.insert(path),
                Err(cause) => {
                    error = Some(cause.to_string());
                    break;
                }
            };
            self.unwritten.pop_front();
        }
        if self.unwritten.len() > MAX_WAITING {
            self.unwritten.pop_back();
            count_loss(&self.metrics);
        }
        let before = std::mem::replace(&mut *lock(&self.error), error.clone());
        if let (None, Some(error)) = (before, error) {
            log::error!("cannot write the audit log: {error}; it will keep trying");
        }
    }

    fn sync_and_expire(&mut self) -> disk::Result<()> {
        self.synced = Instant::now();
        for path in std::mem::take(&mut self.unsynced) {
            disk::sync(&path)?;
        }
        let days = self.live.running().config().saltern.audit_days.count();
        let is_due = |(at, then): (Instant, usize)| then != days || at.elapsed() >= EXPIRY_INTERVAL;
        if days > 0 && self.expired.is_none_or(is_due) {
            self.expired = Some((Instant::now(), days));
            self.log.expire(days as i64, Timestamp::now())?;
        }
        Ok(())
    }
}
