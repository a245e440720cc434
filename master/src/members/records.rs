//! The members and the queued jobs, as records of the store.

use std::collections::{BTreeMap, BTreeSet};

use super::Members;
use crate::format::v1;
use crate::format::v2::MemberRecord;
use crate::state::{Change, Key, Stored};
use crate::sys::turns::SLICE;

impl Stored for Members {
    type Record = MemberRecord;

    fn mark_all_changed(&self) {
        let all = self.table.borrow().ids().chain(self.keys.borrow().keys()).cloned().collect();
        self.unsaved.replace(all);
        self.jobs.mark_queue_changed();
    }

    fn take_changes(&self, changes: &mut Vec<Change<MemberRecord>>) -> bool {
        let mut unsaved = self.unsaved.borrow_mut();
        for id in std::iter::from_fn(|| unsaved.pop_first()).take(SLICE) {
            let place = Key::new("member", &id);
            let member = self.table.borrow().pack_one(&id);
            let key = self.keys.borrow().get(&id).cloned();
            changes.push(if member.is_none() && key.is_none() {
                Change::Delete(place)
            } else {
                Change::Put(place, MemberRecord::Member { id, member, key })
            });
        }
        !unsaved.is_empty() || self.jobs.take_queue_changes(changes)
    }
}

/// Puts the records together, into what the file of version 1 would hold.
pub(super) fn assemble(records: Vec<MemberRecord>) -> v1::members::File {
    let mut file = v1::members::File::default();
    let mut queued = BTreeMap::new();
    let mut released = Vec::new();
    for record in records {
        match record {
            MemberRecord::Member { id, member, key } => {
                file.members.extend(member.map(|member| (id.clone(), member)));
                file.keys.extend(key.map(|key| (id, key)));
            }
            MemberRecord::QueuedJob { number, job, until, minions } => {
                let minions = minions.into_iter().map(|id| (id, 0..0)).collect();
                let proxies = BTreeSet::new();
                queued.insert(
                    number,
                    v1::jobs::HeldJob { job, until, is_queued: true, minions, proxies },
                );
            }
            MemberRecord::Released { number, id } => released.push((number, id)),
        }
    }
    for (number, id) in released {
        if let Some(held) = queued.get_mut(&number) {
            held.minions.remove(&id);
        }
    }
    file.queued = queued.into_values().collect();
    file
}
