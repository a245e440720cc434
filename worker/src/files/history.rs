//! Tells a root that has gone missing from one that was never there.
//!
//! Sites name roots that do not exist or may not be read, and Salt takes those as empty. But a
//! minion deletes the modules and files that a list lacks, so a root that has been served must not
//! seem empty for a moment. Empty files, the marks, remember this for all workers. If the marks
//! cannot be written, a root is taken as Salt takes it.

use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, io};

use saltern_common::crypto::HashType;
use saltern_config::Config;
use saltern_store::disk::{self, Draft, PRIVATE_FILE};

use super::links::real_path;
use super::stamp::FileStamp;
use super::walk::is_absence;
use crate::cache::{self, Cache};

/// A root that has been missing for this long is taken to have been removed on purpose.
const ABSENCE_GRACE: Duration = Duration::from_secs(60);
/// Other workers change the marks too, so this worker relies on its own writes only for so long.
const MARK_LIFETIME: Duration = Duration::from_secs(1);
const MAX_MARKED_ROOTS: usize = 1000;

/// Checks the roots of pillar requests, for one `stat` each while they are in place.
pub(crate) struct RootGuard {
    /// The roots that this worker has marked as listed, with their stamps and the time.
    marked: Cache<PathBuf, (FileStamp, Instant)>,
}

impl Default for RootGuard {
    fn default() -> Self {
        Self { marked: cache::with_capacity(MAX_MARKED_ROOTS) }
    }
}

impl RootGuard {
    /// Notes that `root` is being served. Fails if it has been served, is missing, and may yet
    /// come back.
    pub(crate) fn check(&self, config: &Config, root: &Path, now: Instant) -> io::Result<()> {
        let Some(dir) = fs::metadata(root).ok().filter(fs::Metadata::is_dir) else {
            self.marked.remove(root);
            return RootHistory::of(config, root).ensure_not_away();
        };
        let stamp = FileStamp::of(&dir);
        let is_marked = self.marked.get(root).is_some_and(|(marked_stamp, marked_at)| {
            marked_stamp == stamp && now < marked_at + MARK_LIFETIME
        });
        if !is_marked {
            RootHistory::of(config, root).note_listed();
            self.marked.insert(root.into(), (stamp, now));
        }
        Ok(())
    }
}

/// The marks of one root.
pub(super) struct RootHistory<'a> {
    root: &'a Path,
    /// This file exists if the root has been served.
    listed: PathBuf,
    /// This file was made when the root was first found missing.
    missed: PathBuf,
}

impl<'a> RootHistory<'a> {
    pub(super) fn of(config: &Config, root: &'a Path) -> Self {
        let name = HashType::Sha256.hex(root.as_os_str().as_encoded_bytes()).unwrap_or_default();
        let mark = config.cachedir.join("saltern/roots").join(name);
        Self { root, listed: mark.with_extension("listed"), missed: mark.with_extension("missed") }
    }

    pub(super) fn was_listed(&self) -> bool {
        self.listed.exists()
    }

    pub(super) fn note_listed(&self) {
        create(&self.listed);
        let _ = disk::remove(&self.missed);
    }

    /// Fails if the root has been listed, is missing, and may yet come back.
    pub(super) fn ensure_not_away(&self) -> io::Result<()> {
        let is_missing = fs::metadata(self.root).is_err_and(|error| is_absence(&error));
        if !is_missing || !self.was_listed() {
            return Ok(());
        }
        create(&self.missed);
        // The root went before it was first missed, and no later than its parent last changed.
        let real_root = real_path(self.root);
        let parent = real_root.ancestors().find(|dir| dir.exists());
        if is_recent(&self.missed) && parent.is_some_and(is_recent) {
            return Err(io::Error::other(format!(
                "{} has gone; if it stays away for {} s, it counts as empty",
                self.root.display(),
                ABSENCE_GRACE.as_secs()
            )));
        }
        let _ = disk::remove(&self.listed);
        Ok(())
    }
}

fn create(mark: &Path) {
    if !mark.exists() {
        let _ = Draft::new(mark, b"", PRIVATE_FILE).and_then(Draft::create);
    }
}

fn is_recent(path: &Path) -> bool {
    let modified = fs::metadata(path).and_then(|file| file.modified());
    modified.is_ok_and(|time| time.elapsed().unwrap_or_default() < ABSENCE_GRACE)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_root_in_place_is_marked_once_a_second_and_is_missed_at_once() {
        let dir = tempfile::tempdir().unwrap();
        let config = crate::test_config(dir.path());
        let root = dir.path().join("pillar");
        let aside = dir.path().join("aside");
        let history = RootHistory::of(&config, &root);
        let guard = RootGuard::default();
        let start = Instant::now();
        let later = start + MARK_LIFETIME;

        guard.check(&config, &root, start).expect("it has never been there");
        fs::create_dir(&root).unwrap();
        guard.check(&config, &root, start).unwrap();
        fs::remove_file(&history.listed).unwrap();
        guard.check(&config, &root, start).unwrap();
        assert!(!history.was_listed(), "the marks were touched again");
        guard.check(&config, &root, later).unwrap();
        assert!(history.was_listed());

        fs::rename(&root, &aside).unwrap();
        assert!(guard.check(&config, &root, later).is_err());
        assert!(RootGuard::default().check(&config, &root, later).is_err(), "in another worker");
        fs::rename(&aside, &root).unwrap();
        guard.check(&config, &root, later).unwrap();
        assert!(!history.missed.exists());
    }
}
