//! The members of a cluster.
//!
//! Every master tells the others of its own connections, so each works out all statuses by itself,
//! with or without etcd. The leader alone writes the members' records there, and the others take
//! their leaves and tags from those.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::future::join_all;
use jiff::Timestamp;
use saltern_cluster::Transaction;
use saltern_common::{Jid, MinionId, msgpack};

use super::Members;
use super::table::Table;
use crate::format::v1::cluster::messages::{Connected, Message, Request};
use crate::format::v1::cluster::records::{self, MEMBERS, QUEUE};
use crate::jobs::ToQueue;
use crate::peers::Peers;
use crate::shared::CommandError;
use crate::sys::clock::{self, monotonic};
use crate::sys::turns::SLICE;

const LET_GO_DEADLINE: Duration = Duration::from_secs(3);
/// etcd takes no more than 1.5 MiB at once, and a minion in a queued job takes about 64 bytes.
const MAX_QUEUED_BYTES: usize = 1400 << 10;
const BYTES_PER_WAIT: usize = 40;

type Result<T> = std::result::Result<T, CommandError>;

impl Members {
    /// Takes a minion that has connected here, or to the master `name`.
    ///
    /// If the minion still has a connection to another master, it has not been away. It may have
    /// moved from one that has just died, and so its leave must stand.
    pub(crate) fn connected_to(&self, name: Option<&str>, connected: Connected) {
        let Connected { ref minion, opened, clock } = connected;
        let is_here = name.is_some() && self.jobs.connected_here_since(minion).is_some();
        let is_there = self.jobs.locations.borrow().of(minion).any(|(at, _)| Some(at) != name);
        let opened = if is_here || is_there { Timestamp::MIN } else { opened };
        self.update(|table, now| table.connected(minion, opened, clock, now));
        if let Some(name) = name {
            self.jobs.turned_up_elsewhere(minion);
            self.jobs.locations.borrow_mut().add(name, connected);
        } else if let Some(peers) = &self.peers {
            peers.broadcast(&Message::Connected(connected));
        }
    }

    pub(crate) fn introduced_by(&self, name: &str, minions: Vec<Connected>) {
        for connected in minions {
            self.confirm(&connected);
            self.jobs.turned_up_elsewhere(&connected.minion);
            self.jobs.locations.borrow_mut().add(name, connected);
        }
    }

    /// An old connection is no return from a leave, unless the member was thought to be away.
    fn confirm(&self, Connected { minion, opened, clock }: &Connected) {
        let opened = if self.status(minion).is_present() { Timestamp::MIN } else { *opened };
        self.update(|table, now| table.connected(minion, opened, *clock, now));
    }

    /// Takes a minion whose last connection here, or to the master `name`, has closed.
    pub(crate) fn disconnected_from(&self, name: Option<&str>, minion: &MinionId) {
        if let Some(name) = name {
            self.jobs.locations.borrow_mut().remove(name, minion);
        } else if let Some(peers) = &self.peers {
            peers.broadcast(&Message::Disconnected(minion.clone()));
        }
        if !self.jobs.is_connected(minion) {
            self.copies.borrow_mut().forget(minion);
            self.update(|table, now| table.disconnected(minion, now));
        }
    }

    /// The master `name` is about to close the connections of these minions.
    pub(crate) fn let_go_by(&self, name: &str, minions: &[MinionId]) {
        for minion in minions {
            self.jobs.locations.borrow_mut().let_go(name, minion, clock::now());
            self.await_if_unplaced(minion);
        }
    }

    /// Looks again at the minions of a master whose link has come or gone.
    pub(crate) async fn review(&self, name: &str, minions: Vec<MinionId>) {
        for slice in minions.chunks(SLICE) {
            for minion in slice {
                let connected = self.jobs.locations.borrow().at(name, minion);
                match connected {
                    Some(connected) => self.confirm(&connected),
                    None => self.await_if_unplaced(minion),
                }
            }
            tokio::task::yield_now().await;
        }
    }

    /// As after a start, the minion keeps its status for `reconnect_grace`, but does not count as
    /// up meanwhile.
    fn await_if_unplaced(&self, minion: &MinionId) {
        if !self.jobs.is_connected(minion) {
            self.started.set(monotonic());
            self.update(|table, now| table.await_return(minion, now));
        }
    }

    /// Tells the master `name` of every minion that is connected here.
    pub(crate) async fn introduce_minions(&self, peers: &Peers, name: &str) {
        for slice in self.jobs.own_minions().chunks(SLICE) {
            let describe = |minion: &MinionId| {
                let opened = self.jobs.connected_here_since(minion)?;
                let clock = self.table.borrow().returned_at(minion);
                Some(Connected { minion: minion.clone(), opened, clock })
            };
            peers.send(name, &Message::Introduced(slice.iter().filter_map(describe).collect()));
            tokio::task::yield_now().await;
        }
    }

