//! Job ids.

use std::fmt;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// How many jids, a microsecond apart, are reserved for the jobs that one event may start.
pub const JOBS_PER_EVENT: u32 = 64;

/// A job id that is safe inside an event tag. Usually the UTC time as 20 digits.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Jid(String);

impl Jid {
    /// Accepts letters, `_` and `-` as well as digits, because callers may choose their own jids.
    pub fn parse(text: &str) -> Option<Self> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_-".contains(&byte);
        let is_valid = (1..=128).contains(&text.len()) && text.bytes().all(is_allowed);
        is_valid.then(|| Self(text.into()))
    }

    pub fn at(time: Timestamp) -> Self {
        Self(time.strftime("%Y%m%d%H%M%S%6f").to_string())
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for Jid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Hands out times for jids that rise even when the clock stands still or steps back.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct JidSequence {
    last_microsecond: i64,
}

impl JidSequence {
    /// Goes on from a sequence whose [`last_microsecond`](Self::last_microsecond) this was.
    pub fn after(last_microsecond: i64) -> Self {
        Self { last_microsecond }
    }

    pub fn last_microsecond(&self) -> i64 {
        self.last_microsecond
    }

    /// Reserves `count` consecutive microseconds, and returns the first.
    pub fn reserve(&mut self, now: Timestamp, count: u32) -> Timestamp {
        let first = now.as_microsecond().max(self.last_microsecond + 1);
        self.last_microsecond = first + i64::from(count) - 1;
        Timestamp::from_microsecond(first).unwrap_or(now)
    }

    /// Does as [`reserve`](Self::reserve), for one of several sequences that must never meet. Time
    /// is cut into blocks of 64 microseconds, and of each `slots` blocks this one has `slot`.
    pub fn reserve_in_slot(
        &mut self,
        now: Timestamp,
        count: u32,
        slot: u32,
        slots: u32,
    ) -> Timestamp {
        const BLOCK: i64 = JOBS_PER_EVENT as i64;
        let round = BLOCK * i64::from(slots);
        let earliest = now.as_microsecond().max(self.last_microsecond + 1);
        let into_round = (earliest - BLOCK * i64::from(slot)).rem_euclid(round);
        if into_round + i64::from(count) > BLOCK {
            self.last_microsecond = earliest + round - into_round - 1;
        }
        self.reserve(now, count)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn jids_rise_when_the_clock_steps_back() {
        let mut sequence = JidSequence::default();
        let jids = ["2026-01-02T03:04:05Z", "2026-01-01T00:00:00Z"]
            .map(|now| Jid::at(sequence.reserve(now.parse().unwrap(), 1)).0);
        assert_eq!(jids, ["20260102030405000000", "20260102030405000001"]);
    }

    #[test]
    fn a_jid_cannot_reach_into_a_path_or_tag() {
        assert_eq!(["", "../x", "1/new", "1\n\n"].map(Jid::parse), [None, None, None, None]);
    }

    #[test]
    fn sequences_in_different_slots_never_share_a_microsecond() {
        let mut taken = std::collections::HashSet::new();
        for slot in 0..8 {
            let mut sequence = JidSequence::default();
            for step in 0..1000 {
                let now = Timestamp::from_microsecond(1_000_000 + step * 7).unwrap();
                let count = if step % 5 == 0 { 64 } else { 1 };
                let first = sequence.reserve_in_slot(now, count, slot, 8);
                assert!(first >= now);
                assert!((0..count).all(|n| taken.insert(first.as_microsecond() + i64::from(n))));
            }
        }
    }
}
