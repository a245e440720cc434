//! Which events a minion may cause, and how many.

use saltern_common::glob;

pub(crate) const MAX_BATCH: usize = 10_000;
pub(crate) const MAX_TAG: usize = 4096;

/// Listeners take these tags as the master's own word.
const RESERVED: [&str; 14] = [
    "salt/job/*/publish",
    "salt/job/*/new",
    "salt/job/*/return",
    "salt/job/*/ret/*",
    "salt/batch/*",
    "salt/key",
    "salt/auth",
    "salt/presence/*",
    "salt/run/*",
    "salt/cloud/*",
    "salt/cluster/*",
    "salt/wheel/*",
    "saltern/*",
    "key",
];

/// A blank line ends a tag on the bus, so one inside it could smuggle in a reserved tag.
pub(crate) fn is_open_to_minions(tag: &str) -> bool {
    tag.len() <= MAX_TAG
        && !tag.contains(char::is_control)
        && !RESERVED.iter().any(|reserved| glob::matches(reserved, tag))
}
