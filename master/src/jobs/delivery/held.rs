//! The jobs that wait for a minion, found by job or by minion.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::MinionId;

use crate::format::v2::MemberRecord;
use crate::net::ConnectionId;
use crate::state::{Change, Key};
use crate::sys::turns::SLICE;

const MAX_JOBS: usize = 10_000;
const MAX_BYTES: usize = 512 << 20;
/// About what it takes to note that one minion waits for one job.
const BYTES_PER_WAIT: usize = 64;

/// Numbers rise in the order in which jobs are held.
pub(super) type JobNumber = u64;

#[derive(Default)]
pub(in crate::jobs) struct Held {
    jobs: BTreeMap<JobNumber, HeldJob>,
    next_number: JobNumber,
    /// The jobs that each minion waits for, oldest first.
    by_minion: HashMap<MinionId, Vec<JobNumber>>,
    bytes: usize,
    /// The waits that are being taken off the disk, after which their jobs are sent.
    releasing: BTreeSet<(JobNumber, MinionId)>,
    /// The queued jobs, and the waits for them, that differ from what is stored.
    unsaved: BTreeSet<(JobNumber, Option<MinionId>)>,
}

pub(in crate::jobs) struct HeldJob {
    pub(in crate::jobs) job: Bytes,
    /// A minion must have opened its connection by this time.
    pub(super) until: Timestamp,
    /// Whether `--queue` asked for it, so that it is stored and outlives the master.
    pub(in crate::jobs) is_queued: bool,
    /// The minions that wait, each with the connections that were sent the job and may be its own.
    pub(in crate::jobs) minions: BTreeMap<MinionId, Range<ConnectionId>>,
    /// The proxies' connections that were sent the job, and so gave it to all their minions.
    pub(super) proxies: BTreeSet<ConnectionId>,
}

impl HeldJob {
    pub(super) fn size(&self) -> usize {
        self.job.len() + BYTES_PER_WAIT * self.minions.len() + 16 * self.proxies.len()
    }
}

impl Held {
    pub(in crate::jobs) fn has_room(&self) -> bool {
        self.jobs.len() < MAX_JOBS && self.bytes < MAX_BYTES
    }

    /// The oldest job is first.
    pub(super) fn iter(&self) -> impl Iterator<Item = (JobNumber, &HeldJob)> {
        self.jobs.iter().map(|(number, held)| (*number, held))
    }

    pub(super) fn get(&self, number: JobNumber) -> Option<&HeldJob> {
        self.jobs.get(&number)
    }

    /// Returns the jobs that a minion waits for, oldest first.
    pub(super) fn of(&self, minion: &MinionId) -> impl Iterator<Item = (JobNumber, &HeldJob)> {
        let numbers = self.by_minion.get(minion).into_iter().flatten();
        numbers.filter_map(|number| Some((*number, self.jobs.get(number)?)))
    }

    pub(super) fn insert(&mut self, held: HeldJob) {
        if held.minions.is_empty() {
            return;
        }
        let number = self.next_number;
        self.next_number += 1;
        for minion in held.minions.keys() {
            self.by_minion.entry(minion.clone()).or_default().push(number);
        }
        if held.is_queued {
            self.unsaved.insert((number, None));
        }
        self.bytes += held.size();
        self.jobs.insert(number, held);
    }

    pub(super) fn remove(&mut self, number: JobNumber) -> Option<HeldJob> {
        let held = self.jobs.remove(&number)?;
        for minion in held.minions.keys() {
            self.unlist(number, minion);
        }
        if held.is_queued {
            self.unsaved.insert((number, None));
        }
        self.bytes -= held.size();
        Some(held)
    }

    /// Ends one minion's wait. A job goes when nobody waits for it.
    pub(super) fn remove_wait(&mut self, number: JobNumber, minion: &MinionId) {
        let Some(held) = self.jobs.get_mut(&number) else { return };
        if held.minions.remove(minion).is_none() {
            return;
        }
        self.bytes -= BYTES_PER_WAIT;
        if held.minions.is_empty() {
            self.remove(number);
        } else if held.is_queued && !self.releasing.contains(&(number, minion.clone())) {
            self.unsaved.insert((number, Some(minion.clone())));
        }
        self.unlist(number, minion);
    }

