//! Tells whether a file has changed.

use std::fs::{self, Metadata};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use jiff::Timestamp;

/// File times are coarse, so a file this fresh could change again and keep its stamp.
const SETTLING_SECONDS: i64 = 2;

/// What tells one version of a file from another. It holds the change time, because no tool can
/// set that back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct FileStamp {
    device: u64,
    inode: u64,
    size: u64,
    changed_seconds: i64,
    changed_nanos: i64,
}

impl FileStamp {
    pub(super) fn of(file: &Metadata) -> Self {
        Self {
            device: file.dev(),
            inode: file.ino(),
            size: file.size(),
            changed_seconds: file.ctime(),
            changed_nanos: file.ctime_nsec(),
        }
    }

    pub(crate) fn of_path(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().as_ref().map(Self::of)
    }

    /// Whether any change after `time` is sure to give another stamp.
    pub(crate) fn had_settled_by(self, time: Timestamp) -> bool {
        self.changed_seconds + SETTLING_SECONDS < time.as_second()
    }
}
