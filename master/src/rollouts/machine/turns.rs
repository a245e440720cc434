//! Decides whose turn it is, and follows the turns that are under way.

use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_config::services::Policy;

use super::advance::Advance;
use super::conditions::Conditions;
use super::events::{RolloutEvent, RolloutStep};
use super::index::{Count, List, RESEND_INTERVAL};
use super::progress::{DownFor, Obstacle, Phase, Progress, Turn};
use super::rollout::Rollout;
use crate::sys::turns::SLICE;

/// A member that gives up at its deadline has this long to say so.
const REPORT_MARGIN: Duration = Duration::from_secs(5);
/// One advance begins, and sends, at most this many turns.
const TURNS_AT_ONCE: usize = 64;

impl Rollout {
    /// Says why the member that is next cannot be spared for its turn, if it cannot.
    pub(crate) fn reason_to_wait(&self, conditions: &Conditions<'_>) -> Option<String> {
        if let Some(reason) = self.closed_gate(conditions) {
            return Some(reason);
        }
        let id = self.members.first_ready(|_| true)?;
        let reason = match self.obstacle(id, conditions) {
            Obstacle::None => return None,
            Obstacle::OtherRollout => "it has a turn in another rollout".into(),
            Obstacle::Nodegroup(_) => conditions.availability.borrow().objection(id)?,
        };
        Some(format!("{id} waits: {reason}"))
    }

    /// Notes that the member was not sent its turn after all, so that the next advance sends it.
    pub(crate) fn withhold_turn(&mut self, id: &MinionId) {
        self.members.edit(id, Progress::resend_turn);
    }

    /// Gives turns to owed members, as far as the slots and the availability allow. Returns whether
    /// it stopped only because it has done enough for one advance.
    ///
    /// A member that must wait is put aside, and not tried again until its obstacle may be gone.
    pub(super) fn start_turns(&mut self, conditions: &Conditions<'_>) -> bool {
        let slots = self.slots(&conditions.policy);
        let mut started = 0;
        for _ in 0..SLICE {
            let Some(id) = self.next_for_a_turn(slots, conditions) else { return false };
            if started == TURNS_AT_ONCE {
                break;
            }
            match self.obstacle(&id, conditions) {
                Obstacle::None => {
                    self.start_turn(&id, conditions);
                    started += 1;
                }
                obstacle => _ = self.members.edit(&id, |member| member.waits_for = obstacle),
            }
        }
        true
    }

    /// Returns the member to try next, if there is a slot for it.
    fn next_for_a_turn(&self, slots: usize, conditions: &Conditions<'_>) -> Option<MinionId> {
        let id = self.members.first_ready(|obstacle| match obstacle {
            Obstacle::None => true,
            Obstacle::OtherRollout => false,
            Obstacle::Nodegroup(name) => conditions.availability.borrow().has_room(name),
        })?;
        // A member that is down has kept the slot of its failed turn.
        let has_slot =
            self.members.get(id)?.is_down || self.members.count(Count::HoldingSlot) < slots;
        let may_go = has_slot && self.members.count(Count::InTurn) < slots;
        (may_go && self.fits_with_open_turns(id)).then(|| id.clone())
    }

    fn obstacle(&self, id: &MinionId, conditions: &Conditions<'_>) -> Obstacle {
        let is_down_here = self.members.get(id).is_some_and(|member| member.is_down);
        match (conditions.down_elsewhere)(id) {
            Some(DownFor::Turn) => Obstacle::OtherRollout,
            // A member that is down already costs no availability.
            Some(DownFor::Failure) => Obstacle::None,
            None if is_down_here => Obstacle::None,
            None => match conditions.availability.borrow().objector(id) {
                Some(group) => Obstacle::Nodegroup(group.name.clone()),
                None => Obstacle::None,
            },
        }
    }

    /// Marks the turns that have become overdue, and adds those to send, or to send again.
    pub(super) fn follow_turns(&mut self, now: Timestamp, advance: &mut Advance) {
        for _ in 0..TURNS_AT_ONCE {
            let Some(id) = self.members.first_due(List::Turn, now) else { return };
            self.members.edit(&id, |member| {
                let Phase::Turn(turn) = &mut member.phase else { return };
                let is_to_send = turn.last_sent.is_none_or(|sent| now >= sent + RESEND_INTERVAL);
                if is_to_send {
                    turn.last_sent = Some(now);
                }

                if now >= turn.deadline && !turn.is_overdue {
                    turn.is_overdue = true;
                    member.reason =
                        "it has not reported by its deadline, and holds its slot".into();
                    self.events.push(RolloutEvent::of_member(RolloutStep::Overdue, &id, member));
                }
                if is_to_send && let Some(instruction) = member.turn_instruction() {
                    advance.instructions.push((id.clone(), instruction));
                }
            });
        }
        advance.has_more = true;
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

        let fraction = (conditions.random)() as f64 / u64::MAX as f64;
        let delay = conditions.policy.splay.mul_f64(fraction);
        let turn = Turn {
            ticket: (conditions.random)(),
            delay,
            is_overdue: false,
            rollout_number: self.number,
            deadline: conditions.now + delay + conditions.policy.healthy_deadline + REPORT_MARGIN,
            last_sent: None,
        };
        self.members.edit(id, |member| {
            member.phase = Phase::Turn(turn);
            member.is_tolerated = false;
            self.events.push(RolloutEvent::of_member(RolloutStep::Turn, id, member));
        });
        conditions.availability.borrow_mut().take_down(id, conditions.name);
    }
}
