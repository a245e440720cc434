//! The accepted minions that a target selects, going by their cached grains and pillar.
//!
//! What has been read is kept in memory, and the kernel tells us of every change to it. So a match
//! reads no disk, and is never stale.

use std::cell::OnceCell;
use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use jiff::Timestamp;
use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, WatchDescriptor};
use saltern_common::target::{MinionView, Target};
use saltern_common::{MinionId, Value, lock};
use saltern_config::Config;
use saltern_store::{KeyState, KeyStore, Kind, MinionData, disk};

use crate::files::FileStamp;

/// Once this much is kept, further files are read each time.
const MAX_BYTES: usize = 256 << 20;

/// What a worker has read about the minions. It is kept by path, so it holds across generations.
#[derive(Default)]
pub(crate) struct Fleet {
    /// The list is checked by its directory's stamp, which also works for keys on NFS.
    accepted: Mutex<Option<(FileStamp, Arc<[MinionId]>)>>,
    files: Mutex<WatchedFiles>,
}

#[derive(Default)]
struct WatchedFiles {
    inotify: Option<Inotify>,
    dirs: HashMap<WatchDescriptor, PathBuf>,
    /// A file that is missing has an empty entry.
    contents: HashMap<PathBuf, Arc<[u8]>>,
    bytes: usize,
}

/// One minion, whose data is unpacked only if a target asks for it.
pub(crate) struct CachedMinion<'a> {
    id: &'a MinionId,
    fleet: &'a Fleet,
    store: Option<MinionData<'a>>,
    grains: OnceCell<Value>,
    pillar: OnceCell<Value>,
}

impl Fleet {
    /// Returns the accepted minions, sorted.
    pub(crate) fn accepted(&self, config: &Config) -> Result<Arc<[MinionId]>> {
        let keys = KeyStore::new(&config.pki_dir);
        let began = Timestamp::now();
        let stamp = FileStamp::of_path(&keys.dir(KeyState::Accepted));
        let mut cached = lock(&self.accepted);
        if let Some((_, ids)) = cached.as_ref().filter(|(known, _)| Some(*known) == stamp) {
            return Ok(Arc::clone(ids));
        }
        let ids: Arc<[MinionId]> = keys.accepted()?.into();
        *cached = stamp
            .filter(|stamp| stamp.had_settled_by(began))
            .map(|stamp| (stamp, Arc::clone(&ids)));
        Ok(ids)
    }

    pub(crate) fn select(&self, config: &Config, target: &Target) -> Result<Vec<MinionId>> {
        Ok(self.select_among(config, target, &self.accepted(config)?))
    }

    pub(crate) fn select_among(
        &self,
        config: &Config,
        target: &Target,
        ids: &[MinionId],
    ) -> Vec<MinionId> {
        lock(&self.files).forget_changed();
        ids.iter().filter(|id| target.matches(&self.minion(config, id))).cloned().collect()
    }

    pub(crate) fn minion<'a>(&'a self, config: &'a Config, id: &'a MinionId) -> CachedMinion<'a> {
        let store = config
            .minion_data_cache
            .then(|| MinionData::new(&config.cachedir, config.saltern.salt_version));
        CachedMinion { id, fleet: self, store, grains: OnceCell::new(), pillar: OnceCell::new() }
    }
}

impl WatchedFiles {
    fn read(&mut self, path: &Path) -> disk::Result<Arc<[u8]>> {
        if let Some(content) = self.contents.get(path) {
            return Ok(Arc::clone(content));
        }
        // The watch comes first, so that no change falls between the read and the watch.
        let is_watched = self.watch(path.parent().unwrap_or(path)).is_some();
        let content: Arc<[u8]> = disk::read(path)?.unwrap_or_default().into();
        if is_watched && self.bytes + content.len() <= MAX_BYTES {
            self.bytes += content.len();
            self.contents.insert(path.into(), Arc::clone(&content));
        }
        Ok(content)
    }

    fn watch(&mut self, dir: &Path) -> Option<()> {
        if self.inotify.is_none() {
            self.inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC).ok();
        }
        let changes = Flags::IN_MODIFY
            | Flags::IN_CREATE
            | Flags::IN_DELETE
            | Flags::IN_MOVE
            | Flags::IN_MOVE_SELF;
        let watch = self.inotify.as_ref()?.add_watch(dir, changes).ok()?;
        self.dirs.insert(watch, dir.into());
        Some(())
    }

    fn forget_changed(&mut self) {
        while let Some(events) =
            self.inotify.as_ref().and_then(|inotify| inotify.read_events().ok())
        {
            for event in events {
                // An event with no name is about a whole directory, or says that events were lost.
                let Some((dir, name)) = self.dirs.get(&event.wd).zip(event.name) else {
                    *self = Self::default();
                    return;
                };
                if let Some(content) = self.contents.remove(&dir.join(name)) {
                    self.bytes -= content.len();
                }
            }
        }
    }
}

impl CachedMinion<'_> {
    /// One minion's damaged file must not stop a job for all the others.
    fn read(&self, kind: Kind) -> Value {
        let Some(store) = self.store else { return Value::Nil };
        let content = lock(&self.fleet.files).read(&store.path(kind, self.id));
        content
            .and_then(|content| store.unpack(kind, self.id, &content))
            .inspect_err(|error| log::warn!("{error}"))
            .unwrap_or_default()
    }
}

impl MinionView for CachedMinion<'_> {
    fn id(&self) -> &str {
        self.id.as_str()
    }

    fn grains(&self) -> &Value {
        self.grains.get_or_init(|| self.read(Kind::Grains))
    }

    fn pillar(&self) -> &Value {
        self.pillar.get_or_init(|| self.read(Kind::Pillar))
    }
}
