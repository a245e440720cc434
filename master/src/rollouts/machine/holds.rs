//! What stops a rollout, be it an operator or a failure, and what lets it go on.

use std::mem;

use saltern_common::MinionId;

use super::conditions::Conditions;
use super::events::RolloutStep;
use super::progress::{Phase, Progress, Turn};
use super::rollout::{Hold, Rollout};

impl Rollout {
    pub(crate) fn pause(&mut self) {
        self.hold = Some(Hold::Paused);
        self.record(RolloutStep::Paused, "by an operator");
    }

    /// Lifts the hold, and tries the failed and overdue members again.
    pub(crate) fn resume(&mut self) {
        self.release_blockers();
        self.hold = None;
        self.recheck_all();
        self.record(RolloutStep::Resumed, "by an operator");
    }

    /// Gives up on the present change. The turns under way finish, and the other members stay owed.
    pub(crate) fn abort(&mut self) {
        self.release_blockers();

        // The next report of a member that has yet to be checked may be about the aborted change.
        // With no revision to compare it to, that report cannot pass for a newer change.
        for member in self.members.values_mut() {
            if !member.is_in_turn() && !member.check.is_done() {
                member.revision.clear();
            }
        }

        self.hold = Some(Hold::Aborted);
        self.is_under_way = false;
        self.record(RolloutStep::Aborted, "by an operator");
    }

    /// Returns the first member that blocks the rollout, and that no awaited check could unblock.
    pub(crate) fn lasting_blocker(
        &self,
        conditions: &Conditions<'_>,
    ) -> Option<(&MinionId, &Progress)> {
        let awaits_any_check = self.awaits_any_check(conditions);
        self.members.iter().find(|(id, member)| {
            let may_be_cleared = member.is_reverted && awaits_any_check;
            member.is_blocker() && !conditions.awaits_check(id, member) && !may_be_cleared
        })
    }

    /// Whether an awaited check could report a newer change than the one that was aborted.
    pub(crate) fn may_be_superseded(&self, conditions: &Conditions<'_>) -> bool {
        self.awaited_members(conditions).any(|member| !member.revision.is_empty())
    }

    /// Ends the failures and the abort that have nothing left to hold back.
    pub(crate) fn drop_spent_holds(&mut self, conditions: &Conditions<'_>) {
        self.clear_reverted_failures();

        let are_all_current = self.members.iter().all(|(id, member)| {
            // A member that has not been checked since the abort may be owed the aborted change.
            let is_known = !conditions.has_checks() || !member.revision.is_empty();
            member.phase == Phase::Current && is_known && !conditions.awaits_check(id, member)
        });
        if are_all_current {
            self.lift_abort();
        }
    }

    /// Drops the present change for a newer one, which has its own canaries.
    pub(super) fn supersede(&mut self) {
        self.lift_abort();
        self.successes = 0;
        if self.is_under_way {
            self.is_under_way = false;
            self.record(RolloutStep::Superseded, "");
        }
    }

    fn lift_abort(&mut self) {
        if self.is_aborted() {
            self.hold = None;
        }
    }

    fn clear_reverted_failures(&mut self) {
        // A failure stands for as long as another member may be owed the change that caused it.
        if self.members.values().any(|member| member.phase == Phase::Owed) {
            return;
        }
        for member in self.members.values_mut().filter(|member| member.is_reverted) {
            *member = Progress {
                took_part: member.took_part,
                check: member.check,
                revision: mem::take(&mut member.revision),
                ..Progress::default()
            };
        }
    }

    /// Ends the failures and the overdue turns, so that they no longer block the rollout.
    fn release_blockers(&mut self) {
        for member in self.members.values_mut() {
            match member.phase {
                Phase::Turn(Turn { is_overdue: true, .. }) => {
                    member.phase = Phase::Owed;
                    member.is_down = true;
                    member.has_failed = true;
                }
                Phase::Failed if member.is_reverted => {
                    member.phase = Phase::Current;
                    member.is_reverted = false;
                }
                Phase::Failed => member.phase = Phase::Owed,
                _ => {}
            }
        }
    }
}
