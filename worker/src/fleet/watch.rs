//! Has the kernel tell of each change to the minions' cached data.
//!
//! Salt 3006 has a directory for each minion, inside `minions`. Salt 3008 has a directory for each
//! kind of data. Any of these may be missing, so the directory above each is watched too.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Once;

use nix::errno::Errno;
use nix::sys::inotify::{AddWatchFlags as Flags, InitFlags, Inotify, WatchDescriptor};
use saltern_common::{MinionId, Series};
use saltern_store::{Kind, MinionData};

/// The directories of both series in `cachedir`.
const TOP_DIRS: [&str; 4] = ["minions", "grains", "pillar", "mine"];

pub(super) struct DataWatch {
    pub(super) series: Series,
    cachedir: PathBuf,
    inotify: Inotify,
    dirs: HashMap<WatchDescriptor, Dir>,
}

enum Dir {
    Cachedir,
    /// The directory `minions` of Salt 3006.
    Minions,
    OfMinion(MinionId),
    OfKind(Kind),
}

impl DataWatch {
    pub(super) fn new(cachedir: &Path, series: Series) -> Option<Self> {
        let inotify = Inotify::init(InitFlags::IN_NONBLOCK | InitFlags::IN_CLOEXEC);
        let inotify = inotify.inspect_err(|error| warn_of_limit(*error)).ok()?;
        let mut watch = Self { series, cachedir: cachedir.into(), inotify, dirs: HashMap::new() };
        let is_watched = watch.add_dir(cachedir, Dir::Cachedir) && !watch.dirs.is_empty();
        let is_watched = is_watched && watch.add_dir(&cachedir.join("minions"), Dir::Minions);
        is_watched.then_some(watch)
    }

    /// Returns whether a change to this file will be told.
    pub(super) fn add(&mut self, id: &MinionId, kind: Kind) -> bool {
        let file = self.store().path(kind, id);
        let dir = match self.series {
            Series::V3006 => Dir::OfMinion(id.clone()),
            Series::V3008 => Dir::OfKind(kind),
        };
        file.parent().is_some_and(|path| self.add_dir(path, dir))
    }

    /// Returns the data that has changed since the last call, or `None` if any may have.
    pub(super) fn changes(&mut self) -> Option<Vec<(MinionId, Kind)>> {
        let mut changes = Vec::new();
        while let Ok(events) = self.inotify.read_events() {
            for event in events {
                if event.mask.contains(Flags::IN_Q_OVERFLOW) {
                    return None;
                }
                if let Some(dir) = self.dirs.get(&event.wd) {
                    changes.extend(self.changed_by(dir, event.name.as_deref())?);
                }
                if event.mask.contains(Flags::IN_IGNORED) {
                    self.dirs.remove(&event.wd);
                }
            }
        }
        Some(changes)
    }

    /// An event without a `name` is about the directory itself.
    fn changed_by(&self, dir: &Dir, name: Option<&OsStr>) -> Option<Vec<(MinionId, Kind)>> {
        let all_of = |id: &MinionId| Kind::ALL.map(|kind| (id.clone(), kind));
        let name = name.map(OsStr::to_string_lossy);
        Some(match (dir, name.as_deref()) {
            (Dir::OfMinion(id), None) => all_of(id).into(),
            (_, None) => return None,
            (Dir::Cachedir, Some(name)) if TOP_DIRS.contains(&name) => return None,
            (Dir::Cachedir, Some(_)) => Vec::new(),
            (Dir::Minions, Some(name)) => MinionId::parse(name).iter().flat_map(all_of).collect(),
            (Dir::OfMinion(id), Some(name)) => {
                let is_in_file = |kind: Kind| self.store().path(kind, id).ends_with(name);
                all_of(id).into_iter().filter(|(_, kind)| is_in_file(*kind)).collect()
            }
            (Dir::OfKind(kind), Some(name)) => {
                let id = name.strip_suffix(".p").and_then(|id| MinionId::parse(id).ok());
                Vec::from_iter(id.map(|id| (id, *kind)))
            }
        })
    }

    fn store(&self) -> MinionData<'_> {
        MinionData::new(&self.cachedir, self.series)
    }

    /// A directory that is missing counts as watched, because the one above it tells of its coming.
    fn add_dir(&mut self, path: &Path, dir: Dir) -> bool {
        let changes = Flags::IN_MODIFY
            | Flags::IN_CREATE
            | Flags::IN_DELETE
            | Flags::IN_MOVE
            | Flags::IN_MOVE_SELF;
        match self.inotify.add_watch(path, changes) {
            Ok(watch) => {
                self.dirs.insert(watch, dir);
                true
            }
            Err(Errno::ENOENT) => !path.is_symlink(),
            Err(error) => {
                warn_of_limit(error);
                false
            }
        }
    }
}

fn warn_of_limit(error: Errno) {
    static WARNING: Once = Once::new();
    let setting = match error {
        Errno::ENOSPC => "fs.inotify.max_user_watches",
        Errno::EMFILE => "fs.inotify.max_user_instances",
        _ => return,
    };
    WARNING.call_once(|| {
        log::warn!("grains, pillar and the mine are read from disk at each use; raise {setting}");
    });
}
