//! The members of one rollout. Every change goes through here, so that none is missed by the index,
//! by the disk or by the other rollouts.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound;

use jiff::Timestamp;
use saltern_common::MinionId;

use super::index::{Count, Index, List, Places};
use super::progress::{Obstacle, Progress};

pub(crate) struct Roster {
    /// Whether these are the members of a service, which are checked before their turns.
    pub(crate) has_checks: bool,
    members: BTreeMap<MinionId, Progress>,
    index: Index,
    /// The members whose records differ from what is stored.
    pub(crate) unsaved: BTreeSet<MinionId>,
    /// The members that have gone down or come back, until the other rollouts have taken note.
    pub(crate) down_changes: BTreeSet<MinionId>,
}

impl Roster {
    pub(crate) fn new(
        has_checks: bool,
        members: impl IntoIterator<Item = (MinionId, Progress)>,
    ) -> Self {
        let mut roster = Self {
            has_checks,
            members: BTreeMap::new(),
            index: Index::default(),
            unsaved: BTreeSet::new(),
            down_changes: BTreeSet::new(),
        };
        for (id, member) in members {
            roster.insert(id, member);
        }
        roster
    }

    pub(crate) fn len(&self) -> usize {
        self.members.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    pub(crate) fn get(&self, id: &MinionId) -> Option<&Progress> {
        self.members.get(id)
    }

    /// Returns the members in the order of their ids, all of them or those after `last`.
    pub(crate) fn after(
        &self,
        last: Option<&MinionId>,
    ) -> impl Iterator<Item = (&MinionId, &Progress)> {
        self.members.range((last.map_or(Bound::Unbounded, Bound::Excluded), Bound::Unbounded))
    }

    pub(crate) fn count(&self, count: Count) -> usize {
        self.index.count(count)
    }

    /// Returns the members that are in a turn, or that a failed turn has left down.
    pub(super) fn down(&self) -> impl Iterator<Item = &MinionId> {
        self.ids(List::Down)
    }

    /// Returns the members that the other rollouts must look at again when this one ends: those
    /// that it has down, and those whose changes they have yet to take note of.
    pub(crate) fn release(&mut self) -> Vec<MinionId> {
        let changed = std::mem::take(&mut self.down_changes);
        self.down().cloned().chain(changed).collect()
    }

    pub(super) fn ids(&self, list: List) -> impl Iterator<Item = &MinionId> {
        self.index.list(list).map(|(_, id)| id)
    }

    /// Returns the first member of a list, if its time is not after `time`.
    pub(super) fn first_due(&self, list: List, time: Timestamp) -> Option<MinionId> {
        let (_, id) = self.index.list(list).next().filter(|(due, _)| *due <= time)?;
        Some(id.clone())
    }

    pub(super) fn count_after(&self, list: List, time: Timestamp) -> usize {
        self.index.list(list).rev().take_while(|(at, _)| *at > time).count()
    }

    pub(super) fn first_ready(&self, is_gone: impl Fn(&Obstacle) -> bool) -> Option<&MinionId> {
        self.index.first_ready(is_gone)
    }

    /// Returns `None`, and does nothing, if there is no such member.
    pub(super) fn edit<T>(
        &mut self,
        id: &MinionId,
        change: impl FnOnce(&mut Progress) -> T,
    ) -> Option<T> {
        let member = self.members.get_mut(id)?;
        let before = member.clone();
        let result = change(member);

        let [old, new] = [&before, &*member].map(|member| Places::of(member, self.has_checks));
        self.index.update(id, old, new);
        if !member.is_stored_like(&before) {
            self.unsaved.insert(id.clone());
        }
        if member.down_for() != before.down_for() {
            self.down_changes.insert(id.clone());
        }
        Some(result)
    }

    pub(super) fn edit_each(&mut self, list: List, change: impl Fn(&mut Progress)) {
        for id in Vec::from_iter(self.ids(list).cloned()) {
            self.edit(&id, &change);
        }
    }

    /// The member must be new.
    pub(super) fn insert(&mut self, id: MinionId, member: Progress) {
        self.index.update(&id, Places::default(), Places::of(&member, self.has_checks));
        self.note_coming_or_going(&id, &member);
        self.members.insert(id, member);
    }

    pub(super) fn remove(&mut self, id: &MinionId) {
        if let Some(member) = self.members.remove(id) {
            self.index.update(id, Places::of(&member, self.has_checks), Places::default());
            self.note_coming_or_going(id, &member);
        }
    }

    fn note_coming_or_going(&mut self, id: &MinionId, member: &Progress) {
        self.unsaved.insert(id.clone());
        if member.down_for().is_some() {
            self.down_changes.insert(id.clone());
        }
    }
}
