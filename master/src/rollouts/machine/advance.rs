//! One tick of a rollout: checks first, then turns, and at last the end.

use saltern_common::MinionId;

use super::conditions::Conditions;
use super::events::RolloutStep;
use super::progress::{Instruction, Phase, Progress};
use super::rollout::Rollout;

impl Rollout {
    /// Does all that has become due, and returns the instructions to send.
    pub(crate) fn advance(&mut self, conditions: &Conditions<'_>) -> Vec<(MinionId, Instruction)> {
        self.drop_spent_holds(conditions);
        let mut instructions = self.start_checks(conditions);

        let may_proceed = self.hold.is_none()
            && !self.members.values().any(Progress::is_blocker)
            && !conditions.is_unsettled
            && !self.awaits_any_check(conditions);
        if may_proceed {
            self.start_turns(conditions);
        }
        instructions.extend(self.follow_turns(conditions.now));

        if may_proceed && self.is_under_way && !self.has_turns_left(conditions) {
            self.is_under_way = false;
            self.record(RolloutStep::Done, &self.shortfall(conditions));
        }
        instructions
    }

    fn has_turns_left(&self, conditions: &Conditions<'_>) -> bool {
        self.members.iter().any(|(id, member)| {
            member.is_in_turn()
                || (member.phase == Phase::Owed && conditions.takes_part(id, member))
        })
    }
}
