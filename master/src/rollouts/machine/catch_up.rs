//! Works off a rollout's backlog. A rollout must have caught up before it advances, is stored or is
//! shown.

use saltern_common::MinionId;

use super::backlog::Sweep;
use super::conditions::Conditions;
use super::index::List;
use super::progress::{Check, Group, Obstacle, Phase, Progress};
use super::rollout::Rollout;

impl Rollout {
    /// Deals with up to `budget` members, and lowers it. Returns whether nothing is left.
    pub(crate) fn catch_up(&mut self, conditions: &Conditions<'_>, budget: &mut usize) -> bool {
        while *budget > 0 {
            if !self.take_step(conditions) {
                self.tolerate_failures(conditions);
                return true;
            }
            *budget -= 1;
        }
        false
    }

    /// Returns false if there was nothing to do.
    fn take_step(&mut self, conditions: &Conditions<'_>) -> bool {
        if let Some(id) = self.backlog.to_observe.pop_front() {
            self.observe(&id, conditions);
        } else if let Some((sweep, last)) = self.backlog.sweeps.pop_front() {
            let next = self.members.after(last.as_ref()).next().map(|(id, _)| id.clone());
            if let Some(id) = next {
                self.apply(sweep, &id, conditions);
                self.backlog.sweeps.push_front((sweep, Some(id)));
            }
        } else if let Some(id) = self.members.first_due(List::Untargeted, conditions.now) {
            self.members.remove(&id);
        } else {
            return false;
        }
        true
    }

    fn apply(&mut self, sweep: Sweep, id: &MinionId, conditions: &Conditions<'_>) {
        match sweep {
            Sweep::Observe => self.observe(id, conditions),
            Sweep::DropUnmatched => self.drop_if_unmatched(id),
            Sweep::Recheck => _ = self.members.edit(id, |member| member.check = Check::Due),
            Sweep::ForgetUncheckedRevisions => {
                self.members.edit(id, Progress::forget_unchecked_revision);
            }
        }
    }

    /// Takes in all that the world outside says of one minion.
    fn observe(&mut self, id: &MinionId, conditions: &Conditions<'_>) {
        self.follow_target(id, conditions.now);
        let is_under_way = self.is_under_way;
        self.members.edit(id, |member| {
            member.seen = conditions.see(id);
            member.waits_for = Obstacle::None;
            member.group = Group::Unknown;

            // A member that has come or gone may have missed what it was sent meanwhile.
            if member.takes_part() != member.took_part {
                member.took_part = member.takes_part();
                // What it reports on its return is the change that the others know of, and no newer
                // one.
                if is_under_way && member.took_part && member.phase == Phase::Current {
                    member.revision.clear();
                }

                member.check = Check::Due;
                member.resend_turn();
            }
            // A broken member that has gone must not hold up the others.
            if !member.takes_part() && member.phase == Phase::Broken {
                member.phase = Phase::Owed;
            }
        });
    }
}
