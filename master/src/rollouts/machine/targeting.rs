//! Who a rollout's members are, as its target and the accepted keys change.

use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;

use super::events::{RolloutEvent, RolloutStep};
use super::progress::{Check, Phase, Progress};
use super::rollout::Rollout;

/// How long an unfinished member is kept after the target has stopped matching it.
pub(super) const GRACE_PERIOD: Duration = Duration::from_secs(600);

impl Rollout {
    /// Takes the sorted matches of a target that was changed on purpose. A member that no longer
    /// matches is dropped at once, or as soon as its turn is over.
    pub(crate) fn retarget(&mut self, ids: &[MinionId]) {
        self.members.retain(|id, member| ids.binary_search(id).is_ok() || member.is_working());
        self.add_matches(ids);
    }

    /// Takes the sorted matches of the same target as before. Cached grains can be missing for a
    /// moment, and that must not clear a failure, end an abort or free a slot.
    pub(crate) fn refresh_matches(&mut self, ids: &[MinionId], now: Timestamp) {
        self.members.retain(|id, member| {
            if ids.binary_search(id).is_ok() {
                return true;
            }
            let since = *member.untargeted_since.get_or_insert(now);
            // This voids the ticket of an open check, under which the definition could be sent.
            member.check = Check::Due;

            let is_unfinished = member.phase != Phase::Current || member.is_down;
            member.is_working() || (is_unfinished && now < since + GRACE_PERIOD)
        });
        self.add_matches(ids);
    }

    /// Leaves a member out of a job, because it has lost the key that it was chosen with.
    pub(crate) fn mark_key_lost(&mut self, id: &MinionId) {
        let Some(member) = self.members.get_mut(id) else { return };
        member.has_lost_key = true;
        if member.is_in_turn() {
            member.phase = Phase::Failed;
            member.reason = "its key was deleted or replaced in its turn".into();
            self.events.push(RolloutEvent::of_member(RolloutStep::Failed, id, member));
        }
    }

    fn add_matches(&mut self, ids: &[MinionId]) {
        for id in ids {
            if let Some(member) = self.members.get_mut(id) {
                member.untargeted_since = None;
            } else {
                self.members.insert(id.clone(), Progress::default());
            }
        }
    }
}
