//! Tells which accepted keys have changed, so that one new key does not cost a list of all.

use std::collections::BTreeSet;
use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify};
use nix::sys::statfs::{self, FsType, statfs};
use saltern_common::MinionId;

use crate::{KeyState, KeyStore, Result};

/// File times are coarse: a directory this fresh may change again and keep its time.
const SETTLING: Duration = Duration::from_secs(2);
const ZFS_SUPER_MAGIC: FsType = FsType(0x2fc1_2fc1);
/// No other machine writes to these file systems, so the kernel tells of every change.
const LOCAL_FILE_SYSTEMS: [FsType; 5] = [
    statfs::EXT4_SUPER_MAGIC,
    statfs::XFS_SUPER_MAGIC,
    statfs::BTRFS_SUPER_MAGIC,
    statfs::TMPFS_MAGIC,
    ZFS_SUPER_MAGIC,
];

#[derive(Default)]
pub struct KeyWatch {
    inotify: Option<Inotify>,
    /// The device, inode and birth time of the directory that is watched.
    directory: Option<(u64, u64, Option<SystemTime>)>,
    /// Whether the kernel tells of every key that comes or goes.
    hears_everything: bool,
    /// When the directory had last changed, as of its last listing, if it had settled by then.
    listed: Option<SystemTime>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum KeyChanges {
    /// Only the keys of these ids may have been added, removed or written.
    These(BTreeSet<MinionId>),
    /// The keys of these ids may have been written, and any key may have been added or removed.
    Unlisted(BTreeSet<MinionId>),
    /// Anything may have happened. The first answer is always this one.
    Unknown,
}

impl KeyWatch {
    /// Returns what has changed since the last call. A caller that fails to take this up must
    /// begin again with a new watch.
    pub fn changes(&mut self, keys: KeyStore<'_>) -> Result<KeyChanges> {
        self.changes_in(&keys.dir(KeyState::Accepted), &keys.accepted_dir()?)
    }

    /// Does as [`changes`](Self::changes) for any directory of keys, which has this `metadata`.
    #[doc(hidden)]
    pub fn changes_in(&mut self, path: &Path, metadata: &Metadata) -> Result<KeyChanges> {
        let directory = Some((metadata.dev(), metadata.ino(), metadata.created().ok()));
        let Some(touched) = self.read_events().filter(|_| self.directory == directory) else {
            self.inotify = watch(path).ok();
            self.directory = directory;
            self.hears_everything = self.inotify.is_some() && is_local(path);
            self.listed = settled_time(metadata);
            return Ok(KeyChanges::Unknown);
        };

        let is_as_listed = self.listed.is_some() && self.listed == changed_time(metadata);
        if self.hears_everything || is_as_listed {
            return Ok(KeyChanges::These(touched));
        }
        self.listed = settled_time(metadata);
        Ok(KeyChanges::Unlisted(touched))
    }

    /// Returns `None` if events were lost, or if the directory itself has gone.
    fn read_events(&self) -> Option<BTreeSet<MinionId>> {
        let mut touched = BTreeSet::new();
        while let Some(Ok(events)) = self.inotify.as_ref().map(Inotify::read_events) {
            for event in events {
                touched.extend(event.name?.to_str().and_then(|name| MinionId::parse(name).ok()));
            }
        }
        Some(touched)
    }
}

fn watch(dir: &Path) -> nix::Result<Inotify> {
    let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC)?;
    let changes = Flags::IN_CLOSE_WRITE | Flags::IN_CREATE | Flags::IN_DELETE | Flags::IN_MOVE;
    inotify.add_watch(dir, changes)?;
    Ok(inotify)
}

fn is_local(dir: &Path) -> bool {
    statfs(dir).is_ok_and(|found| LOCAL_FILE_SYSTEMS.contains(&found.filesystem_type()))
}

/// This is the change time, because no tool can set that back.
fn changed_time(dir: &Metadata) -> Option<SystemTime> {
    let time = Duration::new(dir.ctime().try_into().ok()?, dir.ctime_nsec().try_into().ok()?);
    SystemTime::UNIX_EPOCH.checked_add(time)
}

fn settled_time(dir: &Metadata) -> Option<SystemTime> {
    changed_time(dir).filter(|time| !time.elapsed().is_ok_and(|age| age <= SETTLING))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_names_its_key_and_a_new_directory_voids_everything() {
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let keys = KeyStore::new(dir.path());
        let mut watch = KeyWatch::default();
        assert!(watch.changes(keys).is_err());
        keys.create_dirs().unwrap();
        assert_eq!(watch.changes(keys).unwrap(), KeyChanges::Unknown);

        let web = MinionId::parse("web").unwrap();
        keys.add(KeyState::Accepted, &web, "key").unwrap();
        assert_eq!(watch.changes(keys).unwrap(), KeyChanges::These([web.clone()].into()));
        assert_eq!(watch.changes(keys).unwrap(), KeyChanges::These([].into()));

        // This is how a directory on NFS is followed.
        watch.hears_everything = false;
        keys.remove(KeyState::Accepted, &web).unwrap();
        assert_eq!(watch.changes(keys).unwrap(), KeyChanges::Unlisted([web].into()));

        std::fs::rename(keys.dir(KeyState::Accepted), dir.path().join("old")).unwrap();
        keys.create_dirs().unwrap();
        assert_eq!(watch.changes(keys).unwrap(), KeyChanges::Unknown);
    }
}
