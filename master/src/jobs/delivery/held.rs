//! The jobs that wait for a minion, and their release when it is back.

use std::collections::{BTreeMap, BTreeSet};
use std::mem::take;
use std::ops::Range;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::MinionId;

use super::{Delivery, SIGN_IN_GAP, TIME_TO_IDENTIFY};
use crate::net::ConnectionId;

const MAX_JOBS: usize = 10_000;
const MAX_BYTES: usize = 32 << 20;

/// A job, and the connections that it is to go down now.
pub(in crate::jobs) type ReleasedJob = (Bytes, Vec<ConnectionId>);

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
    /// The waiting minions that are being taken off the disk, and will then be sent the job.
    pub(super) releasing: BTreeSet<MinionId>,
}

impl HeldJob {
    pub(super) fn size(&self) -> usize {
        self.job.len() + 64 * self.minions.len() + 16 * self.proxies.len()
    }
}

impl Delivery {
    pub(super) fn has_room(&self) -> bool {
        self.held.len() < MAX_JOBS && self.held.iter().map(HeldJob::size).sum::<usize>() < MAX_BYTES
    }

    /// Takes a job out of the queue, and returns the minions that still waited for it.
    pub(in crate::jobs) fn withdraw(&mut self, job: &Bytes) -> Vec<MinionId> {
        match self.held.iter().rposition(|held| held.is_queued && held.job == job) {
            Some(index) => self.held.remove(index).minions.into_keys().collect(),
            None => Vec::new(),
        }
    }

    /// Returns the jobs that can go now and are not on the disk, oldest first.
    pub(in crate::jobs) fn release_unqueued(&mut self) -> Vec<ReleasedJob> {
        self.release(|held, _| !held.is_queued)
    }

    /// Marks the minions that can now be sent a queued job, and says whether there are any.
    pub(in crate::jobs) fn begin_release(&mut self) -> bool {
        let mut all = take(&mut self.held);
        for held in all.iter_mut().filter(|held| held.is_queued) {
            held.releasing = self.ready(held).map(|(minion, _)| minion.clone()).collect();
        }
        self.held = all;
        self.held.iter().any(|held| !held.releasing.is_empty())
    }

    /// A minion that has gone again since it was marked stays in the queue.
    pub(in crate::jobs) fn finish_release(&mut self, is_saved: bool) -> Vec<ReleasedJob> {
        let released = self.release(|held, minion| is_saved && held.releasing.contains(minion));
        for held in &mut self.held {
            held.releasing.clear();
        }
        released
    }

    /// Removes and returns the held jobs whose time is up.
    pub(in crate::jobs) fn expire(&mut self, now: Timestamp) -> Vec<HeldJob> {
        self.arriving.retain(|_, arrival| now < arrival.signed_in + SIGN_IN_GAP);
        let mut all = take(&mut self.held);
        all.retain(|held| !held.minions.is_empty());
        let may_yet_go = |held: &HeldJob| {
            self.unidentified.values().any(|connection| connection.opened <= held.until)
                || self.ready(held).next().is_some()
        };
        let is_over = |held: &mut HeldJob| {
            now > held.until && (now > held.until + TIME_TO_IDENTIFY || !may_yet_go(held))
        };
        let expired = all.extract_if(.., is_over).collect();
        self.held = all;
        expired
    }

    /// The minions that came in time and are certain to lack the job, each with its newest
    /// connection.
    fn ready<'a>(
        &'a self,
        held: &'a HeldJob,
    ) -> impl Iterator<Item = (&'a MinionId, ConnectionId)> {
        held.minions.iter().filter_map(|(minion, sent)| {
            let newest = *self.connections_of(minion).iter().max()?;
            let (_, opened) = self.identified.get(&newest)?;
            let may_have_it = self.unidentified.range(sent.clone()).next().is_some();
            (*opened <= held.until && !may_have_it).then_some((minion, newest))
        })
    }

    fn release(&mut self, is_chosen: impl Fn(&HeldJob, &MinionId) -> bool) -> Vec<ReleasedJob> {
        let mut all = take(&mut self.held);
        let mut released = Vec::new();
        for held in all.iter_mut().filter(|held| !held.is_queued || !held.releasing.is_empty()) {
            let chosen = self.ready(held).filter(|(minion, _)| is_chosen(held, minion));
            let connections: BTreeSet<_> = chosen.map(|(_, connection)| connection).collect();
            if connections.is_empty() {
                continue;
            }
            let is_reached = |minion: &MinionId| {
                self.connections_of(minion).iter().any(|id| connections.contains(id))
            };
            held.minions.retain(|minion, _| !is_reached(minion));
            held.proxies.extend(connections.iter().filter(|id| self.proxies.contains_key(id)));
            released.push((held.job.clone(), Vec::from_iter(connections)));
        }
        self.held = all;
        released
    }
}
