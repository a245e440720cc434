//! Keeps a trouble that lasts from filling the log.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use saltern_common::lock;

const INTERVAL: Duration = Duration::from_secs(10);

/// Allows one log line for each topic in each interval, however often the trouble occurs.
#[derive(Default)]
pub(crate) struct Throttle(Mutex<BTreeMap<&'static str, Instant>>);

/// Reports only the first failure in a row, of a step that is tried again and again.
#[derive(Default)]
pub(crate) struct Outage {
    has_begun: bool,
}

impl Throttle {
    pub(crate) fn allows(&self, topic: &'static str, now: Instant) -> bool {
        let mut last = lock(&self.0);
        let is_due = last.get(topic).is_none_or(|last| now >= *last + INTERVAL);
        if is_due {
            last.insert(topic, now);
        }
        is_due
    }
}

impl Outage {
    /// Returns the error, if the try before this one succeeded.
    pub(crate) fn begins<E>(&mut self, result: Result<(), E>) -> Option<E> {
        let had_begun = std::mem::replace(&mut self.has_begun, result.is_err());
        result.err().filter(|_| !had_begun)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_of_a_run_is_told() {
        let throttle = Throttle::default();
        let start = Instant::now();
        let allows = |seconds| throttle.allows("one", start + Duration::from_secs(seconds));
        assert_eq!([0, 0, 9, 10, 19].map(allows), [true, false, false, true, false]);
        assert!(throttle.allows("another", start));

        let mut outage = Outage::default();
        let told = [Err(1), Err(2), Ok(()), Err(3)].map(|result| outage.begins(result));
        assert_eq!(told, [Some(1), None, None, Some(3)]);
    }
}
