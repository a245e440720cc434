//! Large returns that wait on the disk, when they come faster than the job cache takes them.
//!
//! A minion discards its result after about 15 seconds, so it cannot be made to wait. Each file
//! holds one request as it came, still sealed, and is named for the time of its arrival.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::{io, thread};

use bytes::Bytes;
use crossbeam_channel::Sender;
use jiff::Timestamp;
use saltern_common::ipc::RequestId;
use saltern_store::disk::{self, At, PRIVATE_DIR, PRIVATE_FILE};
use tokio::sync::mpsc;

use crate::sys::dirs::{free_bytes, private_dir};

/// The suffix names the version of the format.
const SUFFIX: &str = ".v1";
/// Returns are spooled once those that wait in memory take this much.
const MEMORY_BYTES: usize = 16 << 20;
const DISK_BYTES: usize = 16 << 30;
/// The spool leaves this much of the disk free, so that its returns can still be stored.
const RESERVE_BYTES: u64 = 256 << 20;

pub(super) struct Spool {
    dir: PathBuf,
    /// This needs no bound of its own, because each payload in it holds a share of the budget.
    chores: Sender<Chore>,
    /// The size of the large returns that wait in memory.
    in_memory: usize,
    on_disk: usize,
}

/// Where a large return waits, and its size.
#[derive(Clone, Copy)]
pub(super) enum Place {
    Memory(usize),
    Disk(usize),
}

/// The outcome of [`Spool::write`].
pub(crate) struct Written {
    pub(super) request: RequestId,
    pub(super) path: disk::Result<PathBuf>,
}

/// A return that the master before this one has left.
pub(super) struct Leftover {
    pub(super) path: PathBuf,
    pub(super) stamp: Timestamp,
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
        Ok(Self { dir: private_dir(cachedir).join("spool"), chores, in_memory: 0, on_disk: 0 })
    }

    /// Decides where a large return is to wait, and counts it there until it is released.
    pub(super) fn admit(&mut self, size: usize, is_memory_short: bool) -> Place {
        let needs_disk = is_memory_short || self.in_memory >= MEMORY_BYTES;
        let has_room = self.on_disk + size <= DISK_BYTES;
        self.count(if needs_disk && has_room { Place::Disk(size) } else { Place::Memory(size) })
    }

    pub(super) fn count(&mut self, place: Place) -> Place {
        match place {
            Place::Memory(size) => self.in_memory += size,
            Place::Disk(size) => self.on_disk += size,
        }
        place
    }

    pub(super) fn release(&mut self, place: Place, path: Option<PathBuf>) {
        match place {
            Place::Memory(size) => self.in_memory -= size,
            Place::Disk(size) => self.on_disk -= size,
        }
        if let Some(path) = path {
            let _ = self.chores.send(Chore::Remove(path));
        }
    }

    pub(super) fn write(&self, request: RequestId, stamp: Timestamp, payload: Bytes) {
        let path = self.dir.join(format!("{}{SUFFIX}", stamp.as_microsecond()));
        let _ = self.chores.send(Chore::Write(request, path, payload));
    }

    /// Lists what is on the disk, oldest first. This waits for the disk, so it is for the start.
    pub(super) fn leftovers(&self) -> disk::Result<Vec<Leftover>> {
        let describe = |name: &String| {
            let stamp =
                Timestamp::from_microsecond(name.strip_suffix(SUFFIX)?.parse().ok()?).ok()?;
            let path = self.dir.join(name);
            Some(Leftover { size: path.metadata().ok()?.len() as usize, path, stamp })
        };
        let mut leftovers: Vec<_> = disk::list(&self.dir)?.iter().filter_map(describe).collect();
        leftovers.sort_by_key(|leftover| leftover.stamp);
        Ok(leftovers)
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
