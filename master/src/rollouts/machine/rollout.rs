//! The state of one rollout, and what can be read from it.

use std::collections::BTreeSet;

use saltern_common::MinionId;
use saltern_config::strategy::Spread;
use saltern_protocol::PastRollout;

use super::backlog::{Backlog, Sweep};
use super::events::{RolloutEvent, RolloutStep};
use super::index::Count;
use super::progress::{Phase, Progress};
use super::roster::Roster;
use crate::workers::Matches;

pub(crate) struct Rollout {
    /// The count of the changes that have been given a first turn.
    pub(crate) number: u64,
    pub(crate) hold: Option<Hold>,
    pub(crate) members: Roster,
    /// Whether the present change has had its first turn, and is neither done nor aborted.
    pub(crate) is_under_way: bool,
    /// The number of healthy turns for the present change. The first ones are the canaries.
    pub(crate) successes: usize,
    /// Whether an operator has let the present change go on past its canaries.
    pub(crate) is_promoted: bool,
    pub(super) was_promotable: bool,
    /// What the members' groups go by.
    pub(super) spread: Option<Spread>,
    /// The operator whose command will be the cause of the next first turn.
    pub(crate) asked_by: Option<String>,
    pub(crate) history: History,
    /// The file roots and pillar roots that have been seen, so that the loss of one is noticed.
    pub(crate) roots: BTreeSet<String>,
    /// The events that have yet to be fired.
    pub(crate) events: Vec<RolloutEvent>,
    pub(crate) backlog: Backlog,
    /// The matches of a service's target, once they are known.
    pub(super) matches: Option<Matches>,
    /// The minions whose keys have gone since those matches were found.
    pub(super) forgotten: BTreeSet<MinionId>,
}

/// An operator's order to begin no turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Hold {
    /// A pause lasts until the operator resumes.
    Paused,
    /// An abort also ends when there is a newer change.
    Aborted,
}

/// The default is the rollout of a service that has no members yet.
impl Default for Rollout {
    fn default() -> Self {
        Self::new(Roster::new(true, []))
    }
}

/// The oldest is first.
#[derive(Default)]
pub(crate) struct History(pub(crate) Vec<PastRollout>);

impl Rollout {
    pub(crate) fn new(members: Roster) -> Self {
        let mut backlog = Backlog::default();
        backlog.sweep(Sweep::Observe);
        Self {
            number: 0,
            hold: None,
            members,
            is_under_way: false,
            successes: 0,
            is_promoted: false,
            was_promotable: false,
            spread: None,
            asked_by: None,
            history: History::default(),
            roots: BTreeSet::new(),
            events: Vec::new(),
            backlog,
            matches: None,
            forgotten: BTreeSet::new(),
        }
    }

    /// Makes the rollout of a job, in which every member is owed a turn from the start.
    pub(crate) fn for_job(ids: Vec<MinionId>) -> Self {
        let owed = |id| (id, Progress { phase: Phase::Owed, ..Progress::default() });
        Self::new(Roster::new(false, ids.into_iter().map(owed)))
    }

    pub(crate) fn is_aborted(&self) -> bool {
        self.hold == Some(Hold::Aborted)
    }

    pub(crate) fn has_any(&self, count: Count) -> bool {
        self.members.count(count) > 0
    }

    /// Whether nothing more will happen, unless a member turns up that is not expected.
    pub(crate) fn is_over(&self) -> bool {
        !self.has_any(Count::Unfinished) && (self.is_aborted() || !self.has_any(Count::Expected))
    }

    /// Says what a finished rollout has not reached. The text is empty if every member is known to
    /// be current.
    pub(crate) fn shortfall(&self) -> String {
        match (self.tolerated_failures(), self.members.count(Count::Unreached)) {
            (0, 0) if self.members.is_empty() => "its target matches no accepted minion".into(),
            (0, 0) => String::new(),
            (0, skipped) => format!("{skipped} skipped"),
            (failed, 0) => format!("{failed} failed"),
            (failed, skipped) => format!("{failed} failed, {skipped} skipped"),
        }
    }

    /// Records a step of the rollout as a whole.
    pub(super) fn record(&mut self, step: RolloutStep, reason: &str) {
        self.events.push(RolloutEvent { step, member: None, reason: reason.into() });
    }
}
