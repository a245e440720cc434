//! The rollouts of a cluster.
//!
//! Only the leader has rollouts at work, and it saves them to etcd. Every master keeps a copy of
//! those records, from which it begins if it becomes the leader, and which it writes to its own
//! disk so that it could go on alone.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use saltern_cluster::{Revision, Transaction};
use saltern_common::event::TRIMMED;
use saltern_common::msgpack;

use super::Rollouts;
use super::state::State;
use crate::format::v1::cluster::records::ROLLOUTS;
use crate::format::v2::RolloutRecord;
use crate::peers::Peers;
use crate::shared::CommandError;
use crate::state::{Change, Key, Stored};
use crate::sys::turns::{self, SLICE};

/// etcd is no place for returns, so a larger one is known only to the leader that received it.
const MAX_SHARED_RETURN: usize = 4 << 10;

type Result<T> = std::result::Result<T, CommandError>;

/// This master's copy of the records in etcd.
#[derive(Default)]
pub(super) struct Replica {
    records: RefCell<BTreeMap<Key, RolloutRecord>>,
    unsaved: RefCell<BTreeSet<Key>>,
}

impl Stored for Replica {
    type Record = RolloutRecord;

    fn mark_all_changed(&self) {
        self.unsaved.replace(self.records.borrow().keys().cloned().collect());
    }

    fn take_changes(&self, changes: &mut Vec<Change<RolloutRecord>>) -> bool {
        let mut unsaved = self.unsaved.borrow_mut();
        for key in std::iter::from_fn(|| unsaved.pop_first()).take(SLICE) {
            changes.push(match self.records.borrow().get(&key) {
                Some(record) => Change::Put(key, record.clone()),
                None => Change::Delete(key),
            });
        }
        !unsaved.is_empty()
    }
}

impl Rollouts {
    /// Turns what this master has loaded from its disk into the copy, for it may be the first.
    pub(super) fn begin_as_follower(&self) {
        let mut changes = Vec::new();
        self.mark_all_changed();
        while self.state.borrow_mut().take_changes(&mut changes) {}
        for change in changes {
            if let Change::Put(key, record) = change {
                self.replica.records.borrow_mut().insert(key, record);
            }
        }
        self.replica.mark_all_changed();
        self.stop_leading();
    }

    /// Empties the copy, which is about to be filled from etcd.
    pub(crate) fn clear_replica(&self) {
        self.replica.records.take();
        self.writer.rewrite();
    }

    /// Takes a change in etcd. `name` is what follows [`ROLLOUTS`].
    pub(crate) fn replicate(&self, name: &str, record: Option<RolloutRecord>) {
        let Some((family, name)) = name.split_once('/') else { return };
        let key = Key::new(family, name);
        self.replica.unsaved.borrow_mut().insert(key.clone());
        match record {
            Some(record) => self.replica.records.borrow_mut().insert(key, record),
            None => self.replica.records.borrow_mut().remove(&key),
        };
    }

    /// Sets the rollouts to work as the copy has them. That must be up to date with the new term.
    pub(crate) async fn begin_leading(&self) {
        // A scan that is under way would apply its findings to other rollouts than it began with.
        let _lock = self.scan_lock.lock().await;
        let records: Vec<_> = self.replica.records.borrow().values().cloned().collect();
        let state = turns::aside_if_large(records.len(), move || State::assemble(records)).await;
        self.stop_leading();
        self.state.replace(state);
        // No leave may be weighed before the members that are in their turns count as down.
        self.caught_up().await;
    }

    pub(crate) fn stop_leading(&self) {
        let before = self.state.take();
        tokio::task::spawn_blocking(move || drop(before));
        self.sources.take();
        self.last_scan.take();
        self.save_error.take();
        self.members.give_all_back();
    }

    /// Writes the whole copy to etcd, for a cluster that has no records yet.
    pub(crate) async fn seed(&self, peers: &Peers, term: Revision) -> Result<()> {
        let records = self.replica.records.borrow().clone();
        let changes = records.into_iter().map(|(key, record)| Change::Put(key, record));
        commit(peers, term, changes.collect()).await
    }

    pub(super) async fn save_to_etcd(&self, peers: &Peers) -> Result<()> {
        let _lock = self.share_lock.lock().await;
        let term = peers.agreement.term().ok_or(CommandError::NotLeader)?;
        let mut changes = Vec::new();
        while self.take_changes(&mut changes) {
            tokio::task::yield_now().await;
        }
        commit(peers, term, changes).await
    }
}

/// Many changes take several transactions, and the leader may die between them. So a hold is
/// written first, and any other head last: a rollout never goes on from half of a change.
async fn commit(peers: &Peers, term: Revision, changes: Vec<Change<RolloutRecord>>) -> Result<()> {
    let mut latest = BTreeMap::new();
    for change in changes {
        match change {
            Change::Put(key, record) => _ = latest.insert(key, Some(trimmed(record))),
            Change::Delete(key) => _ = latest.insert(key, None),
            Change::DeleteFamily(family) => {
                latest.retain(|key: &Key, _| key.family != family);
                let mut transaction = Transaction::default();
                transaction.delete_under(&format!("{ROLLOUTS}{family}/"));
                peers.agreement.commit_as_leader(term, transaction).await?;
            }
            Change::DeleteAll => {}
        }
    }
    let mut ordered = Vec::from_iter(latest);
    ordered.sort_by_key(|(_, record)| match record {
        Some(RolloutRecord::Rollout { head, .. }) if head.hold.is_some() => 0,
        Some(RolloutRecord::Rollout { .. }) => 2,
        _ => 1,
    });
    let mut transaction = Transaction::default();
    for (Key { family, name }, record) in ordered {
        let name = format!("{ROLLOUTS}{family}/{name}");
        match record {
            Some(record) => transaction.put(&name, &record),
            None => transaction.delete(&name),
        };
        if transaction.is_full() {
            peers.agreement.commit_as_leader(term, std::mem::take(&mut transaction)).await?;
        }
    }
    if !transaction.is_empty() {
        peers.agreement.commit_as_leader(term, transaction).await?;
    }
    Ok(())
}

fn trimmed(record: RolloutRecord) -> RolloutRecord {
    match record {
        RolloutRecord::Return { name, id, packed } if packed.len() > MAX_SHARED_RETURN => {
            RolloutRecord::Return { name, id, packed: msgpack::encode(&TRIMMED.into()).into() }
        }
        other => other,
    }
}
