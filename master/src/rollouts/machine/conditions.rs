//! What a rollout must know of the world outside it.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_config::services::Policy;

use super::progress::Progress;
use crate::members::availability::Group;

/// The time, the settings and the state of the fleet, as they are at one moment.
pub(crate) struct Conditions<'a> {
    pub(crate) now: Timestamp,
    pub(crate) policy: Policy,
    /// The time between routine checks. It is `None` for a job, whose members are never checked.
    pub(crate) drift_check: Option<Duration>,
    /// Whether the sources are being edited, or are not known. No check or turn begins meanwhile.
    pub(crate) is_unsettled: bool,
    /// The nodegroups that must keep some members alive.
    pub(crate) groups: &'a [Group],
    pub(crate) is_up: &'a dyn Fn(&MinionId) -> bool,
    /// The members that other rollouts have down.
    pub(crate) down_elsewhere: &'a BTreeMap<MinionId, DownFor>,
    /// Returns evenly spread numbers that do not repeat, for tickets and for the splay.
    pub(crate) random: &'a dyn Fn() -> u64,
}

/// Why a rollout has a member down. If several rollouts have, the greatest reason counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DownFor {
    Failure,
    Turn,
}

impl Conditions<'_> {
    /// Whether this is the rollout of a service, whose members are checked before their turns.
    pub(crate) fn has_checks(&self) -> bool {
        self.drift_check.is_some()
    }

    pub(super) fn takes_part(&self, id: &MinionId, member: &Progress) -> bool {
        member.is_targeted() && (self.is_up)(id)
    }

    /// Whether turns wait for this member's check.
    pub(super) fn awaits_check(&self, id: &MinionId, member: &Progress) -> bool {
        self.has_checks()
            && member.check.is_pending()
            && !member.is_in_turn()
            && self.takes_part(id, member)
    }
}