    /// Notes that a job has gone down a proxy's connection.
    pub(super) fn add_proxy(&mut self, number: JobNumber, connection: ConnectionId) {
        if let Some(held) = self.jobs.get_mut(&number) {
            self.bytes -= held.size();
            held.proxies.insert(connection);
            self.bytes += held.size();
        }
    }

    /// Takes a job out of the queue, and returns the minions that still waited for it.
    pub(in crate::jobs) fn withdraw(&mut self, job: &Bytes) -> Vec<MinionId> {
        let found = self.jobs.iter().rfind(|(_, held)| held.is_queued && held.job == job);
        let held = found.map(|(number, _)| *number).and_then(|number| self.remove(number));
        held.map(|held| held.minions.into_keys().collect()).unwrap_or_default()
    }

    /// Has these waits stored as over, though their jobs have yet to be sent.
    pub(super) fn begin_release(&mut self, waits: Vec<(JobNumber, MinionId)>) {
        self.unsaved.extend(waits.iter().map(|(number, id)| (*number, Some(id.clone()))));
        self.releasing.extend(waits);
    }

    pub(super) fn releasing(&self) -> impl Iterator<Item = &(JobNumber, MinionId)> {
        self.releasing.iter()
    }

    /// A wait whose job was not sent after all must go back on the disk.
    pub(super) fn end_release(&mut self) {
        for (number, minion) in std::mem::take(&mut self.releasing) {
            if self.waits(number, &minion) {
                self.unsaved.insert((number, Some(minion)));
            }
        }
    }

    pub(in crate::jobs) fn mark_all_changed(&mut self) {
        let queued = self.jobs.iter().filter(|(_, held)| held.is_queued);
        self.unsaved.extend(queued.map(|(number, _)| (*number, None)));
        self.unsaved.extend(self.releasing.iter().map(|(number, id)| (*number, Some(id.clone()))));
    }

    /// Adds a slice of the changes to `changes`, and returns whether there are more. A job is
    /// stored once, with all its minions. Each that stops waiting adds only a small record.
    pub(in crate::jobs) fn take_changes(
        &mut self,
        changes: &mut Vec<Change<MemberRecord>>,
    ) -> bool {
        let mut work = 0;
        while work < SLICE
            && let Some((number, minion)) = self.unsaved.pop_first()
        {
            let family = format!("job {number}");
            work += 1;
            match (self.jobs.get(&number), minion) {
                (None, None) => changes.push(Change::DeleteFamily(family)),
                (None, Some(_)) => {}
                (Some(HeldJob { job, until, minions, .. }), None) => {
                    work += minions.len() / 16;
                    let minions = minions.keys().cloned().collect();
                    let record = MemberRecord::QueuedJob {
                        number,
                        job: job.clone(),
                        until: *until,
                        minions,
                    };
                    changes.push(Change::Put(Key::new(family, ""), record));
                }
                (Some(_), Some(id)) => {
                    let key = Key::new(family, &id);
                    let waits =
                        self.waits(number, &id) && !self.releasing.contains(&(number, id.clone()));
                    let record = MemberRecord::Released { number, id };
                    changes.push(if waits {
                        Change::Delete(key)
                    } else {
                        Change::Put(key, record)
                    });
                }
            }
        }
        !self.unsaved.is_empty()
    }

    fn waits(&self, number: JobNumber, minion: &MinionId) -> bool {
        self.jobs.get(&number).is_some_and(|held| held.minions.contains_key(minion))
    }

    fn unlist(&mut self, number: JobNumber, minion: &MinionId) {
        let Some(numbers) = self.by_minion.get_mut(minion) else { return };
        if let Ok(index) = numbers.binary_search(&number) {
            numbers.remove(index);
        }
        if numbers.is_empty() {
            self.by_minion.remove(minion);
        }
    }
}
