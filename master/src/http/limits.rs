//! Limits how often each caller may ask, and how often anyone may fail to sign in. This does no
//! I/O.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::time::{Duration, Instant};

const MAX_TRACKED: usize = 10_000;

/// What is being counted.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) enum Counted {
    /// The requests of one token or login.
    Requests(String),
    /// The wrong tokens and passwords from one address.
    FailuresFrom(IpAddr),
    /// The passwords that are tried for one name, from wherever.
    FailuresFor(String),
}

/// Each count is kept as the time at which it will have drained to nothing.
#[derive(Default)]
pub(super) struct Limits(HashMap<Counted, Instant>);

impl Counted {
    /// One site has a whole network of IPv6 addresses.
    pub(super) fn failures_from(address: IpAddr) -> Self {
        Self::FailuresFrom(match address {
            IpAddr::V6(full) => Ipv6Addr::from_bits(full.to_bits() >> 64 << 64).into(),
            IpAddr::V4(_) => address,
        })
    }

    /// Returns how many are allowed at once, and the time after which one more is.
    fn allowance(&self) -> (u32, Duration) {
        match self {
            Self::Requests(_) => (500, Duration::from_millis(20)),
            Self::FailuresFrom(_) | Self::FailuresFor(_) => (10, Duration::from_secs(30)),
        }
    }
}

impl Limits {
    /// Counts one, unless that would be one too many.
    pub(super) fn take(&mut self, counted: &Counted, now: Instant) -> bool {
        if self.0.len() >= MAX_TRACKED && !self.0.contains_key(counted) {
            self.0.retain(|_, drained| *drained > now);
            // Strangers who fill the table must not shut out those who have a token.
            if self.0.len() >= MAX_TRACKED && !matches!(counted, Counted::Requests(_)) {
                return false;
            }
        }
        let (burst, interval) = counted.allowance();
        let drained = self.0.entry(counted.clone()).or_insert(now);
        let next = now.max(*drained) + interval;
        let is_allowed = next <= now + interval * burst;
        if is_allowed {
            *drained = next;
        }
        is_allowed
    }

    /// A password is counted before it is checked, so that many cannot be tried at once.
    pub(super) fn give_back(&mut self, counted: &Counted) {
        if let Some(drained) = self.0.get_mut(counted) {
            *drained = drained.checked_sub(counted.allowance().1).unwrap_or(*drained);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_network_has_ten_tries_and_then_one_each_half_minute() {
        let start = Instant::now();
        let mut limits = Limits::default();
        let from = |host: u16| {
            Counted::failures_from(Ipv6Addr::new(0xfd00, 0, 0, 0, 0, 0, 0, host).into())
        };
        assert_eq!((0..20).filter(|host| limits.take(&from(*host), start)).count(), 10);
        limits.give_back(&from(1));
        assert_eq!(
            [0, 0, 30, 30].map(|s| limits.take(&from(1), start + Duration::from_secs(s))),
            [true, false, true, false]
        );
    }
}
