//! What stops a rollout, be it an operator or a failure, and what lets it go on.

use saltern_common::MinionId;

use super::backlog::Sweep;
use super::events::RolloutStep;
use super::index::{Count, List};
use super::progress::{Phase, Progress, Turn};
use super::rollout::{Hold, Rollout};

impl Rollout {
    pub(crate) fn pause(&mut self) {
        self.hold = Some(Hold::Paused);
        self.record(RolloutStep::Paused, "by an operator");
    }

    /// Lifts the hold, and tries the failed and overdue members again.
    pub(crate) fn resume(&mut self) {
        self.members.edit_each(List::Tolerated, |member| member.is_tolerated = false);
        self.release_blockers();
        self.hold = None;
        self.recheck_all();
        self.record(RolloutStep::Resumed, "by an operator");
    }

    /// Gives up on the present change. The turns under way finish, and the other members stay owed.
    pub(crate) fn abort(&mut self) {
        self.release_blockers();
        // The members whose reports could come before the sweep are dealt with at once.
        self.members.edit_each(List::CheckSent, Progress::forget_unchecked_revision);
        self.backlog.sweep(Sweep::ForgetUncheckedRevisions);

        self.hold = Some(Hold::Aborted);
        self.is_under_way = false;
        self.record(RolloutStep::Aborted, "by an operator");
    }

    pub(crate) fn has_blocker(&self) -> bool {
        self.members.ids(List::Blocker).next().is_some()
    }

    /// Returns the first member that blocks the rollout, and that no awaited check could unblock.
    pub(crate) fn lasting_blocker(&self) -> Option<(&MinionId, &Progress)> {
        let mut blockers =
            self.members.ids(List::Blocker).filter_map(|id| Some((id, self.members.get(id)?)));
        blockers.find(|(_, member)| {
            let is_awaited = self.members.has_checks && member.awaits_check();
            let may_be_cleared = member.is_reverted && self.has_any(Count::Awaited);
            !is_awaited && !may_be_cleared
        })
    }

    /// Whether an awaited check could report a newer change than the one that was aborted.
    pub(crate) fn may_be_superseded(&self) -> bool {
        self.has_any(Count::AwaitedWithRevision)
    }

    /// Ends the failures and the abort that have nothing left to hold back.
    pub(crate) fn drop_spent_holds(&mut self) {
        // A failure stands for as long as another member may be owed the change that caused it.
        if !self.has_any(Count::Owed) {
            self.members.edit_each(List::Reverted, Progress::clear);
        }
        if !self.has_any(Count::NotKnownCurrent) {
            self.lift_abort();
        }
    }

    /// Drops the present change for a newer one, which has its own canaries.
    pub(super) fn supersede(&mut self) {
        self.lift_abort();
        self.successes = 0;
        self.is_promoted = false;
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

    /// Ends the failures and the overdue turns, so that they no longer block the rollout.
    fn release_blockers(&mut self) {
        self.members.edit_each(List::Blocker, |member| match member.phase {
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
        });
    }
}
