//! What a member's report on a check or a turn does to the rollout.

use std::mem;

use jiff::Timestamp;
use saltern_common::MinionId;

use super::events::{RolloutEvent, RolloutStep};
use super::progress::{Check, Instruction, Phase, Progress};
use super::rollout::Rollout;

/// After this many stale turns, the next one makes the member broken.
const MAX_STALE_TURNS: u8 = 3;

#[derive(Clone, Debug)]
pub(crate) enum MemberReport {
    /// The check found that the service runs on the files that it should have.
    Current { revision: String },
    /// The check found that the member needs a turn.
    Owed { revision: String, reason: String },
    /// The check could not render the files.
    Broken(String),
    /// The turn succeeded.
    Healthy(String),
    /// The turn failed after it had touched the service.
    Failed { reason: String, is_down: bool },
    /// The turn failed without touching the service, which is as up or as down as before.
    Refused(String),
    /// The turn found other files than the check had, and touched nothing.
    Stale,
}

impl Rollout {
    /// Returns false, and changes nothing, if no open instruction asked for such a report.
    pub(crate) fn apply_report(
        &mut self,
        id: &MinionId,
        ticket: u64,
        report: MemberReport,
        now: Timestamp,
    ) -> bool {
        let Some(mut member) = self.members.get(id).cloned() else { return false };
        let is_applied = match member.open_instruction(ticket) {
            Some(Instruction::Check { .. }) => {
                self.apply_check_report(id, &mut member, report, now)
            }
            Some(Instruction::Turn { .. }) => self.apply_turn_report(id, &mut member, report),
            None => false,
        };
        if is_applied {
            self.members.edit(id, |before| *before = member);
            self.backlog.observe([id.clone()]);
        }
        is_applied
    }

    fn apply_check_report(
        &mut self,
        id: &MinionId,
        member: &mut Progress,
        report: MemberReport,
        now: Timestamp,
    ) -> bool {
        let is_idle = !self.is_under_way && self.hold.is_none();
        let is_failed = member.phase == Phase::Failed;

        let mut is_newer_change = false;
        match report {
            MemberReport::Current { .. } if is_failed => {
                member.is_reverted = true;
                member.is_down = false;
            }
            MemberReport::Current { revision } => {
                let reason = match member.phase {
                    Phase::Current => mem::take(&mut member.reason),
                    _ => String::new(),
                };
                member.clear();
                member.revision = revision;
                member.reason = reason;
            }
            MemberReport::Owed { revision, reason } => {
                let has_changed = member.is_reverted || revision != member.revision;
                // A member that has only just joined reports the change that the others know of.
                let has_just_joined = member.revision.is_empty();
                is_newer_change = has_changed && (!has_just_joined || is_idle);

                member.is_reverted = false;
                if has_changed || !is_failed {
                    member.phase = Phase::Owed;
                    member.revision = revision;
                    member.reason = reason;
                }
            }
            // The failure must outlast a broken render, or the same files would be tried again.
            MemberReport::Broken(_) if is_failed => {}
            MemberReport::Broken(reason) => {
                if member.phase != Phase::Broken || member.reason != reason {
                    member.phase = Phase::Broken;
                    member.reason = reason;
                    self.events.push(RolloutEvent::of_member(RolloutStep::Broken, id, member));
                }
            }
            MemberReport::Healthy(_)
            | MemberReport::Failed { .. }
            | MemberReport::Refused(_)
            | MemberReport::Stale => {
                return false;
            }
        }

        member.check = Check::Done(now);
        if is_newer_change {
            self.supersede();
        }
        true
    }

    fn apply_turn_report(
        &mut self,
        id: &MinionId,
        member: &mut Progress,
        report: MemberReport,
    ) -> bool {
        let is_for_present_change = self.is_under_way
            && member.turn().is_some_and(|turn| turn.rollout_number == self.number);

        let step = match report {
            MemberReport::Healthy(reason) => {
                member.phase = Phase::Current;
                member.reason = reason;
                member.is_down = false;
                member.has_failed = false;
                member.stale_turns = 0;
                if is_for_present_change {
                    self.successes += 1;
                }
                RolloutStep::Healthy
            }
            MemberReport::Failed { reason, is_down } => {
                member.phase = Phase::Failed;
                member.reason = reason;
                member.is_down = is_down;
                member.has_failed = true;
                RolloutStep::Failed
            }
            MemberReport::Refused(reason) => {
                member.phase = Phase::Failed;
                member.reason = reason;
                member.has_failed = true;
                RolloutStep::Failed
            }
            MemberReport::Stale if member.stale_turns >= MAX_STALE_TURNS => {
                member.phase = Phase::Broken;
                member.reason = "its files render differently each time".into();
                member.stale_turns = 0;
                RolloutStep::Broken
            }
            MemberReport::Stale => {
                member.phase = Phase::Owed;
                member.stale_turns += 1;
                member.check = Check::Due;
                return true;
            }
            MemberReport::Current { .. } | MemberReport::Owed { .. } | MemberReport::Broken(_) => {
                return false;
            }
        };
        self.events.push(RolloutEvent::of_member(step, id, member));
        true
    }
}
