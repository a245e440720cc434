//! Who a rollout's members are, as its target and the accepted keys change.

use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;

use super::machine::{Rollout, Step};
use super::member::{Check, Member, Phase};

/// How long a member with unfinished business is kept after the target has stopped matching it.
pub(super) const GRACE: Duration = Duration::from_secs(600);

impl Rollout {
    /// For a target that is meant to differ. `ids` is sorted. One that leaves in its turn stays until
    /// that is over.
    pub(super) fn retarget(&mut self, ids: &[MinionId]) {
        self.members.retain(|id, member| {
            ids.binary_search(id).is_ok() || member.turn().is_some_and(|turn| !turn.is_overdue)
        });
        self.admit(ids);
    }

    /// For the same target as before. Cached grains can be missing for a moment, and that must not
    /// clear a failure, end an abort or free a slot.
    pub(super) fn reselect(&mut self, ids: &[MinionId], now: Timestamp) {
        self.members.retain(|id, member| {
            if ids.binary_search(id).is_ok() {
                return true;
            }
            let since = *member.missing_since.get_or_insert(now);
            // It is no longer to be sent the definition under an earlier ticket.
            member.check = Check::Due;
            let is_unfinished = member.phase != Phase::Current || member.is_down;
            let is_working = member.turn().is_some_and(|turn| !turn.is_overdue);
            is_working || (is_unfinished && now < since + GRACE)
        });
        self.admit(ids);
    }

    /// For a job, whose members were chosen once: this one has lost the key that it was chosen with.
    pub(super) fn dismiss(&mut self, id: &MinionId) {
        let Some(member) = self.members.get_mut(id) else { return };
        member.has_lost_key = true;
        if member.turn().is_some() {
            member.phase = Phase::Failed;
            member.reason = "its key was deleted or replaced in its turn".into();
            let reason = member.reason.clone();
            self.steps.push(Step { name: "failed", member: Some(id.clone()), reason });
        }
    }

    fn admit(&mut self, ids: &[MinionId]) {
        for id in ids {
            match self.members.get_mut(id) {
                Some(member) => member.missing_since = None,
                None => _ = self.members.insert(id.clone(), Member::default()),
            }
        }
    }
}
