//! The masters of the cluster and their leader, as etcd has them. This does no I/O.

use std::collections::BTreeMap;

use jiff::Timestamp;
use saltern_cluster::{LeaseId, Record, Revision};
use saltern_config::cluster::MAX_MASTERS;
use saltern_protocol::Presence;

use crate::format::v1::cluster::records::{ALIVE, LEADER, MASTERS, Master};

#[derive(Default)]
pub(super) struct Masters {
    records: BTreeMap<String, Master>,
    /// The address and the lease of each master that runs.
    alive: BTreeMap<String, (String, LeaseId)>,
    pub(super) leader: Option<Leader>,
    /// The highest term that has been seen.
    pub(super) latest_term: Revision,
}

#[derive(Clone)]
pub(super) struct Leader {
    pub(super) name: String,
    pub(super) term: Revision,
    pub(super) lease: LeaseId,
}

impl Masters {
    pub(super) fn of<'a>(records: impl IntoIterator<Item = &'a Record>) -> Self {
        let mut masters = Self::default();
        for record in records {
            if let Err(error) = masters.put(record) {
                log::error!("{error}");
            }
        }
        masters
    }

    pub(super) fn concerns(name: &str) -> bool {
        name == LEADER || name.starts_with(MASTERS) || name.starts_with(ALIVE)
    }

    pub(super) fn put(&mut self, record: &Record) -> anyhow::Result<()> {
        let Record { revision, lease, .. } = *record;
        if let Some(name) = record.name.strip_prefix(MASTERS) {
            self.records.insert(name.into(), record.decode()?);
        } else if let Some(name) = record.name.strip_prefix(ALIVE) {
            self.alive.insert(name.into(), (record.decode()?, lease));
        } else {
            self.leader = Some(Leader { name: record.decode()?, term: revision, lease });
            self.latest_term = revision;
        }
        Ok(())
    }

    pub(super) fn delete(&mut self, name: &str) {
        if let Some(name) = name.strip_prefix(MASTERS) {
            self.records.remove(name);
        } else if let Some(name) = name.strip_prefix(ALIVE) {
            self.alive.remove(name);
        } else {
            self.leader = None;
        }
    }

    pub(super) fn records(&self) -> impl Iterator<Item = (&String, &Master)> {
        self.records.iter()
    }

    pub(super) fn record(&self, name: &str) -> Option<&Master> {
        self.records.get(name)
    }

    pub(super) fn running_at(&self, name: &str) -> Option<&String> {
        self.alive.get(name).map(|(address, _)| address)
    }

    pub(super) fn lease_of(&self, name: &str) -> Option<LeaseId> {
        self.alive.get(name).map(|(_, lease)| *lease)
    }

    pub(super) fn first_running(&self) -> Option<&String> {
        self.alive.keys().next()
    }

    pub(super) fn status(&self, name: &str, now: Timestamp) -> Presence {
        let is_running = self.alive.contains_key(name);
        self.record(name).map_or(Presence::None, |record| status(record, is_running, now))
    }

    /// Returns the other masters that run, and are not on leave.
    pub(super) fn others_alive(&self, own: &str) -> Vec<String> {
        let now = Timestamp::now();
        let others = self.records.keys().filter(|name| *name != own);
        others.filter(|name| self.status(name, now) == Presence::Alive).cloned().collect()
    }

    /// Whether the master has left for good, and has stopped.
    pub(super) fn is_gone(&self, name: &str) -> bool {
        !self.alive.contains_key(name) && self.record(name).is_some_and(is_leaving_for_good)
    }

    /// Returns the address of each other master that is not gone.
    pub(super) fn addresses(&self, own: &str) -> BTreeMap<String, String> {
        let others = self.records().filter(|(name, _)| *name != own && !self.is_gone(name));
        others.map(|(name, record)| (name.clone(), record.address.clone())).collect()
    }

    /// Returns another master that has this slot, if one has.
    pub(super) fn holder_of(&self, slot: u32, own: &str) -> Option<&String> {
        let mut others = self.records().filter(|(name, _)| *name != own && !self.is_gone(name));
        others.find(|(_, record)| record.slot == slot).map(|(name, _)| name)
    }

    /// Returns the slot that the master has had, or else the first that is free.
    pub(super) fn slot_for(&self, name: &str) -> Option<u32> {
        let earlier = self.record(name).map(|record| record.slot);
        let mut slots = earlier.into_iter().chain(0..MAX_MASTERS as u32);
        slots.find(|slot| self.holder_of(*slot, name).is_none())
    }
}

pub(super) fn is_leaving_for_good(record: &Master) -> bool {
    record.leave.as_ref().is_some_and(|leave| leave.expected_back.is_none())
}

pub(super) fn is_on_leave(record: &Master, now: Timestamp) -> bool {
    record.leave.as_ref().is_some_and(|leave| leave.expected_back.is_none_or(|back| now < back))
}

/// A master that is stopping counts as away, though it is still moving its minions.
pub(super) fn status(record: &Master, is_running: bool, now: Timestamp) -> Presence {
    let is_present = is_running && !record.is_stopping;
    match (is_present, is_on_leave(record, now)) {
        (true, false) => Presence::Alive,
        (true, true) => Presence::Leaving,
        (false, true) if is_leaving_for_good(record) => Presence::Left,
        (false, true) => Presence::Offline,
        (false, false) if record.has_served => Presence::Failed,
        (false, false) => Presence::None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::v1::members::Leave;

    fn master(slot: u32, back_at: Option<Option<i64>>) -> Master {
        let leave = back_at.map(|second| Leave {
            taken: Timestamp::UNIX_EPOCH,
            reason: None,
            expected_back: second.map(|second| Timestamp::from_second(second).unwrap()),
        });
        Master { slot, leave, has_served: true, ..Master::default() }
    }

    #[test]
    fn a_master_has_the_statuses_of_a_member() {
        let now = Timestamp::from_second(100).unwrap();
        let statuses =
            |leave| [true, false].map(|runs| status(&master(0, leave), runs, now).name());
        assert_eq!(statuses(None), ["alive", "failed"]);
        assert_eq!(statuses(Some(Some(101))), ["leaving", "offline"]);
        assert_eq!(statuses(Some(Some(100))), ["alive", "failed"]);
        assert_eq!(statuses(Some(None)), ["leaving", "left"]);
    }

    #[test]
    fn a_slot_is_kept_until_its_master_is_gone_for_good() {
        let mut masters = Masters::default();
        for slot in 0..MAX_MASTERS as u32 {
            masters.records.insert(format!("m{slot}"), master(slot, None));
        }
        assert_eq!([masters.slot_for("m5"), masters.slot_for("new")], [Some(5), None]);
        masters.records.insert("m3".into(), master(3, Some(None)));
        assert_eq!(masters.slot_for("new"), Some(3));
    }
}
