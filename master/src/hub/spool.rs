//! Large returns that come faster than the job cache takes them.
//!
//! A minion discards its result after about 15 seconds, so it cannot be made to wait. Its return is
//! taken into memory, and moved from there to the disk for as long as memory holds more than a few.
//! Each file holds one request as it came, still sealed, and is named for the time of its arrival
//! and the epoch of that time.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{io, thread};

use bytes::Bytes;
use crossbeam_channel::Sender;
use jiff::Timestamp;
use nix::sys::sysinfo::sysinfo;
use saltern_common::ipc::RequestId;
use saltern_store::disk::{self, At, PRIVATE_DIR, PRIVATE_FILE};
use tokio::sync::mpsc;

use super::Hub;
use super::pending::Pending;
use crate::net::Custody;
use crate::sys::dirs::{free_bytes, private_dir};

/// The suffix names the version of the format.
const SUFFIX: &str = ".v1";
/// Returns are moved to the disk while those in memory take more than this.
const USUAL_MEMORY_BYTES: usize = 16 << 20;
/// If the disk is too slow even for that, returns take this much, or a quarter of the machine.
const MOST_MEMORY_BYTES: usize = 1 << 30;
/// An upgrade copies the returns in memory, so it waits while they take more than this.
const HAND_OVER_BYTES: usize = 256 << 20;
const DISK_BYTES: usize = 16 << 30;
/// The spool leaves this much of the disk free, so that its returns can still be stored.
const RESERVE_BYTES: u64 = 256 << 20;
const RETRY_DELAY: Duration = Duration::from_secs(1);

pub(super) struct Spool {
    dir: PathBuf,
    /// This holds one write at a time, and the removals of files that were written.
    chores: Sender<Chore>,
    memory_limit: usize,
    in_memory: usize,
    on_disk: usize,
    /// The returns in memory that no worker has been sent yet.
    waiting: BTreeSet<RequestId>,
    /// When the next write may begin. It is `None` while one is under way.
    next_write: Option<Instant>,
}

/// The outcome of a write.
pub(crate) struct Written {
    request: RequestId,
    path: disk::Result<PathBuf>,
}

/// A return that the master before this one has left.
pub(super) struct Leftover {
    pub(super) path: PathBuf,
    pub(super) stamp: Timestamp,
    pub(super) epoch: u64,
    pub(super) size: usize,
}

enum Chore {
    Write(RequestId, PathBuf, Bytes),
    Remove(PathBuf),
}

impl Spool {
    pub(super) fn start(cachedir: &Path, outcomes: mpsc::Sender<Written>) -> io::Result<Self> {
        let (chores, waiting) = crossbeam_channel::unbounded();
        thread::Builder::new().name("spool".into()).spawn(move || {
            for chore in waiting {
                match chore {
                    Chore::Write(request, path, payload) => {
                        let path = write_file(&path, payload).map(|()| path);
                        let _ = outcomes.blocking_send(Written { request, path });
                    }
                    Chore::Remove(path) => _ = fs::remove_file(path),
                }
            }
        })?;
        let machine = sysinfo().map_or(usize::MAX, |machine| machine.ram_total() as usize);
        Ok(Self {
            dir: private_dir(cachedir).join("spool"),
            chores,
            memory_limit: MOST_MEMORY_BYTES.min(machine / 4),
            in_memory: 0,
            on_disk: 0,
            waiting: BTreeSet::new(),
            next_write: Some(Instant::now()),
        })
    }

    /// Counts a large return until it is released.
    pub(super) fn admit(&mut self, pending: &mut Pending) {
        let size = pending.request.size;
        pending.is_counted = true;
        if pending.request.spooled.is_some() {
            self.on_disk += size;
            return;
        }
        self.in_memory += size;
        self.waiting.insert(pending.request.id);
        // Beyond the limit a return keeps its share of the network's budget, so senders must wait.
        if self.in_memory <= self.memory_limit {
            pending.requester.tell(Custody::Memory);
        }
    }

