//! The time for deadlines that are also stored and shown. It never steps back.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use nix::time::{ClockId, clock_gettime};
use saltern_common::lock;

/// The latest reading, and when it was taken.
static LAST: Mutex<Option<(Instant, Timestamp)>> = Mutex::new(None);

/// The system's clock, unless that has been set back; then it runs on from where it was.
pub(crate) fn now() -> Timestamp {
    let mut last = lock(&LAST);
    let instant = Instant::now();
    let wall = Timestamp::now();
    let now = last.map_or(wall, |(then, was)| wall.max(was + (instant - then)));
    *last = Some((instant, now));
    now
}

/// Runs on from `time`, which the binary before this one read at `then` on the monotonic clock.
pub(crate) fn resume(time: Timestamp, then: Duration) {
    *lock(&LAST) = Some((Instant::now(), time + monotonic().saturating_sub(then)));
}

/// The time since boot, which stays comparable across `exec`.
pub(crate) fn monotonic() -> Duration {
    clock_gettime(ClockId::CLOCK_MONOTONIC).map(Into::into).unwrap_or_default()
}
