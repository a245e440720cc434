//! Keeps the members, and the jobs that are queued for them, across a restart or an upgrade.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use saltern_common::MinionId;
use tokio::time::{sleep, timeout};

use super::{Members, Table, Unsent, records};
use crate::format::v1::members as wire;
use crate::state::{Found, RecordKind};
use crate::sys::throttle::Outage;

pub(super) const RECORDS: RecordKind = RecordKind {
    name: "members",
    version: 1,
    if_lost: "leaves, tags and queued jobs are forgotten",
};
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
/// Stock `salt` sends its job again after 5 s.
const QUEUEING_DEADLINE: Duration = Duration::from_secs(4);

impl Members {
    /// Reads what was stored for the minions that still have the same key. `accepted` has the
    /// digest of each key that could be read.
    pub(crate) fn load(&self, accepted: &BTreeMap<MinionId, Option<String>>) -> Result<()> {
        let wire::File { mut members, mut queued, mut keys } = match self.writer.load()? {
            Found::OldFile(file) => file,
            Found::Records(records) => records::assemble(records),
        };
        let has_same_key = |id: &MinionId| match (accepted.get(id), keys.get(id)) {
            (Some(Some(now)), Some(before)) => now == before,
            (found, _) => found.is_some(),
        };
        members.retain(|id, _| has_same_key(id));
        for held in &mut queued {
            held.minions.retain(|id, _| has_same_key(id));
        }
        keys.retain(|id, _| accepted.contains_key(id));
        keys.extend(accepted.iter().filter_map(|(id, key)| Some((id.clone(), key.clone()?))));

        // Some records have just been dropped, and the queued jobs are numbered anew.
        self.writer.rewrite();
        self.table.replace(Table::unpack(members, Vec::new()));
        self.keys.replace(keys);
        self.jobs.restore_queued(queued);
        Ok(())
    }

    pub(crate) async fn save(&self) -> Result<()> {
        self.writer.save(self).await
    }

    /// Stores the changes that nobody waits for. This never returns.
    pub(crate) async fn keep_saved(self: Rc<Self>) {
        let mut outage = Outage::default();
        loop {
            sleep(SAVE_INTERVAL).await;
            if let Some(error) = outage.begins(self.save().await) {
                log::error!("cannot store the members: {error:#}; it will keep trying");
            }
        }
    }

    /// Stores a job that was just queued. If that fails, it is withdrawn, and `unsent` says why.
    pub(crate) async fn store_queued(&self, job: &Bytes, unsent: &mut Unsent) {
        if let (Some(peers), Some(queued)) = (&self.peers, self.jobs.take_to_queue(job)) {
            if let Err(error) = self.queue_in_etcd(peers, &queued).await {
                log::error!("cannot queue a job: {error}");
                unsent.withdrawn = Some((error.to_string(), queued.minions));
            }
            return;
        }
        let cause = match timeout(QUEUEING_DEADLINE, self.save()).await {
            Ok(Ok(())) => return,
            Ok(Err(error)) => format!("{error:#}"),
            Err(_) => "the disk does not answer".into(),
        };
        log::error!("cannot queue a job: {cause}");
        unsent.withdrawn = Some((cause, self.jobs.withdraw(job)));
    }

    pub(crate) fn pack(&self) -> wire::HandOver {
        let table = self.table.borrow();
        let (delivery, rekeying, jids) = self.jobs.pack();
        wire::HandOver {
            table: wire::Table { members: table.pack() },
            links: table.pack_links(),
            keys: self.keys.borrow().clone(),
            delivery,
            rekeying,
            jids,
            started: self.started.get(),
        }
    }

    pub(crate) fn unpack(&self, packed: wire::HandOver) {
        self.table.replace(Table::unpack(packed.table.members, packed.links));
        self.keys.replace(packed.keys);
        self.jobs.unpack(packed.delivery, packed.rekeying, &packed.jids);
        self.started.set(packed.started);
        self.writer.rewrite();
    }
}
