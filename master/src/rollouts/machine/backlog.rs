//! The work that concerns many members, and is done a slice at a time.

use std::collections::VecDeque;

use saltern_common::MinionId;

#[derive(Default)]
pub(crate) struct Backlog {
    /// The members, or matches of the target, about which something outside may have changed.
    pub(super) to_observe: VecDeque<MinionId>,
    /// Each sweep, with the last member that it has dealt with.
    pub(super) sweeps: VecDeque<(Sweep, Option<MinionId>)>,
}

/// Something that is to be done to every member.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Sweep {
    Observe,
    DropUnmatched,
    Recheck,
    ForgetUncheckedRevisions,
}

impl Backlog {
    pub(crate) fn observe(&mut self, ids: impl IntoIterator<Item = MinionId>) {
        self.to_observe.extend(ids);
    }

    pub(super) fn sweep(&mut self, sweep: Sweep) {
        self.sweeps.pop_back_if(|(last, _)| *last == sweep);
        self.sweeps.push_back((sweep, None));
    }
}
