//! The accepted minions, and a digest of each one's key.
//!
//! These are kept up to date without reading every file again.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify};
use saltern_common::MinionId;
use saltern_store::{KeyState, KeyStore};

use super::keyring::DirectoryId;

/// File times are coarse: a directory this fresh may change again and keep its time.
const SETTLING: Duration = Duration::from_secs(2);
/// The kernel does not tell of a write by another machine, or through a link.
const REREAD_INTERVAL: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct AcceptedKeys {
    /// The digest is `None` for a key that has never been read whole.
    pub(super) digests: BTreeMap<MinionId, Option<String>>,
    pub(super) directory: Option<DirectoryId>,
    /// When the directory had last changed, as of its last listing.
    listed: Option<SystemTime>,
    all_read: Option<Instant>,
    unread: BTreeSet<MinionId>,
    writes: Option<Inotify>,
}

impl AcceptedKeys {
    /// Says whether anything has changed. A missing directory is an error, and changes nothing.
    pub(super) fn refresh(&mut self, keys: KeyStore<'_>) -> Result<bool> {
        let metadata = keys.accepted_dir()?;
        let directory = DirectoryId { inode: metadata.ino(), created: metadata.created().ok() };
        let is_new = self.directory != Some(directory);
        self.note_writes();
        let reads_all = is_new || self.all_read.is_none_or(|at| at.elapsed() >= REREAD_INTERVAL);
        if reads_all {
            self.writes = watch(&keys.dir(KeyState::Accepted)).ok();
        }
        let mut has_changed = is_new;
        let modified = metadata.modified().ok();
        if reads_all || modified.is_none() || modified != self.listed {
            has_changed |= self.take_listing(&keys.accepted()?);
            self.listed = modified.filter(|modified| !is_fresh(*modified));
        }
        if reads_all {
            self.unread.extend(self.digests.keys().cloned());
            self.all_read = Some(Instant::now());
        }
        self.directory = Some(directory);
        for id in std::mem::take(&mut self.unread) {
            has_changed |= self.read(keys, id);
        }
        Ok(has_changed)
    }

    fn note_writes(&mut self) {
        while let Some(events) = self.writes.as_ref().and_then(|writes| writes.read_events().ok()) {
            for event in events {
                match event.name {
                    Some(name) => self.unread.extend(MinionId::parse(&name.to_string_lossy()).ok()),
                    // Events were lost.
                    None => self.all_read = None,
                }
            }
        }
    }

    fn take_listing(&mut self, sorted: &[MinionId]) -> bool {
        let before = self.digests.len();
        self.digests.retain(|id, _| sorted.binary_search(id).is_ok());
        let kept = self.digests.len();
        for id in sorted {
            if !self.digests.contains_key(id) {
                self.digests.insert(id.clone(), None);
                self.unread.insert(id.clone());
            }
        }
        kept != before || kept != sorted.len()
    }

    /// A key that cannot be read is not thereby another key.
    fn read(&mut self, keys: KeyStore<'_>, id: MinionId) -> bool {
        let Some(known) = self.digests.get_mut(&id) else { return false };
        let Ok(Some(pem)) = keys.read(KeyState::Accepted, &id) else { return false };
        let path = keys.dir(KeyState::Accepted).join(id.as_str());
        let is_being_written = !pem.ends_with("KEY-----")
            && fs::metadata(path).and_then(|file| file.modified()).is_ok_and(is_fresh);
        if is_being_written {
            self.unread.insert(id);
            return false;
        }
        let digest = Some(KeyStore::digest(&pem));
        let has_changed = *known != digest;
        *known = digest;
        has_changed
    }
}

fn watch(dir: &Path) -> nix::Result<Inotify> {
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
    inotify.add_watch(dir, Flags::IN_CLOSE_WRITE | Flags::IN_CREATE | Flags::IN_MOVED_TO)?;
    Ok(inotify)
}

fn is_fresh(modified: SystemTime) -> bool {
    modified.elapsed().is_ok_and(|age| age <= SETTLING)
}
