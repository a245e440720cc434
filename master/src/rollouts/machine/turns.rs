//! Decides whose turn it is, and follows the turns that are under way.

use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_config::services::Policy;

use super::conditions::{Conditions, DownFor};
use super::events::{RolloutEvent, RolloutStep};
use super::progress::{Instruction, Phase, Progress, Turn};
use super::rollout::Rollout;
use crate::members::availability;

/// A turn is sent again this often, in case a message was lost. A member runs each turn only once.
const RESEND_INTERVAL: Duration = Duration::from_secs(15);
/// A member that gives up at its deadline has this long to say so.
const REPORT_MARGIN: Duration = Duration::from_secs(5);

impl Rollout {
    /// Says why the member cannot be spared for a turn at present, if it cannot.
    pub(crate) fn reason_to_wait(
        &self,
        id: &MinionId,
        conditions: &Conditions<'_>,
    ) -> Option<String> {
        let is_serving = |other: &MinionId| {
            let is_down_here =
                self.members.get(other).is_some_and(|member| member.is_down || member.is_in_turn());
            (conditions.is_up)(other)
                && !is_down_here
                && !conditions.down_elsewhere.contains_key(other)
        };
        match conditions.down_elsewhere.get(id) {
            Some(DownFor::Turn) => Some("it has a turn in another rollout".into()),
            // A member that is down already costs no availability.
            Some(DownFor::Failure) => None,
            None => availability::objection(conditions.groups, id, is_serving),
        }
    }

    /// Notes that the member was not sent its turn after all, so that the next advance sends it.
    pub(crate) fn withhold_turn(&mut self, id: &MinionId) {
        if let Some(member) = self.members.get_mut(id) {
            member.resend_turn();
        }
    }

    /// Gives a turn to as many owed members as the slots and the availability allow.
    pub(super) fn start_turns(&mut self, conditions: &Conditions<'_>) {
        let slots = self.slots(&conditions.policy);
        let mut turns = self.members.values().filter(|member| member.is_in_turn()).count();
        if turns >= slots {
            return;
        }

        let mut slots_held =
            self.members.iter().filter(|(id, member)| holds_slot(id, member, conditions)).count();
        let ready: Vec<_> = self
            .in_turn_order()
            .into_iter()
            .filter(|id| is_ready(id, &self.members[*id], conditions))
            .cloned()
            .collect();

        for id in ready {
            // A member that is down has kept the slot of its failed turn.
            let needs_slot = !self.members[&id].is_down;
            if turns >= slots || (needs_slot && slots_held >= slots) {
                return;
            }
            if self.reason_to_wait(&id, conditions).is_some() {
                continue;
            }

            self.start_turn(&id, conditions);
            turns += 1;
            if needs_slot {
                slots_held += 1;
            }
        }
    }

    /// Marks the turns that have become overdue, and returns those to send, or to send again.
    pub(super) fn follow_turns(&mut self, now: Timestamp) -> Vec<(MinionId, Instruction)> {
        let mut instructions = Vec::new();
        for (id, member) in &mut self.members {
            let Phase::Turn(turn) = &mut member.phase else { continue };
            let is_to_send = turn.last_sent.is_none_or(|sent| now >= sent + RESEND_INTERVAL);
            if is_to_send {
                turn.last_sent = Some(now);
            }

            if now > turn.deadline && !turn.is_overdue {
                turn.is_overdue = true;
                member.reason = "it has not reported by its deadline, and holds its slot".into();
                self.events.push(RolloutEvent::of_member(RolloutStep::Overdue, id, member));
            }
            if is_to_send && let Some(instruction) = member.turn_instruction() {
                instructions.push((id.clone(), instruction));
            }
        }
        instructions
    }

    /// Returns how many members may be down at once. Until the canaries are healthy, only they go.
    fn slots(&self, policy: &Policy) -> usize {
        let slots = policy.max_parallel.at_most(self.members.len()).max(1);
        if self.successes < policy.canary {
            slots.min(policy.canary - self.successes)
        } else {
            slots
        }
    }

    fn start_turn(&mut self, id: &MinionId, conditions: &Conditions<'_>) {
        if !self.is_under_way {
            self.is_under_way = true;
            self.number += 1;
            self.record(RolloutStep::Started, "");
        }

        let Some(member) = self.members.get_mut(id) else { return };
        let fraction = (conditions.random)() as f64 / u64::MAX as f64;
        let delay = conditions.policy.splay.mul_f64(fraction);
        member.phase = Phase::Turn(Turn {
            ticket: (conditions.random)(),
            delay,
            is_overdue: false,
            rollout_number: self.number,
            deadline: conditions.now + delay + conditions.policy.healthy_deadline + REPORT_MARGIN,
            last_sent: None,
        });
        self.events.push(RolloutEvent::of_member(RolloutStep::Turn, id, member));
    }
}

fn is_ready(id: &MinionId, member: &Progress, conditions: &Conditions<'_>) -> bool {
    member.phase == Phase::Owed
        && conditions.takes_part(id, member)
        && (!conditions.has_checks() || member.check.is_done())
}

fn holds_slot(id: &MinionId, member: &Progress, conditions: &Conditions<'_>) -> bool {
    member.is_in_turn()
        || (member.is_down && (conditions.is_up)(id))
        || conditions.down_elsewhere.get(id) == Some(&DownFor::Turn)
}
