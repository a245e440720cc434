//! Notices that the configuration files may have changed.
//!
//! Editors rename, and Kubernetes swaps a link that is two steps away from the file. So this watches
//! directories, takes any event as a hint, and leaves it to the files' content to decide.

use std::collections::{BTreeSet, HashSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, Sender};
use notify::event::{AccessKind, AccessMode, CreateKind, ModifyKind};
use notify::{Event, EventKind, EventKindMask, RecommendedWatcher, RecursiveMode, Watcher};
use saltern_common::glob::has_wildcards;

/// Files are read once they have been left alone for this long...
const QUIET: Duration = Duration::from_millis(250);
/// ...or after this long, if something else in their directory never rests.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
const MAX_LINKS: usize = 16;

pub(super) struct Watch {
    watcher: Option<RecommendedWatcher>,
    sender: Sender<()>,
    pub(super) hints: Receiver<()>,
    /// Written to and not closed since. This stands in where the kernel gives us no lease.
    unclosed: Arc<Mutex<HashSet<PathBuf>>>,
    /// The first and the latest hint since the files were read.
    stirred: Option<(Instant, Instant)>,
}

impl Watch {
    pub(super) fn new() -> Self {
        let (sender, hints) = crossbeam_channel::bounded(1);
        Self { watcher: None, sender, hints, unclosed: Arc::default(), stirred: None }
    }

    /// Can fail, for want of an inotify instance, so it is part of preparing.
    pub(super) fn start(&mut self) -> notify::Result<()> {
        if self.watcher.is_none() {
            let (sender, unclosed) = (self.sender.clone(), Arc::clone(&self.unclosed));
            let on_event = move |event: notify::Result<Event>| {
                event.iter().for_each(|event| {
                    track(event, &mut unclosed.lock().unwrap_or_else(PoisonError::into_inner))
                });
                let _ = sender.try_send(());
            };
            // The default mask includes reads, and our own would wake us.
            let config = notify::Config::default()
                .with_event_kinds(EventKindMask::CORE | EventKindMask::ACCESS_CLOSE);
            self.watcher = Some(RecommendedWatcher::new(on_event, config)?);
        }
        Ok(())
    }

    pub(super) fn stop(&mut self) {
        (self.watcher, self.stirred) = (None, None);
    }

    /// Watches the directories that hold `paths` now. A new one may have changed unseen, so it counts
    /// as a hint.
    pub(super) fn arm(&mut self, paths: &[PathBuf]) {
        let Some(watcher) = &mut self.watcher else { return };
        let wanted: BTreeSet<_> = paths.iter().flat_map(|path| directories(path)).collect();
        let watched: BTreeSet<_> = watcher
            .watched_paths()
            .unwrap_or_default()
            .into_iter()
            .map(|watched| watched.path)
            .collect();
        watched.difference(&wanted).for_each(|dir| _ = watcher.unwatch(dir));
        for dir in wanted.difference(&watched) {
            match watcher.watch(dir, RecursiveMode::NonRecursive) {
                Ok(()) => _ = self.sender.try_send(()),
                Err(error) => log::warn!("cannot watch {}: {error}", dir.display()),
            }
        }
    }

    pub(super) fn stir(&mut self, now: Instant) {
        self.stirred =
            self.watcher.as_ref().map(|_| (self.stirred.map_or(now, |(first, _)| first), now));
    }

    /// When the files should be read, if anything has stirred.
    pub(super) fn due(&self) -> Option<Instant> {
        self.stirred.map(|(first, latest)| (latest + QUIET).min(first + LONGEST_WAIT))
    }

    pub(super) fn rest(&mut self) {
        self.stirred = None;
    }

    pub(super) fn is_unclosed(&self, path: &Path) -> bool {
        fs::canonicalize(path).is_ok_and(|path| {
            self.unclosed.lock().unwrap_or_else(PoisonError::into_inner).contains(&path)
        })
    }
}

fn track(event: &Event, unclosed: &mut HashSet<PathBuf>) {
    for path in &event.paths {
        match event.kind {
            EventKind::Modify(ModifyKind::Data(_)) => _ = unclosed.insert(path.clone()),
            // A link is created too, and never closed.
            EventKind::Create(CreateKind::File)
                if fs::symlink_metadata(path).is_ok_and(|file| file.len() == 0) =>
            {
                _ = unclosed.insert(path.clone())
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

/// The directories in which a change can alter what `path` leads to: the deepest one that exists,
/// and each that holds a link on the way.
fn directories(path: &Path) -> Vec<PathBuf> {
    let (mut dirs, mut here) = (Vec::new(), PathBuf::from("/"));
    let mut ahead: Vec<_> = path.iter().rev().map(PathBuf::from).collect();
    while let Some(step) = ahead.pop() {
        let next = here.join(&step);
        match fs::read_link(&next) {
            Ok(target) if dirs.len() < MAX_LINKS => {
                dirs.push(here.clone());
                ahead.extend(target.iter().rev().map(PathBuf::from));
            }
            _ if next.is_dir() && !has_wildcards(&step.to_string_lossy()) => {
                here = fs::canonicalize(&next).unwrap_or(next)
            }
            _ => break,
        }
    }
    dirs.push(here);
    dirs
}
