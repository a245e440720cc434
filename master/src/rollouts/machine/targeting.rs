//! Who a rollout's members are, as its target and the accepted keys change.

use std::mem::take;

use jiff::Timestamp;
use saltern_common::MinionId;

use super::backlog::Sweep;
use super::events::{RolloutEvent, RolloutStep};
use super::progress::{Check, Phase, Progress};
use super::rollout::Rollout;
use crate::workers::{Matches, MatchesUpdate};

impl Rollout {
    /// Returns the matches that the next update is to be compared with.
    pub(crate) fn matches(&self) -> Matches {
        self.matches.clone().unwrap_or_default()
    }

    /// Takes the matches of a target that was changed on purpose. A member that no longer matches
    /// is dropped at once, or as soon as its turn is over.
    pub(crate) fn retarget(&mut self, update: MatchesUpdate) {
        self.refresh_matches(update);
        self.backlog.sweep(Sweep::DropUnmatched);
    }

    /// Takes the matches of the same target as before. Cached grains can be missing for a moment,
    /// and that must not clear a failure, end an abort or free a slot.
    pub(crate) fn refresh_matches(&mut self, update: MatchesUpdate) {
        let MatchesUpdate { matches, joined, left } = update;
        if self.matches.is_none() {
            self.backlog.observe(matches.ids.iter().cloned());
            self.backlog.sweep(Sweep::Observe);
        } else {
            self.backlog.observe(joined.into_iter().chain(left));
        }
        self.backlog.observe(take(&mut self.forgotten));
        self.matches = Some(matches);
    }

    /// Drops a member of a service. If its id has another key now, the next matches bring it back.
    pub(crate) fn forget(&mut self, id: &MinionId) {
        self.members.remove(id);
        self.forgotten.insert(id.clone());
    }

    /// Leaves a member out of a job, because it has lost the key that it was chosen with.
    pub(crate) fn mark_key_lost(&mut self, id: &MinionId) {
        self.members.edit(id, |member| {
            member.has_lost_key = true;
            if member.is_in_turn() {
                member.phase = Phase::Failed;
                member.reason = "its key was deleted or replaced in its turn".into();
                self.events.push(RolloutEvent::of_member(RolloutStep::Failed, id, member));
            }
        });
    }

    pub(super) fn follow_target(&mut self, id: &MinionId, now: Timestamp) {
        let Some(matches) = &self.matches else { return };
        if !matches.contains(id) {
            self.members.edit(id, |member| {
                member.untargeted_since.get_or_insert(now);
                // This voids the ticket of an open check, under which the definition could be sent.
                member.check = Check::Due;
            });
        } else if self.members.get(id).is_some() {
            self.members.edit(id, |member| member.untargeted_since = None);
        } else if !self.forgotten.contains(id) {
            self.members.insert(id.clone(), Progress::default());
        }
    }

    pub(super) fn drop_if_unmatched(&mut self, id: &MinionId) {
        let is_dropped =
            |member: &Progress| member.untargeted_since.is_some() && !member.is_working();
        if self.members.get(id).is_some_and(is_dropped) {
            self.members.remove(id);
        }
    }
}
