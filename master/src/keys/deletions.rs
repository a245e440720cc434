//! When the publish key is rotated after minions' keys were deleted.

use std::time::{Duration, Instant};

/// A rotation makes the whole fleet sign in, so it waits until deletions have paused this long.
const QUIET: Duration = Duration::from_secs(5);
/// A deleted minion can read jobs until the rotation, so that waits no longer than this.
const LONGEST_DELAY: Duration = Duration::from_secs(60);

/// The deletions that the next rotation is for.
pub(crate) struct Deletions {
    first: Instant,
    latest: Instant,
}

impl Deletions {
    /// Adds one to those `before` it.
    pub(crate) fn after(before: Option<Self>, now: Instant) -> Self {
        Self { first: before.map_or(now, |before| before.first), latest: now }
    }

    pub(crate) fn is_due(&self) -> bool {
        self.latest.elapsed() >= QUIET || self.first.elapsed() >= LONGEST_DELAY
    }
}
