//! Decides when each member is checked.

use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;

use super::backlog::Sweep;
use super::conditions::Conditions;
use super::index::List;
use super::progress::{Check, Instruction, Urgency};
use super::rollout::Rollout;

const MAX_OPEN_CHECKS: usize = 32;
/// A member that has not reported on its check by then is passed over, and checked again.
const CHECK_DEADLINE: Duration = Duration::from_secs(120);
/// The longest time between two checks of a member whose files do not render.
const BROKEN_CHECK_INTERVAL: Duration = Duration::from_secs(60);

impl Rollout {
    /// Makes every check due. A report on an earlier check no longer counts.
    pub(crate) fn recheck_all(&mut self) {
        self.members.edit_each(List::CheckSent, |member| member.check = Check::Due);
        self.backlog.sweep(Sweep::Recheck);
    }

    /// Makes the member's check due, unless one is under way. Checks fetch the pillar themselves,
    /// and so would otherwise set each other off.
    pub(crate) fn recheck(&mut self, id: &MinionId) {
        self.members.edit(id, |member| {
            if member.check.is_done() {
                member.check = Check::Due;
            }
        });
    }

    /// Checks a member again whose report was about other files than the master has.
    pub(crate) fn recheck_outdated(&mut self, id: &MinionId) {
        // The next report will be about the aborted change, and must not pass for a newer one.
        if self.is_aborted() {
            self.members.edit(id, |member| member.revision.clear());
        }
        self.recheck(id);
    }

    /// Returns the checks to send, which are as many of the due ones as there is room for.
    pub(super) fn start_checks(
        &mut self,
        conditions: &Conditions<'_>,
    ) -> Vec<(MinionId, Instruction)> {
        let mut checks = Vec::new();
        let Some(drift_check) = conditions.drift_check.filter(|_| !conditions.is_unsettled) else {
            return checks;
        };
        let now = conditions.now;
        let open = self.members.count_after(List::CheckSent, before(now, CHECK_DEADLINE));
        while open + checks.len() < MAX_OPEN_CHECKS
            && let Some(id) = self.next_to_check(now, drift_check)
        {
            let ticket = (conditions.random)();
            self.members.edit(&id, |member| {
                member.check =
                    Check::Sent { ticket, at: now, urgency: urgency_after(member.check) };
            });
            checks.push((id, Instruction::Check { ticket }));
        }
        checks
    }

    fn next_to_check(&self, now: Timestamp, drift_check: Duration) -> Option<MinionId> {
        [
            (List::CheckDue, Duration::ZERO),
            (List::CheckSent, CHECK_DEADLINE),
            (List::CheckBroken, BROKEN_CHECK_INTERVAL.min(drift_check)),
            (List::CheckDone, drift_check),
        ]
        .into_iter()
        .find_map(|(list, age)| self.members.first_due(list, before(now, age)))
    }
}

fn before(now: Timestamp, age: Duration) -> Timestamp {
    now.checked_sub(age).unwrap_or(Timestamp::MIN)
}

/// Returns the urgency of the check that follows this one.
fn urgency_after(check: Check) -> Urgency {
    match check {
        Check::Due => Urgency::Awaited,
        Check::Sent { urgency: Urgency::Awaited | Urgency::Late, .. } => Urgency::Late,
        Check::Sent { urgency: Urgency::Routine, .. } | Check::Done(_) => Urgency::Routine,
    }
}
