//! Finds the changes to accepted keys that no entry accounts for, such as `rm` in `pki_dir`. This
//! does no I/O.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use saltern_common::audit::{AuditEntry, UNKNOWN_USER};
use saltern_common::{MinionId, map};

/// A command changes its files first, and fires its events afterwards.
const PATIENCE: Duration = Duration::from_secs(10);
/// An entry accounts for a change that is noticed this long after it.
const MEMORY: Duration = Duration::from_secs(60);

/// These hold the changes of the last few minutes.
#[derive(Default)]
pub(super) struct KeyChanges {
    /// When an entry last said that a minion has an accepted key, or has none.
    explained: HashMap<(MinionId, bool), Instant>,
    pruned: Option<Instant>,
    noticed: VecDeque<(Instant, MinionId, &'static str)>,
}

impl KeyChanges {
    pub(super) fn explain(&mut self, entry: &AuditEntry, now: Instant) {
        let Some(verb) = entry.action.strip_prefix("key.") else { return };
        let id = entry.details["id"].as_str().and_then(|id| MinionId::parse(id).ok());
        if let Some(id) = id.filter(|_| !entry.is_refusal()) {
            self.explained.insert((id, verb == "accept"), now);
        }
    }

    pub(super) fn notice(&mut self, id: &MinionId, verb: &'static str, now: Instant) {
        self.noticed.push_back((now, id.clone(), verb));
    }

    pub(super) fn next_unexplained(&mut self, now: Instant) -> Option<AuditEntry> {
        while let Some((at, id, verb)) = self.noticed.pop_front_if(|(at, ..)| now >= *at + PATIENCE)
        {
            let explained = self.explained.get(&(id.clone(), verb == "accept"));
            if explained.is_none_or(|explained| *explained + MEMORY < at) {
                let details = map! { "id" => &id, "cause" => "its file was changed with no event" };
                return Some(AuditEntry::new(UNKNOWN_USER, &format!("key.{verb}"), details));
            }
        }
        if self.pruned.is_none_or(|pruned| now > pruned + MEMORY) {
            self.explained.retain(|_, explained| now < *explained + MEMORY + PATIENCE);
            self.pruned = Some(now);
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_change_without_its_entry_is_reported() {
        let start = Instant::now();
        let mut changes = KeyChanges::default();
        for id in ["by-command", "by-hand"] {
            changes.notice(&MinionId::parse(id).unwrap(), "delete", start);
        }
        for (action, id) in [("key.reject", "by-command"), ("key.accept", "by-hand")] {
            changes.explain(&AuditEntry::new("root", action, map! { "id" => id }), start);
        }
        assert_eq!(changes.next_unexplained(start), None);
        assert_eq!(changes.next_unexplained(start + PATIENCE).unwrap().details["id"], "by-hand");
        assert_eq!(changes.next_unexplained(start + PATIENCE), None);
        changes.next_unexplained(start + MEMORY * 2);
        assert!(changes.explained.is_empty());
    }
}