    pub(super) fn note_sent(&mut self, request: RequestId) {
        self.waiting.remove(&request);
    }

    pub(super) fn release(&mut self, pending: &mut Pending) {
        if !pending.is_counted {
            return;
        }
        let size = pending.request.size;
        self.waiting.remove(&pending.request.id);
        match pending.request.spooled.take() {
            Some(path) => {
                self.on_disk -= size;
                self.remove(path);
            }
            None => self.in_memory -= size,
        }
    }

    /// The next binary may be of a release that never looks at the spool, so that must be empty.
    pub(super) fn can_hand_over(&self) -> bool {
        self.on_disk == 0 && self.next_write.is_some() && self.in_memory <= HAND_OVER_BYTES
    }

    fn remove(&self, path: PathBuf) {
        let _ = self.chores.send(Chore::Remove(path));
    }

    /// Lists what is on the disk, oldest first. This waits for the disk, so it is for the start.
    pub(super) fn leftovers(&self) -> disk::Result<Vec<Leftover>> {
        let describe = |name: &String| {
            let (micros, epoch) = name.strip_suffix(SUFFIX)?.split_once('-')?;
            let path = self.dir.join(name);
            Some(Leftover {
                stamp: Timestamp::from_microsecond(micros.parse().ok()?).ok()?,
                epoch: epoch.parse().ok()?,
                size: path.metadata().ok()?.len() as usize,
                path,
            })
        };
        let mut leftovers: Vec<_> = disk::list(&self.dir)?.iter().filter_map(describe).collect();
        leftovers.sort_by_key(|leftover| leftover.stamp);
        Ok(leftovers)
    }
}

impl Hub {
    /// Begins to write the newest return that waits, which is the last that a worker will need.
    pub(super) fn spool_next(&mut self, now: Instant) {
        let spool = &mut self.spool;
        let is_due = spool.in_memory > USUAL_MEMORY_BYTES
            && spool.on_disk < DISK_BYTES
            && spool.next_write.is_some_and(|next| now >= next);
        if is_due
            && let Some(pending) = spool.waiting.pop_last().and_then(|id| self.pending.get(&id))
        {
            let request = &pending.request;
            let name = format!("{}-{}{SUFFIX}", request.stamp.as_microsecond(), request.epoch);
            let path = spool.dir.join(name);
            spool.next_write = None;
            let _ = spool.chores.send(Chore::Write(request.id, path, request.payload.clone()));
        }
    }

    pub(super) fn handle_spooled(&mut self, Written { request, path }: Written, now: Instant) {
        let spool = &mut self.spool;
        spool.next_write = Some(now);
        match (path, self.pending.get_mut(&request)) {
            (Ok(path), None) => spool.remove(path),
            (Ok(path), Some(pending)) => {
                let size = std::mem::take(&mut pending.request.payload).len();
                spool.in_memory -= size;
                spool.on_disk += size;
                pending.request.spooled = Some(path);
                pending.requester.tell(Custody::Disk);
            }
            (Err(error), pending) => {
                spool.next_write = Some(now + RETRY_DELAY);
                spool.waiting.extend(pending.map(|_| request));
                if self.parts.metrics.may_log("spool") {
                    log::warn!("returns wait in memory, because they cannot be spooled: {error}");
                }
            }
        }
    }
}

/// The file needs no draft: one that a crash has cut short fails to open, like any forged request.
fn write_file(path: &Path, payload: Bytes) -> disk::Result<()> {
    let dir = path.parent().unwrap_or(path);
    disk::create_dir(dir, PRIVATE_DIR)?;
    if free_bytes(dir).is_some_and(|free| free < RESERVE_BYTES + payload.len() as u64) {
        return Err(disk::Error::other(dir, "the disk is nearly full"));
    }
    let mut options = File::options();
    let mut file =
        options.write(true).create(true).truncate(true).mode(PRIVATE_FILE).open(path).at(path)?;
    file.write_all(&payload).at(path).inspect_err(|_| _ = fs::remove_file(path))
}