    /// Closes the connections of these minions, while all masters hold their jobs.
    pub(crate) async fn let_go(&self, peers: &Peers, minions: &[MinionId]) {
        let (connections, minions) = self.jobs.begin_letting_go(peers, minions);
        for minion in &minions {
            self.await_if_unplaced(minion);
        }
        let request = Request::LetGo(minions);
        let names = peers.linked_names();
        let replies = names.iter().map(|name| peers.ask::<()>(name, &request, LET_GO_DEADLINE));
        for error in join_all(replies).await.into_iter().filter_map(Result::err) {
            log::warn!("minions may miss a job while they move: {error}");
        }
        self.jobs.finish_letting_go(&connections).await;
    }

    /// Takes the leave and the tags from a member's record in etcd.
    pub(crate) fn adopt(&self, id: &MinionId, record: records::Member) {
        let own_key = self.keys.borrow().get(id).cloned();
        if own_key.zip(record.key).is_some_and(|(own, recorded)| own != recorded) {
            return;
        }
        self.update(|table, now| table.adopt(id, record.member.clone(), now));
        let is_agreed = self.table.borrow().pack_one(id).is_some_and(|member| {
            member.status == record.member.status && member.leave == record.member.leave
        });
        if is_agreed {
            self.unshared.borrow_mut().remove(id);
        }
    }

    pub(crate) fn key_digest(&self, id: &MinionId) -> Option<String> {
        self.keys.borrow().get(id).cloned()
    }

    /// The members that differ from etcd, for an upgrade.
    pub(crate) fn unshared(&self) -> BTreeSet<MinionId> {
        self.unshared.borrow().clone()
    }

    pub(crate) fn mark_unshared(&self, ids: BTreeSet<MinionId>) {
        self.unshared.borrow_mut().extend(ids);
    }

    /// Makes the next [`share`](Self::share) write every member.
    pub(crate) fn mark_all_unshared(&self) {
        self.unshared.borrow_mut().extend(self.table.borrow().ids().cloned());
    }

    /// Writes the members that have changed to etcd. Only the leader can.
    pub(crate) async fn share(&self, peers: &Peers) -> Result<()> {
        while !self.unshared.borrow().is_empty() {
            let next = || self.unshared.borrow_mut().pop_first();
            self.write_records(peers, std::iter::from_fn(next)).await?;
        }
        Ok(())
    }

    /// Makes an operator's change to a member, and returns once it is stored. In a cluster, a
    /// change that etcd has not confirmed is undone.
    pub(super) async fn change_and_store(
        &self,
        id: &MinionId,
        change: impl FnOnce(&mut Table, Timestamp),
    ) -> Result<()> {
        let Some(peers) = &self.peers else {
            self.update(change);
            return self.save().await.map_err(CommandError::not_stored);
        };
        peers.agreement.term().ok_or(CommandError::NotLeader)?;
        let before = self.table.borrow().pack_one(id).unwrap_or_default();
        self.update(change);
        let written = self.write_records(peers, [id.clone()].into_iter()).await;
        if written.is_err() {
            self.update(|table, now| table.adopt(id, before, now));
        }
        written
    }

    /// Writes as many of `ids` as one transaction takes.
    async fn write_records(
        &self,
        peers: &Peers,
        mut ids: impl Iterator<Item = MinionId>,
    ) -> Result<()> {
        // Writes go one at a time, so that an older record never lands on a newer one.
        let _lock = self.share_lock.lock().await;
        let term = peers.agreement.term().ok_or(CommandError::NotLeader)?;
        let mut transaction = Transaction::default();
        let mut taken = Vec::new();
        while !transaction.is_full()
            && let Some(id) = ids.next()
        {
            let name = format!("{MEMBERS}{id}");
            let key = self.key_digest(&id);
            match self.table.borrow().pack_one(&id) {
                Some(member) => transaction.put(&name, &records::Member { member, key }),
                None => transaction.delete(&name),
            };
            taken.push(id);
        }
        let written = peers.agreement.commit_as_leader(term, transaction).await;
        if written.is_err() {
            self.unshared.borrow_mut().extend(taken);
        }
        written
    }

    /// Puts a job in the cluster's queue, from which every master takes it up.
    pub(crate) async fn queue_in_etcd(&self, peers: &Peers, queued: &ToQueue) -> Result<()> {
        let ToQueue { job, until, minions } = queued;
        let waits: usize = minions.iter().map(|id| id.as_str().len() + BYTES_PER_WAIT).sum();
        if job.len() + waits > MAX_QUEUED_BYTES {
            let cause = "the job and its list of minions are too large for etcd; queue it in parts";
            return Err(CommandError::Invalid(cause.into()));
        }
        let jid = jid_of(job).ok_or_else(|| CommandError::Invalid("it has no jid".into()))?;
        let minions = minions.iter().map(|id| (id.clone(), self.key_digest(id))).collect();
        let record = records::QueuedJob { job: job.clone(), until: *until, minions };
        let name = format!("{QUEUE}{jid}/");
        let mut transaction = Transaction::default();
        match peers.agreement.commit(transaction.if_at(&name, 0).put(&name, &record)).await? {
            Some(_) => Ok(()),
            None => Err(CommandError::Refused("a job with this jid is queued already".into())),
        }
    }
}

pub(crate) fn jid_of(job: &[u8]) -> Option<Jid> {
    Jid::parse(str::from_utf8(msgpack::peek(job, &["jid"])?).ok()?)
}
