//! Keeps the members, and the jobs that are queued for them, across a restart or an upgrade.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use saltern_common::{Map, MinionId, Value, map};
use tokio::time::{sleep, timeout};

use super::{Members, Table};
use crate::format::v1::members as wire;
use crate::state::RecordKind;
use crate::sys::throttle::Outage;

pub(super) const RECORD: RecordKind = RecordKind {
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
        let wire::File { mut members, mut queued, mut keys } =
            self.writer.load()?.unwrap_or_default();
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

        self.is_unsaved.set(!keys.is_empty());
        self.table.replace(Table::unpack(members, Vec::new()));
        self.keys.replace(keys);
        self.jobs.restore_queued(queued);
        Ok(())
    }

    pub(crate) async fn save(&self) -> Result<()> {
        let current = || {
            self.is_unsaved.set(false);
            self.jobs.take_queue_change();
            wire::File {
                members: self.table.borrow().pack(),
                queued: self.jobs.queued(),
                keys: self.keys.borrow().clone(),
            }
        };
        let saved = self.writer.save(current).await;
        if saved.is_err() {
            self.is_unsaved.set(true);
        }
        saved
    }

    /// Stores the changes that nobody waits for. This never returns.
    pub(crate) async fn keep_saved(self: Rc<Self>) {
        let mut outage = Outage::default();
        loop {
            sleep(SAVE_INTERVAL).await;
            if self.jobs.take_queue_change() {
                self.is_unsaved.set(true);
            }
            if self.is_unsaved.get()
                && let Some(error) = outage.begins(self.save().await)
            {
                log::error!("cannot store the members: {error:#}; it will keep trying");
            }
        }
    }

    /// Stores a job that was just queued. If that fails, it is withdrawn, and `unsent` says why.
    pub(crate) async fn store_queued(&self, job: &Bytes, unsent: &mut Map) {
        let cause = match timeout(QUEUEING_DEADLINE, self.save()).await {
            Ok(Ok(())) => return,
            Ok(Err(error)) => format!("{error:#}"),
            Err(_) => "the disk does not answer".into(),
        };
        log::error!("cannot queue a job: {cause}");
        self.is_unsaved.set(true);
        for id in self.jobs.withdraw(job) {
            if let Some(Value::Map(report)) = unsent.get_mut(id.as_str()) {
                report.extend(map! { "queued" => false, "error" => &cause });
            }
        }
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
        self.is_unsaved.set(true);
    }
}
