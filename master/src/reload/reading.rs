//! Reads the configuration files, and notices those that someone is still writing.

use std::cell::RefCell;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use saltern_common::Map;
use saltern_config::{Files, Problem, read_plainly};

use super::queue::Digest;
use crate::sys::os::{self, Lease};

/// How long a reload waits for a program to finish writing a file.
const WRITER_TIMEOUT: Duration = Duration::from_secs(1);
const RETRY_INTERVAL: Duration = Duration::from_millis(5);

/// The configuration files, as they were at one moment.
pub(crate) struct Reading {
    pub(crate) files: Files,
    /// The digest of the paths, the contents and the errors, by which a change is known.
    pub(super) digest: Digest,
    pub(super) being_written: Vec<PathBuf>,
    /// The files of which the kernel would not say whether they are being written.
    pub(super) unverified: Vec<PathBuf>,
}

/// What is gathered while the files are read.
#[derive(Default)]
struct Notes {
    hasher: DefaultHasher,
    being_written: Vec<PathBuf>,
    unverified: Vec<PathBuf>,
}

impl Reading {
    pub(crate) fn read(dir: &Path, overrides: &Map) -> Self {
        let notes = RefCell::new(Notes::default());
        let files = Files::read_with(dir, &|path, file, limit| {
            // While the lease is held no writer can begin, so what is read is a finished file.
            let lease = os::read_lease(file);
            let bytes = read_plainly(path, file, limit)?;

            let mut notes = notes.borrow_mut();
            (path, &bytes).hash(&mut notes.hasher);
            match lease {
                Lease::Held => {}
                Lease::BeingWritten => notes.being_written.push(path.into()),
                Lease::Unavailable => notes.unverified.push(path.into()),
            }
            Ok(bytes)
        });

        let Notes { mut hasher, being_written, unverified } = notes.into_inner();
        for error in &files.errors {
            error.to_string().hash(&mut hasher);
        }
        Self {
            files: files.with_overrides(overrides),
            digest: hasher.finish(),
            being_written,
            unverified,
        }
    }

    /// Reads the files once their writers have had a moment to finish. Half a file can be valid, so
    /// a file that is still open for writing is an error.
    pub(super) fn read_when_closed(dir: &Path, overrides: &Map) -> Self {
        let deadline = Instant::now() + WRITER_TIMEOUT;
        let mut reading = Self::read(dir, overrides);
        while !reading.being_written.is_empty() && Instant::now() < deadline {
            thread::sleep(RETRY_INTERVAL);
            reading = Self::read(dir, overrides);
        }

        if !reading.being_written.is_empty() {
            // The digest is spoilt, so that the same bytes are a change once the file is closed.
            reading.digest = !reading.digest;
        }
        for path in reading.being_written.drain(..) {
            let message =
                "a program still has the file open for writing; try again when it is done";
            reading.files.errors.push(Problem::at(&path, None, message));
        }
        reading
    }

    /// Returns the files that were read or are broken, and the patterns that may match more.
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

/// Returns the digest of a fixed sample. Rust's hasher may change from one compiler to the next, so
/// two binaries can compare their digests only if they agree on this one.
pub(crate) fn sample_digest() -> Digest {
    let mut hasher = DefaultHasher::new();
    (Path::new("/etc/salt/master"), b"bytes".to_vec(), "an error").hash(&mut hasher);
    hasher.finish()
}
