//! Minions that move between the masters of a cluster, and the queue that the masters share.

use std::collections::BTreeSet;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_common::ipc::Publication;

use super::Delivery;
use super::held::HeldJob;
use crate::jobs::ToQueue;
use crate::jobs::locations::MOVE_TIME;
use crate::net::ConnectionId;

impl Delivery {
    pub(in crate::jobs) fn minions(&self) -> impl Iterator<Item = &MinionId> {
        self.by_minion.keys()
    }

    /// Returns when the minion's newest connection was opened, of those that are not closing.
    pub(in crate::jobs) fn staying_since(&self, minion: &MinionId) -> Option<Timestamp> {
        let staying = self.connections_of(minion).iter().filter(|id| !self.closing.contains(id));
        staying.filter_map(|id| Some(self.identified.get(id)?.1)).max()
    }

    /// Returns the connections that are known to be those of the job's minions, each once.
    pub(in crate::jobs) fn known_connections(&self, job: &Publication) -> Vec<ConnectionId> {
        let concerned = job.expected.iter().chain(&job.possible);
        let known: BTreeSet<_> = concerned.flat_map(|minion| self.connections_of(minion)).collect();
        known.into_iter().copied().collect()
    }

    pub(in crate::jobs) fn has_unidentified(&self) -> bool {
        self.unidentified.iter().next().is_some()
    }

    pub(in crate::jobs) fn opened_at(&self, id: ConnectionId) -> Option<Timestamp> {
        let identified = self.identified.get(&id).map(|(_, opened)| *opened);
        identified.or_else(|| Some(self.unidentified.get(id)?.opened))
    }

    /// A minion that is behind a connection below `first_unsent` is sent the job now, and so its
    /// wait ends when that connection is identified.
    pub(in crate::jobs) fn hold_for_moving(
        &mut self,
        job: &Bytes,
        minions: Vec<MinionId>,
        first_unsent: ConnectionId,
        now: Timestamp,
    ) {
        if !minions.is_empty() && self.held.has_room() {
            self.held.insert(HeldJob {
                job: job.clone(),
                until: now + MOVE_TIME,
                is_queued: false,
                minions: minions.into_iter().map(|id| (id, first_unsent..first_unsent)).collect(),
                proxies: BTreeSet::new(),
            });
        }
    }

    pub(in crate::jobs) fn stop_expecting(&mut self, minion: &MinionId) {
        self.arriving.remove(minion);
        if !self.is_connected(minion) {
            self.end_waits(minion, |held| !held.is_queued);
        }
    }

    /// Returns the connections of these minions, and every minion that is behind one of them.
    pub(in crate::jobs) fn mark_closing(
        &mut self,
        minions: &[MinionId],
    ) -> (Vec<ConnectionId>, Vec<MinionId>) {
        let connections = minions.iter().flat_map(|minion| self.connections_of(minion));
        let connections: BTreeSet<_> = connections.copied().collect();
        let minions: BTreeSet<_> = connections.iter().flat_map(|id| self.minions_of(*id)).collect();
        self.closing.extend(&connections);
        (Vec::from_iter(connections), Vec::from_iter(minions))
    }

    /// Adds a job of the cluster's queue. Its minions may have connected since it was queued.
    pub(in crate::jobs) fn queue(&mut self, job: Bytes, until: Timestamp, minions: Vec<MinionId>) {
        let connected = minions.iter().filter(|minion| self.by_minion.contains_key(minion));
        self.back.extend(connected.cloned());
        let minions = minions.into_iter().map(|minion| (minion, 0..0)).collect();
        self.held.insert(HeldJob {
            job,
            until,
            is_queued: true,
            minions,
            proxies: BTreeSet::new(),
        });
    }

    pub(in crate::jobs) fn unqueue_for(&mut self, job: &Bytes, minion: &MinionId) {
        self.end_waits(minion, |held| held.is_queued && held.job == job);
    }

    pub(in crate::jobs) fn is_queued_for(&self, job: &Bytes, minion: &MinionId) -> bool {
        self.held.of(minion).any(|(_, held)| held.is_queued && held.job == job)
    }

    pub(in crate::jobs) fn queued(&self) -> Vec<ToQueue> {
        let describe = |(_, held): (_, &HeldJob)| ToQueue {
            job: held.job.clone(),
            until: held.until,
            minions: held.minions.keys().cloned().collect(),
        };
        self.held.iter().filter(|(_, held)| held.is_queued).map(describe).collect()
    }

    pub(in crate::jobs) fn clear_queue(&mut self) {
        let queued = self.held.iter().filter(|(_, held)| held.is_queued);
        for number in Vec::from_iter(queued.map(|(number, _)| number)) {
            self.held.remove(number);
        }
    }

    pub(in crate::jobs) fn releasing(&self) -> Vec<(Bytes, MinionId)> {
        let waits = self.held.releasing();
        waits
            .filter_map(|(number, id)| Some((self.held.get(*number)?.job.clone(), id.clone())))
            .collect()
    }
}
