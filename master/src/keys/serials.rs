//! The serials of jobs. A minion drops a job whose serial is not above that of the last.
//!
//! In a cluster, a minion keeps its count as it moves from master to master. So there the serials
//! also rise with each microsecond, and every master keeps up with the one that is furthest ahead.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::sys::clock;

/// The publisher takes serials from this, and the key rotator reserves them on the disk ahead.
#[derive(Clone, Default)]
pub(crate) struct Serials(Arc<Counter>);

#[derive(Default)]
struct Counter {
    last: AtomicU64,
    /// How far the serials are ahead of the monotonic clock. It is 0 if they do not follow it.
    lead: AtomicU64,
}

impl Serials {
    pub(crate) fn after(latest: u64) -> Self {
        Self(Arc::new(Counter { last: latest.into(), lead: AtomicU64::new(0) }))
    }

    pub(crate) fn next(&self) -> u64 {
        self.0.last.fetch_max(self.latest(), Ordering::Relaxed);
        self.0.last.fetch_add(1, Ordering::Relaxed) + 1
    }

    /// No job has had a higher serial.
    pub(crate) fn latest(&self) -> u64 {
        let last = self.0.last.load(Ordering::Relaxed);
        match self.0.lead.load(Ordering::Relaxed) {
            0 => last,
            lead => last.max(microseconds().saturating_add(lead)),
        }
    }

    /// Makes the serials run on from `serial` with the clock, unless they are ahead of it.
    pub(crate) fn keep_up_with(&self, serial: u64) {
        self.0.lead.fetch_max(serial.saturating_sub(microseconds()), Ordering::Relaxed);
    }
}

fn microseconds() -> u64 {
    clock::monotonic().as_micros() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_master_whose_clock_is_behind_numbers_above_one_that_it_has_heard() {
        let [ahead, behind] = [Serials::default(), Serials::default()];
        ahead.keep_up_with(1 << 60);
        behind.keep_up_with(1 << 50);
        let sent = ahead.next();
        behind.keep_up_with(ahead.latest());
        ahead.keep_up_with(1 << 50);
        assert!(behind.next() > sent);
        assert!(ahead.next() > sent);
    }
}
