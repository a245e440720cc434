//! What a rollout must know of the world outside it.

use std::cell::RefCell;
use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_config::services::Policy;
use saltern_config::strategy::Strategy;

use super::progress::{DownFor, Seen};
use crate::members::availability::Availability;

/// The time, the settings and the state of the fleet, as they are at one moment.
pub(crate) struct Conditions<'a> {
    /// The name of the rollout.
    pub(crate) name: &'a str,
    pub(crate) now: Timestamp,
    pub(crate) policy: Policy,
    pub(crate) strategy: &'a Strategy,
    /// The time between routine checks. It is `None` for a job, whose members are never checked.
    pub(crate) drift_check: Option<Duration>,
    /// Whether the sources are being edited, or are not known. No check or turn begins meanwhile.
    pub(crate) is_unsettled: bool,
    /// The nodegroups that must keep some members alive.
    pub(crate) availability: &'a RefCell<Availability>,
    pub(crate) is_up: &'a dyn Fn(&MinionId) -> bool,
    /// Whether a member counts as alive, even if it has yet to connect after the master's start.
    pub(crate) is_expected: &'a dyn Fn(&MinionId) -> bool,
    /// Why other rollouts have a member down, if any has.
    pub(crate) down_elsewhere: &'a dyn Fn(&MinionId) -> Option<DownFor>,
    /// Returns evenly spread numbers that do not repeat, for tickets and for the splay.
    pub(crate) random: &'a dyn Fn() -> u64,
}

impl Conditions<'_> {
    pub(crate) fn see(&self, id: &MinionId) -> Seen {
        Seen {
            is_up: (self.is_up)(id),
            is_expected: (self.is_expected)(id),
            has_turn_elsewhere: (self.down_elsewhere)(id) == Some(DownFor::Turn),
        }
    }
}
