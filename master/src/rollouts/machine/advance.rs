//! One tick of a rollout: checks first, then turns, and at last the end.

use saltern_common::MinionId;

use super::conditions::Conditions;
use super::events::RolloutStep;
use super::index::Count;
use super::progress::Instruction;
use super::rollout::Rollout;

#[derive(Default)]
pub(crate) struct Advance {
    pub(crate) instructions: Vec<(MinionId, Instruction)>,
    /// Whether more may be due than one advance does.
    pub(crate) has_more: bool,
}

impl Rollout {
    /// Does what has become due. The rollout must have caught up.
    pub(crate) fn advance(&mut self, conditions: &Conditions<'_>) -> Advance {
        self.drop_spent_holds();
        let mut advance = Advance { instructions: self.start_checks(conditions), has_more: false };

        let may_proceed = self.hold.is_none()
            && !self.has_blocker()
            && !conditions.is_unsettled
            && !self.has_any(Count::Awaited);
        self.announce_promotable(conditions);
        if may_proceed && self.closed_gate(conditions).is_none() {
            advance.has_more = self.start_turns(conditions);
        }
        self.follow_turns(conditions.now, &mut advance);

        if may_proceed && self.is_under_way && !self.has_any(Count::WithTurnLeft) {
            self.is_under_way = false;
            self.record(RolloutStep::Done, &self.shortfall());
        }
        // An operator who found nothing to do has not started the next change.
        if may_proceed && !self.has_any(Count::WithTurnLeft) {
            self.asked_by = None;
        }
        advance
    }
}
