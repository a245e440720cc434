//! When a held job goes to a minion that is back, and when its time is up.

use std::collections::{BTreeMap, BTreeSet};

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::MinionId;

use super::held::{HeldJob, JobNumber};
use super::{Delivery, SIGN_IN_GAP, TIME_TO_IDENTIFY};
use crate::net::ConnectionId;

/// One call ends about this many waits, and leaves the others for the next.
const WAITS_AT_ONCE: usize = 2000;

/// A job, and the connections that it is to go down now.
pub(in crate::jobs) type ReleasedJob = (Bytes, Vec<ConnectionId>);

impl Delivery {
    /// Returns the jobs that can go now and are not on the disk, oldest first.
    pub(in crate::jobs) fn release_unqueued(&mut self) -> Vec<ReleasedJob> {
        let waits = self.ready_waits(|held| !held.is_queued);
        self.release(waits)
    }

    /// Marks the minions that can now be sent a queued job, and says whether there are any.
    pub(in crate::jobs) fn begin_release(&mut self) -> bool {
        let waits = self.ready_waits(|held| held.is_queued);
        let is_any = !waits.is_empty();
        self.held.begin_release(waits);
        is_any
    }

    /// A minion that has gone again since it was marked stays in the queue.
    pub(in crate::jobs) fn finish_release(&mut self, is_saved: bool) -> Vec<ReleasedJob> {
        let waits = if is_saved { self.held.releasing().cloned().collect() } else { Vec::new() };
        let released = self.release(waits);
        self.held.end_release();
        released
    }

    /// Removes and returns held jobs whose time is up.
    pub(in crate::jobs) fn expire(&mut self, now: Timestamp) -> Vec<HeldJob> {
        self.arriving.retain(|_, arrival| now < arrival.signed_in + SIGN_IN_GAP);
        let mut over = Vec::new();
        let mut waits = 0;
        for (number, held) in self.held.iter().filter(|(_, held)| now > held.until) {
            if waits < WAITS_AT_ONCE
                && (now > held.until + TIME_TO_IDENTIFY || !self.may_yet_go(held))
            {
                over.push(number);
                waits += held.minions.len();
            }
        }
        over.into_iter().filter_map(|number| self.held.remove(number)).collect()
    }

    fn may_yet_go(&self, held: &HeldJob) -> bool {
        self.unidentified.iter().any(|(_, connection)| connection.opened <= held.until)
            || self.back.iter().any(|minion| self.connection_for(held, minion).is_some())
    }

    /// Returns the waits that can end now. A minion's jobs go together, and so keep their order.
    fn ready_waits(&mut self, is_chosen: impl Fn(&HeldJob) -> bool) -> Vec<(JobNumber, MinionId)> {
        let mut waits = Vec::new();
        let mut served = Vec::new();
        for minion in &self.back {
            if waits.len() >= WAITS_AT_ONCE {
                break;
            }
            let mut jobs = self.held.of(minion).peekable();
            if jobs.peek().is_none() || !self.is_connected(minion) {
                served.push(minion.clone());
                continue;
            }
            let ready = jobs
                .filter(|(_, held)| is_chosen(held) && self.connection_for(held, minion).is_some());
            waits.extend(ready.map(|(number, _)| (number, minion.clone())));
        }
        for minion in &served {
            self.back.remove(minion);
        }
        waits
    }

    /// Returns the minion's newest connection, if it came in time and is certain to lack the job.
    fn connection_for(&self, held: &HeldJob, minion: &MinionId) -> Option<ConnectionId> {
        let sent = held.minions.get(minion)?;
        let staying = self.connections_of(minion).iter().filter(|id| !self.closing.contains(id));
        let newest = *staying.max()?;
        let (_, opened) = self.identified.get(&newest)?;
        let may_have_it = self.unidentified.has_any_in(sent.clone());
        (*opened <= held.until && !may_have_it).then_some(newest)
    }

    fn release(&mut self, waits: Vec<(JobNumber, MinionId)>) -> Vec<ReleasedJob> {
        let mut by_job = BTreeMap::<_, (Bytes, BTreeSet<_>)>::new();
        for (number, minion) in waits {
            if let Some(held) = self.held.get(number)
                && let Some(connection) = self.connection_for(held, &minion)
            {
                let entry =
                    by_job.entry(number).or_insert_with(|| (held.job.clone(), BTreeSet::new()));
                entry.1.insert(connection);
            }
        }

        let mut released = Vec::new();
        for (number, (job, connections)) in by_job {
            for connection in &connections {
                if self.proxies.contains_key(connection) {
                    self.held.add_proxy(number, *connection);
                }
                for minion in self.minions_of(*connection) {
                    self.held.remove_wait(number, &minion);
                }
            }
            released.push((job, Vec::from_iter(connections)));
        }
        released
    }
}
