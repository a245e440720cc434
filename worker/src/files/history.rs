//! Tells a root that is away from one that was never there.
//!
//! Sites name roots that do not exist or may not be read, and Salt takes those as empty. But a minion
//! deletes the modules and files that a list lacks, so a root that has been served must not seem empty
//! for a moment. Empty files remember this for all workers. If they cannot be written, a root is
//! taken as Salt takes it.

use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{fs, io};

use saltern_common::crypto::HashType;
use saltern_config::Config;
use saltern_store::disk::{self, Draft, PRIVATE_FILE};

use super::links::real_path;
use super::walk::is_absence;

/// A root that has been missing for this long is taken to have been removed on purpose.
const ABSENCE_GRACE: Duration = Duration::from_secs(60);

pub(super) struct History<'a> {
    root: &'a Path,
    listed: PathBuf,
    missed: PathBuf,
}

impl<'a> History<'a> {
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
        // It went before it was first missed, and no later than the last change of its parent.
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
