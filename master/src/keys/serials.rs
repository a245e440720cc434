//! The serials of jobs. A minion drops a job whose serial is not above that of the last.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// The publisher takes serials from this, and the key rotator reserves them on the disk ahead.
#[derive(Clone, Default)]
pub(crate) struct Serials(Arc<AtomicU64>);

impl Serials {
    pub(crate) fn after(latest: u64) -> Self {
        Self(Arc::new(latest.into()))
    }

    pub(crate) fn next(&self) -> u64 {
        self.0.fetch_add(1, Ordering::Relaxed) + 1
    }

    pub(crate) fn latest(&self) -> u64 {
        self.0.load(Ordering::Relaxed)
    }
}
