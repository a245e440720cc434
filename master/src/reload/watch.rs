//! Notices that the configuration files may have changed.
//!
//! Editors rename files, and Kubernetes swaps a link that is two steps away from the file. So this
//! module watches directories and takes any event as a hint. The content of the files decides.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use notify::event::{AccessKind, AccessMode, CreateKind, ModifyKind};
use notify::{Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use saltern_common::glob::has_wildcards;
use saltern_common::lock;

/// Files are read once they have been left alone for this long.
const QUIET: Duration = Duration::from_millis(250);
/// Files are read after this long at the latest, in case something else near them keeps changing.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const MAX_LINKS: usize = 16;

pub(super) struct Watch {
    watcher: Option<RecommendedWatcher>,
    sender: Sender<()>,
    pub(super) hints: Receiver<()>,
    /// The files that were written to and not closed since. This stands in for a read lease where
    /// the kernel gives none.
    unclosed: Arc<Mutex<HashSet<PathBuf>>>,
    burst: Option<Burst>,
}

/// When the first and the latest hint came since the files were last read.
#[derive(Clone, Copy)]
struct Burst {
    first: Instant,
    latest: Instant,
}

impl Watch {
    pub(super) fn new() -> Self {
        let (sender, hints) = crossbeam_channel::bounded(1);
        Self { watcher: None, sender, hints, unclosed: Arc::default(), burst: None }
    }

    /// Starts the watcher. That fails if no inotify instance is left, so it is part of preparing.
    pub(super) fn start(&mut self) -> notify::Result<()> {
        if self.watcher.is_some() {
            return Ok(());
        }

        let sender = self.sender.clone();
        let unclosed = Arc::clone(&self.unclosed);
        let on_event = move |event: notify::Result<Event>| {
            if let Ok(event) = event {
                track_writers(&event, &mut lock(&unclosed));
            }
            let _ = sender.try_send(());
        };

        // The default mask includes reads, so the master's own reading would count as a hint.
        let config = notify::Config::default()
            .with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE);
        self.watcher = Some(RecommendedWatcher::new(on_event, config)?);
        Ok(())
    }

    pub(super) fn stop(&mut self) {
        self.watcher = None;
        self.burst = None;
    }

    /// Watches the directories that hold `paths` now. A directory that was not watched before may
    /// have changed unseen, so it counts as a hint.
    pub(super) fn watch_paths(&mut self, paths: &[PathBuf]) {
        let Some(watcher) = &mut self.watcher else { return };
        let wanted: BTreeSet<_> = paths.iter().flat_map(|path| dirs_to_watch(path)).collect();
        let watched: BTreeSet<_> = watcher
            .watched_paths()
            .unwrap_or_default()
            .into_iter()
            .map(|watched| watched.path)
            .collect();

        for dir in watched.difference(&wanted) {
            let _ = watcher.unwatch(dir);
        }
        for dir in wanted.difference(&watched) {
            match watcher.watch(dir, RecursiveMode::NonRecursive) {
                Ok(()) => _ = self.sender.try_send(()),
                Err(error) => log::warn!("cannot watch {}: {error}", dir.display()),
            }
        }
    }

    /// Notes a hint, which makes the files due to be read.
    pub(super) fn note_hint(&mut self, now: Instant) {
        if self.watcher.is_some() {
            let first = self.burst.map_or(now, |burst| burst.first);
            self.burst = Some(Burst { first, latest: now });
        }
    }

    /// Returns when the files should be read, if there has been a hint.
    pub(super) fn read_time(&self) -> Option<Instant> {
        self.burst.map(|burst| (burst.latest + QUIET).min(burst.first + LONGEST_WAIT))
    }

    /// Forgets the hints so far, because the files are about to be read.
    pub(super) fn clear_hints(&mut self) {
        self.burst = None;
    }

    pub(super) fn is_unclosed(&self, path: &Path) -> bool {
        fs::canonicalize(path).is_ok_and(|path| lock(&self.unclosed).contains(&path))
    }
}

fn track_writers(event: &Event, unclosed: &mut HashSet<PathBuf>) {
    for path in &event.paths {
        match event.kind {
            EventKind::Modify(ModifyKind::Data(_)) => {
                unclosed.insert(path.clone());
            }
            // Only an empty file counts, because a new link gives this event and is never closed.
            EventKind::Create(CreateKind::File)
                if fs::symlink_metadata(path).is_ok_and(|file| file.len() == 0) =>
            {
                unclosed.insert(path.clone());
            }
            EventKind::Access(AccessKind::Close(AccessMode::Write))
            | EventKind::Remove(_)
            | EventKind::Modify(ModifyKind::Name(_)) => {
                unclosed.remove(path);
            }
            _ => {}
        }
    }
}

/// Returns the directories in which a change can alter what `path` leads to: the deepest one that
/// exists, and each that holds a link on the way.
fn dirs_to_watch(path: &Path) -> Vec<PathBuf> {
    let mut dirs = Vec::new();
    let mut here = PathBuf::from("/");
    // The components that are still to be followed are a stack, with the next one on top.
    let mut ahead: Vec<_> = path.iter().rev().map(PathBuf::from).collect();
    while let Some(component) = ahead.pop() {
        let next = here.join(&component);
        match fs::read_link(&next) {
            Ok(target) if dirs.len() < MAX_LINKS => {
                dirs.push(here.clone());
                ahead.extend(target.iter().rev().map(PathBuf::from));
            }
            _ if next.is_dir() && !has_wildcards(&component.to_string_lossy()) => {
                here = fs::canonicalize(&next).unwrap_or(next);
            }
            _ => break,
        }
    }
    dirs.push(here);
    dirs
}
