//! The state of one rollout, and what can be read from it.

use std::collections::{BTreeMap, BTreeSet};

use saltern_common::MinionId;

use super::conditions::{Conditions, DownFor};
use super::events::{RolloutEvent, RolloutStep};
use super::progress::{Phase, Progress};

#[derive(Default)]
pub(crate) struct Rollout {
    /// The count of the changes that have been given a first turn.
    pub(crate) number: u64,
    pub(crate) hold: Option<Hold>,
    pub(crate) members: BTreeMap<MinionId, Progress>,
    /// Whether the present change has had its first turn, and is neither done nor aborted.
    pub(crate) is_under_way: bool,
    /// The number of healthy turns for the present change. The first ones are the canaries.
    pub(crate) successes: usize,
    /// The file roots and pillar roots that have been seen, so that the loss of one is noticed.
    pub(crate) roots: BTreeSet<String>,
    /// The events that have yet to be fired.
    pub(crate) events: Vec<RolloutEvent>,
}

/// An operator's order to begin no turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hold {
    /// A pause lasts until the operator resumes.
    Paused,
    /// An abort also ends when there is a newer change.
    Aborted,
}

impl Rollout {
    /// Makes the rollout of a job, in which every member is owed a turn from the start.
    pub(crate) fn for_job(ids: &[MinionId]) -> Self {
        let owed = || Progress { phase: Phase::Owed, ..Progress::default() };
        Self { members: ids.iter().map(|id| (id.clone(), owed())).collect(), ..Self::default() }
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.hold == Some(Hold::Aborted)
    }

    /// Returns the members that are in a turn, or that a failed turn has left down.
    pub(crate) fn down_members(&self) -> impl Iterator<Item = (&MinionId, DownFor)> {
        self.members.iter().filter_map(|(id, member)| {
            if member.is_in_turn() {
                Some((id, DownFor::Turn))
            } else {
                member.is_down.then_some((id, DownFor::Failure))
            }
        })
    }

    /// Whether nothing more will happen, unless a member turns up that is not expected.
    pub(crate) fn is_over(&self, is_expected: impl Fn(&MinionId) -> bool) -> bool {
        self.members.iter().all(|(id, member)| match member.phase {
            Phase::Current => true,
            Phase::Owed => self.is_aborted() || !member.is_targeted() || !is_expected(id),
            Phase::Broken | Phase::Turn(_) | Phase::Failed => false,
        })
    }

    /// Returns the members that are down first, then those that have failed, and then the rest.
    pub(crate) fn in_turn_order(&self) -> Vec<&MinionId> {
        let mut members: Vec<_> = self.members.iter().collect();
        members.sort_by_key(|(_, member)| (!member.is_down, !member.has_failed));
        members.into_iter().map(|(id, _)| id).collect()
    }

    /// Says what a finished rollout has not reached. The text is empty if every member is known to
    /// be current.
    pub(crate) fn shortfall(&self, conditions: &Conditions<'_>) -> String {
        let is_skipped = |member: &&Progress| {
            let is_unchecked = member.check.is_pending() || member.check.is_late();
            member.phase == Phase::Owed || (conditions.has_checks() && is_unchecked)
        };
        match self.members.values().filter(is_skipped).count() {
            0 if self.members.is_empty() => "its target matches no accepted minion".into(),
            0 => String::new(),
            skipped => format!("{skipped} skipped"),
        }
    }

    /// Returns the members whose checks the turns wait for.
    pub(super) fn awaited_members(
        &self,
        conditions: &Conditions<'_>,
    ) -> impl Iterator<Item = &Progress> {
        self.members
            .iter()
            .filter(|(id, member)| conditions.awaits_check(id, member))
            .map(|(_, member)| member)
    }

    pub(super) fn awaits_any_check(&self, conditions: &Conditions<'_>) -> bool {
        self.awaited_members(conditions).next().is_some()
    }

    /// Records a step of the rollout as a whole.
    pub(super) fn record(&mut self, step: RolloutStep, reason: &str) {
        self.events.push(RolloutEvent { step, member: None, reason: reason.into() });
    }
}
