//! Sends this master's events, and the files that its workers have written, to the other masters.
//!
//! Both go through one queue, so an event never overtakes the file that it tells of. A thread reads
//! each file back from the cache, which keeps a large return off the hub's thread.

use std::cell::{Cell, RefCell};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::time::Duration;
use std::{io, mem, thread};

use bytes::Bytes;
use crossbeam_channel::{Receiver, Sender};
use saltern_cluster::links::{Lane, Links, MAX_MESSAGE, Receipt};
use saltern_common::Jid;
use saltern_common::ipc::Copies;
use saltern_config::Config;
use saltern_store::JobCache;
use tokio::sync::{Notify, oneshot};

use super::cache_files::CacheFiles;
use super::encode;
use crate::format::v1::cluster::messages::Batch;
use crate::metrics::Metrics;

const MAX_WAITING_BYTES: usize = 256 << 20;
/// About what a waiting chore takes, besides an event's own bytes.
const CHORE_BYTES: usize = 512;
/// A batch is sent once it has this many bytes.
const BATCH_BYTES: usize = 1 << 20;
const ROOM_INTERVAL: Duration = Duration::from_millis(5);

pub(crate) struct Copier {
    metrics: Metrics,
    /// The chores of the hub's present turn, which go to the thread together.
    gathered: RefCell<Vec<Chore>>,
    gathered_bytes: Cell<usize>,
    filled: Notify,
    /// This needs no bound of its own, because [`Backlog::bytes`] has one.
    chores: Sender<(Vec<Chore>, usize)>,
    backlog: Arc<Backlog>,
}

#[derive(Default)]
struct Backlog {
    bytes: AtomicUsize,
    has_gap: AtomicBool,
}

enum Chore {
    Event(Bytes),
    Files(Vec<PathBuf>),
    /// A job that Salt's own code has put in the job cache, with its returns.
    WholeJob(JobCache, Jid),
    Wait(Copies, oneshot::Sender<()>),
}

/// The thread's side.
struct Batcher {
    files: CacheFiles,
    links: Links,
    backlog: Arc<Backlog>,
    batch: Batch,
    batch_bytes: usize,
    receipt: Receipt,
}

impl Copier {
    pub(super) fn start(config: &Config, links: Links, metrics: Metrics) -> io::Result<Self> {
        let (chores, waiting) = crossbeam_channel::unbounded();
        let backlog = Arc::<Backlog>::default();
        let batcher = Batcher {
            files: CacheFiles::new(config),
            links,
            backlog: Arc::clone(&backlog),
            batch: Batch::default(),
            batch_bytes: 0,
            receipt: Receipt::default(),
        };
        thread::Builder::new().name("copier".into()).spawn(move || batcher.run(&waiting))?;
        Ok(Self {
            metrics,
            gathered: RefCell::default(),
            gathered_bytes: Cell::new(0),
            filled: Notify::new(),
            chores,
            backlog,
        })
    }

    pub(crate) fn send_event(&self, body: Bytes) {
        self.add(body.len(), Chore::Event(body));
    }

    pub(crate) fn send_files(&self, paths: Vec<PathBuf>) {
        self.add(0, Chore::Files(paths));
    }

    pub(crate) fn send_whole_job(&self, cache: JobCache, jid: Jid) {
        self.add(0, Chore::WholeJob(cache, jid));
    }

    /// The receiver ends once all that was sent so far has these copies, or cannot have them.
    pub(crate) fn confirm(&self, copies: Copies) -> oneshot::Receiver<()> {
        let (waiter, confirmation) = oneshot::channel();
        self.add(0, Chore::Wait(copies, waiter));
        confirmation
    }

    /// Whether all has been passed on to the links.
    pub(crate) fn is_idle(&self) -> bool {
        self.backlog.bytes.load(Ordering::Acquire) == 0
    }

    /// Passes the chores of each turn on to the thread. This never returns.
    pub(crate) async fn run(&self) {
        loop {
            self.filled.notified().await;
            let _ = self.chores.send((self.gathered.take(), self.gathered_bytes.take()));
        }
    }

    fn add(&self, bytes: usize, chore: Chore) {
        if self.backlog.bytes.load(Ordering::Relaxed) >= MAX_WAITING_BYTES {
            self.backlog.has_gap.store(true, Ordering::Relaxed);
            if self.metrics.count_overflow("copy") {
                log::error!("the other masters miss events, because too many wait to be sent");
            }
            return;
        }
        let cost = bytes + CHORE_BYTES;
        self.backlog.bytes.fetch_add(cost, Ordering::Relaxed);
        self.gathered_bytes.update(|gathered| gathered + cost);
        self.gathered.borrow_mut().push(chore);
        self.filled.notify_one();
    }
}

impl Batcher {
    fn run(mut self, waiting: &Receiver<(Vec<Chore>, usize)>) {
        for (chores, cost) in waiting {
            for chore in chores {
                self.take(chore);
            }
            self.send();
            self.backlog.bytes.fetch_sub(cost, Ordering::Release);
        }
    }

    fn take(&mut self, chore: Chore) {
        match chore {
            Chore::Event(body) => {
                self.make_room();
                self.batch_bytes += body.len();
                self.batch.events.push(body);
            }
            Chore::Files(paths) => self.add_files(&paths),
            Chore::WholeJob(cache, jid) => {
                self.add_files(&cache.job_files(&jid).unwrap_or_default());
                for minion in cache.returned(&jid).unwrap_or_default() {
                    self.add_files(&cache.return_files(&jid, &minion).unwrap_or_default());
                }
            }
            Chore::Wait(Copies::None, _) => {}
            Chore::Wait(Copies::One, waiter) => self.receipt.wait_for_one(waiter),
            Chore::Wait(Copies::All, waiter) => self.receipt.wait_for_all(waiter),
        }
    }

    fn add_files(&mut self, paths: &[PathBuf]) {
        for path in paths {
            match self.files.read(path) {
                Ok(None) => {}
                Ok(Some(file)) if file.content.len() > MAX_MESSAGE - 2 * BATCH_BYTES => {
                    log::error!("{} is too large for the other masters", path.display());
                }
                Ok(Some(file)) => {
                    self.make_room();
                    self.batch_bytes += file.content.len() + file.path.len();
                    self.batch.files.push(file);
                }
                Err(error) => log::error!("cannot copy a file to the other masters: {error}"),
            }
        }
    }

    fn make_room(&mut self) {
        if self.batch_bytes >= BATCH_BYTES {
            self.send();
        }
    }

    /// The wait for room has an end, because a master that takes nothing stops being reachable.
    fn send(&mut self) {
        while !self.links.has_room(Lane::Data) {
            thread::sleep(ROOM_INTERVAL);
        }
        self.batch.has_gap = self.backlog.has_gap.swap(false, Ordering::Relaxed);
        self.batch_bytes = 0;
        let message = encode(&mem::take(&mut self.batch));
        self.links.broadcast(Lane::Data, &message, Some(mem::take(&mut self.receipt)));
    }
}
