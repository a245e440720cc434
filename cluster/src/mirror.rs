//! Follows all of the cluster's records, and reports how they change.
//!
//! Some releases of etcd can drop a deletion from a watch. So the records are listed again after
//! every broken watch, and now and then, and what differs is reported like any other change.

use std::collections::HashMap;
use std::convert::Infallible;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, timeout_at};

use crate::etcd::wire;
use crate::{Record, Records, Revision, Unavailable};

const RETRY_DELAY: Duration = Duration::from_millis(250);
const RELIST_INTERVAL: Duration = Duration::from_secs(600);

pub enum Update {
    /// The changes that lead to this revision. The first such update holds every record.
    Changes { revision: Revision, deleted: Vec<String>, written: Vec<Record> },
    /// No member of etcd answers. The next `Changes` say that one does again.
    Lost(Unavailable),
}

struct Mirror {
    records: Records,
    updates: mpsc::Sender<Update>,
    /// A digest of each record that has been reported.
    known: HashMap<String, u64>,
    hasher: RandomState,
}

/// Runs until `updates` is closed.
pub async fn follow(records: Records, updates: mpsc::Sender<Update>) {
    let mut mirror = Mirror { records, updates, known: HashMap::new(), hasher: RandomState::new() };
    while !mirror.updates.is_closed() {
        match mirror.list().await {
            Ok(revision) => {
                let _ = timeout_at(Instant::now() + RELIST_INTERVAL, mirror.watch(revision)).await;
            }
            Err(cause) => _ = mirror.updates.send(Update::Lost(cause)).await,
        }
        sleep(RETRY_DELAY).await;
    }
}

impl Mirror {
    async fn list(&mut self) -> Result<Revision, Unavailable> {
        let (listed, revision) = self.records.list("").await?;
        let mut before = std::mem::take(&mut self.known);
        let mut written = Vec::new();
        for record in listed {
            let digest = self.digest(&record);
            self.known.insert(record.name.clone(), digest);
            if before.remove(&record.name) != Some(digest) {
                written.push(record);
            }
        }
        let deleted = before.into_keys().collect();
        let _ = self.updates.send(Update::Changes { revision, deleted, written }).await;
        Ok(revision)
    }

    /// Cancelling this loses nothing, because a change is noted only as it is reported.
    async fn watch(&mut self, revision: Revision) -> Result<Infallible, Unavailable> {
        let revision_of = |event: &wire::Event| event.kv.as_ref().map_or(0, |kv| kv.mod_revision);
        let mut watch = self.records.watch_after(revision).await?;
        loop {
            let events = watch.next().await?;
            for events in events.chunk_by(|one, next| revision_of(one) == revision_of(next)) {
                let updates = self.updates.clone();
                if let Ok(room) = updates.reserve().await {
                    room.send(self.note(revision_of(&events[0]), events));
                }
            }
        }
    }

    fn note(&mut self, revision: Revision, events: &[wire::Event]) -> Update {
        let mut deleted = Vec::new();
        let mut written = Vec::new();
        for event in events {
            let Some(record) = event.kv.as_ref().map(|kv| self.records.open(kv)) else { continue };
            if event.kind == wire::DELETE {
                self.known.remove(&record.name);
                deleted.push(record.name);
            } else {
                self.known.insert(record.name.clone(), self.digest(&record));
                written.push(record);
            }
        }
        Update::Changes { revision, deleted, written }
    }

    /// The revision alone would not do, because a restored etcd uses its revisions again.
    fn digest(&self, record: &Record) -> u64 {
        self.hasher.hash_one((record.revision, &record.value))
    }
}
