//! Whether this master may do what only one master may do.

use std::sync::{Arc, Mutex};
use std::time::Instant;

use saltern_common::lock;

/// This goes by the clock, so a leader that was frozen knows at once that its time is over. The
/// default never ends, and is that of a master that is in no cluster.
#[derive(Clone, Default)]
pub(crate) struct Lead(Arc<Mutex<Option<Instant>>>);

impl Lead {
    pub(crate) fn is_held(&self) -> bool {
        lock(&self.0).is_none_or(|until| Instant::now() < until)
    }

    pub(crate) fn hold_until(&self, until: Instant) {
        *lock(&self.0) = Some(until);
    }

    pub(crate) fn give_up(&self) {
        self.hold_until(Instant::now());
    }
}
