//! Decides when each member is checked.

use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;

use super::conditions::Conditions;
use super::progress::{Check, Instruction, Phase, Progress, Urgency};
use super::rollout::Rollout;

const MAX_OPEN_CHECKS: usize = 32;
/// A member that has not reported on its check by then is passed over, and checked again.
const CHECK_DEADLINE: Duration = Duration::from_secs(120);
/// The longest time between two checks of a member whose files do not render.
const BROKEN_CHECK_INTERVAL: Duration = Duration::from_secs(60);

impl Rollout {
    /// Makes every check due. A report on an earlier check no longer counts.
    pub(crate) fn recheck_all(&mut self) {
        for member in self.members.values_mut() {
            member.check = Check::Due;
        }
    }

    /// Makes the member's check due, unless one is under way. Checks fetch the pillar themselves,
    /// and so would otherwise set each other off.
    pub(crate) fn recheck(&mut self, id: &MinionId) {
        if let Some(member) = self.members.get_mut(id)
            && member.check.is_done()
        {
            member.check = Check::Due;
        }
    }

    /// Checks a member again whose report was about other files than the master has.
    pub(crate) fn recheck_outdated(&mut self, id: &MinionId) {
        // The next report will be about the aborted change, and must not pass for a newer one.
        if self.is_aborted()
            && let Some(member) = self.members.get_mut(id)
        {
            member.revision.clear();
        }
        self.recheck(id);
    }

    /// Returns the checks to send, which are as many of the due ones as there is room for.
    pub(super) fn start_checks(
        &mut self,
        conditions: &Conditions<'_>,
    ) -> Vec<(MinionId, Instruction)> {
        let now = conditions.now;
        let open = self.members.values().filter(|member| is_open(member.check, now)).count();

        let mut checks = Vec::new();
        for (id, member) in &mut self.members {
            follow_presence(id, member, conditions);
            if let Some(urgency) = due_check(member, conditions)
                && open + checks.len() < MAX_OPEN_CHECKS
            {
                let ticket = (conditions.random)();
                member.check = Check::Sent { ticket, at: now, urgency };
                checks.push((id.clone(), Instruction::Check { ticket }));
            }
        }
        checks
    }
}

fn is_open(check: Check, now: Timestamp) -> bool {
    matches!(check, Check::Sent { at, .. } if now < at + CHECK_DEADLINE)
}

/// Notices that the member has come or gone. It may have missed what it was sent meanwhile.
fn follow_presence(id: &MinionId, member: &mut Progress, conditions: &Conditions<'_>) {
    let takes_part = conditions.takes_part(id, member);
    if takes_part != member.took_part {
        member.took_part = takes_part;
        member.check = Check::Due;
        member.resend_turn();
    }

    // A broken member that has gone must not hold up the others.
    if !takes_part && member.phase == Phase::Broken {
        member.phase = Phase::Owed;
    }
}

/// Returns the urgency of the check that the member needs now, if it needs one.
fn due_check(member: &Progress, conditions: &Conditions<'_>) -> Option<Urgency> {
    let drift_check = conditions.drift_check?;
    if !member.took_part || member.is_in_turn() || conditions.is_unsettled {
        return None;
    }

    let interval = match member.phase {
        Phase::Broken => BROKEN_CHECK_INTERVAL.min(drift_check),
        _ => drift_check,
    };
    match member.check {
        Check::Due => Some(Urgency::Awaited),
        Check::Sent { .. } if is_open(member.check, conditions.now) => None,
        Check::Sent { urgency: Urgency::Awaited | Urgency::Late, .. } => Some(Urgency::Late),
        Check::Sent { urgency: Urgency::Routine, .. } => Some(Urgency::Routine),
        Check::Done(at) => (conditions.now >= at + interval).then_some(Urgency::Routine),
    }
}
