//! Whether a member can be spared. This does no I/O.
//!
//! Each nodegroup keeps track of its members that serve, so an answer never takes a count of them.

use std::collections::{BTreeMap, BTreeSet};

use saltern_common::MinionId;

use crate::sys::turns::take_last;
use crate::workers::{Matches, MatchesUpdate};

/// The most members that a reason names.
const MAX_NAMED: usize = 5;

#[derive(Default)]
pub(crate) struct Availability {
    groups: Vec<Group>,
    /// The members that a rollout has down, each with its name. They do not serve, even while they
    /// are connected.
    taken_down: BTreeMap<MinionId, String>,
    /// The members that have joined or left a nodegroup. Nobody counts on one that has joined until
    /// it has been looked at.
    moved: Vec<MinionId>,
}

/// A nodegroup of `saltern.availability`.
pub(crate) struct Group {
    pub(crate) name: String,
    min_alive: usize,
    members: Matches,
    serving: BTreeSet<MinionId>,
}

impl Availability {
    pub(crate) fn members_of(&self, name: &str) -> Matches {
        self.group(name).map(|group| group.members.clone()).unwrap_or_default()
    }

    /// Takes each nodegroup's name and `min_alive`, and how its members differ from those that
    /// [`members_of`](Self::members_of) gave.
    pub(crate) fn set_groups(&mut self, groups: Vec<(String, usize, MatchesUpdate)>) {
        let mut before = std::mem::take(&mut self.groups);
        for (name, min_alive, MatchesUpdate { matches, joined, left }) in groups {
            let earlier = before.extract_if(.., |group| group.name == name).next();
            let mut serving = earlier.map(|group| group.serving).unwrap_or_default();
            for id in &left {
                serving.remove(id);
            }
            self.moved.extend(joined.into_iter().chain(left));
            self.groups.push(Group { name, min_alive, members: matches, serving });
        }
    }

    /// Returns up to `limit` members that have moved. Each must be passed to
    /// [`set_up`](Self::set_up).
    pub(crate) fn take_moved(&mut self, limit: usize) -> Vec<MinionId> {
        take_last(&mut self.moved, limit)
    }

    pub(crate) fn set_up(&mut self, id: &MinionId, is_up: bool) {
        let serves = is_up && !self.taken_down.contains_key(id);
        for group in &mut self.groups {
            if !serves {
                group.serving.remove(id);
            } else if group.members.contains(id) {
                group.serving.insert(id.clone());
            }
        }
    }

    pub(crate) fn take_down(&mut self, id: &MinionId, rollout: &str) {
        self.taken_down.insert(id.clone(), rollout.into());
        self.set_up(id, false);
    }

    /// Notes that no rollout has the member down any more.
    pub(crate) fn give_back(&mut self, id: &MinionId, is_up: bool) {
        self.taken_down.remove(id);
        self.set_up(id, is_up);
    }

    pub(super) fn taken_down(&self) -> BTreeSet<MinionId> {
        self.taken_down.keys().cloned().collect()
    }

    pub(crate) fn is_in_a_group(&self, id: &MinionId) -> bool {
        self.groups.iter().any(|group| group.members.contains(id))
    }

    /// Whether the nodegroup could do without one of its members that serve.
    pub(crate) fn has_room(&self, name: &str) -> bool {
        self.group(name).is_none_or(|group| group.serving.len() > group.min_alive)
    }

    /// Returns the first nodegroup that would have too few members without this one.
    pub(crate) fn objector(&self, id: &MinionId) -> Option<&Group> {
        let objects =
            |group: &&Group| group.members.contains(id) && group.staying(id) < group.min_alive;
        self.groups.iter().find(objects)
    }

    /// Says why the member must stay, if it must.
    pub(crate) fn objection(&self, id: &MinionId) -> Option<String> {
        let group = self.objector(id)?;
        let Group { name, min_alive, .. } = group;
        let staying = group.staying(id);
        let mut serving = group.serving.iter().peekable();
        let down = group.members.ids.iter().filter(|other| serving.next_if_eq(other).is_none());
        let mut away = Vec::new();
        let mut notes = Vec::new();
        for other in down.filter(|other| *other != id).take(MAX_NAMED) {
            match self.taken_down.get(other) {
                Some(rollout) => notes.push(format!("the rollout {rollout} holds {other}")),
                None => away.push(other.as_str()),
            }
        }
        if !away.is_empty() {
            notes.insert(0, format!("down or away: {}", away.join(", ")));
        }

        let reason = format!("{name} must keep {min_alive} alive, and would have {staying}");
        Some(if notes.is_empty() { reason } else { format!("{reason} ({})", notes.join("; ")) })
    }

    fn group(&self, name: &str) -> Option<&Group> {
        self.groups.iter().find(|group| group.name == name)
    }
}

impl Group {
    fn staying(&self, leaving: &MinionId) -> usize {
        if self.serving.contains(leaving) { self.serving.len() - 1 } else { self.serving.len() }
    }
}
