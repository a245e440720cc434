//! Keeps refusals, which anyone can cause, from filling the disk. This does no I/O.

use std::collections::HashSet;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use saltern_common::audit::{AuditEntry, UNKNOWN_USER};

const PERIOD: Duration = Duration::from_secs(60);
const MAX_PER_PERIOD: usize = 600;

/// Strangers are counted apart, so that they cannot crowd out the refusals of known users.
#[derive(Default)]
pub(super) struct Refusals {
    began: Option<Instant>,
    hasher: RandomState,
    of_strangers: HashSet<u64>,
    of_users: HashSet<u64>,
    omitted: u64,
}

impl Refusals {
    /// Whether this refusal is new in its period, and there is room for it.
    pub(super) fn admits(&mut self, entry: &AuditEntry) -> bool {
        let is_stranger = entry.user == UNKNOWN_USER;
        let seen = if is_stranger { &mut self.of_strangers } else { &mut self.of_users };
        let digest = self.hasher.hash_one((&entry.user, &entry.action, &entry.details));
        let is_admitted = seen.len() < MAX_PER_PERIOD && seen.insert(digest);
        if !is_admitted {
            self.omitted += 1;
        }
        is_admitted
    }

    /// Begins a new period if it is time, and then returns how many refusals the last left out.
    pub(super) fn end_period(&mut self, now: Instant) -> u64 {
        if now < *self.began.get_or_insert(now) + PERIOD {
            return 0;
        }
        std::mem::replace(self, Self { began: Some(now), ..Self::default() }).omitted
    }
}

#[cfg(test)]
mod tests {
    use saltern_common::Map;

    use super::*;

    #[test]
    fn a_flood_from_strangers_is_counted_and_hides_no_user() {
        let refusal = |user, cause: usize| AuditEntry::refusal(user, "job", Map::new(), cause);
        let start = Instant::now();
        let mut refusals = Refusals::default();
        assert_eq!(refusals.end_period(start), 0);
        let flood = (0..1000).filter(|cause| refusals.admits(&refusal(UNKNOWN_USER, *cause)));
        assert_eq!(flood.count(), MAX_PER_PERIOD);
        assert!(refusals.admits(&refusal("bob", 1)));
        assert!(!refusals.admits(&refusal("bob", 1)));
        assert_eq!(refusals.end_period(start + PERIOD), 401);
        assert!(refusals.admits(&refusal("bob", 1)));
    }
}
