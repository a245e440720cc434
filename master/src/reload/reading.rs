//! Reads the configuration files, and notices those that someone is still writing.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use saltern_common::Map;
use saltern_config::{Files, Problem, read_plainly};

use super::machine::Digest;
use crate::os::{self, Lease};

const WRITER_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Reading {
    pub(crate) files: Files,
    pub(super) digest: Digest,
    pub(super) being_written: Vec<PathBuf>,
    /// The files for which the kernel would not say.
    pub(super) unverified: Vec<PathBuf>,
}

impl Reading {
    pub(crate) fn take(dir: &Path, overrides: &Map) -> Self {
        let notes = RefCell::new((DefaultHasher::new(), Vec::new(), Vec::new()));
        let files = Files::read_with(dir, &|path, file, limit| {
            // While the lease is held no writer can begin, so what is read is a finished file.
            let lease = os::read_lease(file);
            let bytes = read_plainly(path, file, limit)?;
            let (hasher, being_written, unverified) = &mut *notes.borrow_mut();
            (path, &bytes).hash(hasher);
            match lease {
                Lease::Held => {}
                Lease::BeingWritten => being_written.push(path.into()),
                Lease::Unavailable => unverified.push(path.into()),
            }
            Ok(bytes)
        });
        let (mut hasher, being_written, unverified) = notes.into_inner();
        files.errors.iter().for_each(|error| error.to_string().hash(&mut hasher));
        Self {
            files: files.with_overrides(overrides),
            digest: hasher.finish(),
            being_written,
            unverified,
        }
    }

    /// Gives writers a moment to finish. Half a file can be valid, so one still open is an error.
    pub(super) fn settled(dir: &Path, overrides: &Map) -> Self {
        let deadline = Instant::now() + WRITER_PATIENCE;
        let mut reading = Self::take(dir, overrides);
        while !reading.being_written.is_empty() && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(5));
            reading = Self::take(dir, overrides);
        }
        let problem = |path: PathBuf| {
            Problem::at(
                &path,
                None,
                "a program still has the file open for writing; try again when it is done",
            )
        };
        if !reading.being_written.is_empty() {
            // So that the same bytes are news once their writer has closed the file.
            reading.digest = !reading.digest;
        }
        reading.files.errors.extend(reading.being_written.drain(..).map(problem));
        reading
    }

    /// The files that were read, and the patterns under which more may appear.
    pub(super) fn paths(&self) -> Vec<PathBuf> {
        let broken =
            self.files.errors.iter().filter_map(|error| error.file.as_ref().map(PathBuf::from));
        let read = self
            .files
            .sources
            .iter()
            .map(|source| source.path.clone())
            .filter(|path| path.is_absolute());
        self.files.patterns.iter().cloned().chain(read).chain(broken).collect()
    }
}

/// Rust's hasher may change from one compiler to the next. Binaries that agree on this have the same.
pub(crate) fn sample_digest() -> Digest {
    let mut hasher = DefaultHasher::new();
    (Path::new("/etc/salt/master"), b"bytes".to_vec(), "an error").hash(&mut hasher);
    hasher.finish()
}
