//! Events, jobs and returns on their way to a returner. They wait here while it is down.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex};
use std::thread::{self, Thread};
use std::time::Duration;

use bytes::Bytes;
use saltern_common::ipc::Call;
use saltern_common::lock;
use saltern_common::{Value, map, python};
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use crate::control::protocol::ReturnerStatus;
use crate::shared::Shared;

const MAX_BYTES: usize = 128 << 20;
const BATCH: usize = 1000;
const BATCH_BYTES: usize = 8 << 20;
/// Each batch costs a fork, so records are left to gather unless someone waits for one.
const PACE: Duration = Duration::from_millis(250);
const RETRY: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) enum Content {
    Events,
    Jobs,
}

pub(super) type Key = (String, Content);

#[derive(Default)]
pub(crate) struct Stores(pub(super) Mutex<BTreeMap<Key, Spool>>);

pub(super) struct Spool {
    records: VecDeque<Record>,
    /// These two count the batch that is being stored, too.
    count: usize,
    bytes: usize,
    dropped: u64,
    error: Option<String>,
    thread: Thread,
}

struct Record {
    body: Bytes,
    /// Dropped when the record is stored, or is known to have to wait.
    _waiter: Option<oneshot::Sender<()>>,
}

impl Stores {
    pub(super) fn status(&self) -> Vec<ReturnerStatus> {
        let describe = |((name, content), spool): (&Key, &Spool)| ReturnerStatus {
            name: name.clone(),
            content: content.name().into(),
            waiting: spool.count,
            dropped: spool.dropped,
            error: spool.error.clone(),
        };
        lock(&self.0).iter().map(describe).collect()
    }

    /// Whether nothing is left that could be stored now.
    pub(crate) fn is_flushed(&self) -> bool {
        lock(&self.0).values().all(|spool| spool.count == 0 || spool.error.is_some())
    }
}

impl Content {
    fn name(self) -> &'static str {
        if self == Self::Events { "events" } else { "jobs" }
    }
}

/// Never blocks. A record with a `waiter` goes first.
pub(crate) fn record(
    shared: &Arc<Shared>,
    returner: &str,
    content: Content,
    body: Bytes,
    waiter: Option<oneshot::Sender<()>>,
) {
    let (mut spools, key) = (lock(&shared.plugins.stores.0), (returner.to_owned(), content));
    if !spools.contains_key(&key) {
        let (own, own_key) = (Arc::clone(shared), key.clone());
        let started = thread::Builder::new()
            .name("returner".into())
            .spawn(move || while deliver(&own, &own_key).is_some() {});
        let spool = |thread| Spool {
            records: VecDeque::new(),
            count: 0,
            bytes: 0,
            dropped: 0,
            error: None,
            thread,
        };
        spools.extend(started.ok().map(|started| (key.clone(), spool(started.thread().clone()))));
    }
    let limit = shared.running().config().saltern.returner_backlog.count();
    match spools.get_mut(&key) {
        Some(spool) if spool.count < limit && spool.bytes < MAX_BYTES => {
            (spool.count, spool.bytes) = (spool.count + 1, spool.bytes + body.len());
            match waiter.filter(|_| spool.error.is_none()) {
                None => spool.records.push_back(Record { body, _waiter: None }),
                waiter => {
                    spool.records.push_front(Record { body, _waiter: waiter });
                    spool.thread.unpark();
                }
            }
        }
        full => {
            full.into_iter().for_each(|spool| spool.dropped += 1);
            if shared.metrics.count_overflow("record") {
                log::error!(
                    "too many {} wait for {returner}; further ones are dropped",
                    content.name()
                );
            }
        }
    }
}

/// One turn of a spool's thread. `None` once the spool is gone.
fn deliver(shared: &Shared, key: &Key) -> Option<()> {
    let (spools, (returner, content)) = (&shared.plugins.stores.0, key);
    let is_down = lock(spools).get(key)?.error.is_some();
    thread::park_timeout(if is_down { RETRY } else { PACE });
    let (mut batch, _unfinished) =
        lock(spools).get_mut(key).map(|spool| (spool.take_batch(), shared.unfinished()))?;
    let answer = if batch.is_empty() { Value::Nil } else { hand_over(shared, key, &batch) };
    let number = |name| answer.field(name).as_int::<usize>().unwrap_or(0);
    let (rest, refused) =
        (batch.split_off(number("done").min(batch.len())), number("refused") as u64);
    let error = Some(answer.field("error")).filter(|error| !error.is_nil()).map(python::str);
    match (&error, is_down) {
        (Some(error), false) => {
            log::error!("{returner} is down, and its {} wait for it: {error}", content.name())
        }
        (None, true) => log::warn!("{returner} takes its {} again", content.name()),
        _ => {}
    }

    let mut spools = lock(spools);
    let spool = spools.get_mut(key)?;
    spool.count -= batch.len();
    spool.bytes -= batch.iter().map(|record| record.body.len()).sum::<usize>();
    rest.into_iter()
        .rev()
        .for_each(|record| spool.records.push_front(Record { _waiter: None, ..record }));
    (spool.dropped, spool.error) = (spool.dropped + refused, error);
    shared.metrics.dropped("record").inc_by(refused);
    if spool.error.is_none() && spool.count >= BATCH {
        spool.thread.unpark();
    }
    if (spool.count == 0 || spool.error.is_some()) && !is_configured(shared, key) {
        shared.metrics.dropped("record").inc_by(spool.count as u64);
        spools.remove(key);
    }
    Some(())
}

fn hand_over(shared: &Shared, (returner, content): &Key, batch: &[Record]) -> Value {
    let mut arguments = map! { "returner" => returner, "events" => Value::List(Vec::new()), "jobs" => Value::List(Vec::new()) };
    arguments
        .set(content.name(), batch.iter().map(|record| record.body.to_vec()).collect::<Value>());
    let deadline = shared.running().config().saltern.python_timeout;
    let answer = super::open(shared.running(), &Call::new("store", &arguments))
        .and_then(|mut open| open.finish(deadline));
    answer.unwrap_or_else(|error| map! { "error" => format!("{error:#}") }.into())
}

fn is_configured(shared: &Shared, (returner, content): &Key) -> bool {
    let running = shared.running();
    let plugins = &running.config().plugins;
    match content {
        Content::Events => plugins.event_returners.contains(returner),
        Content::Jobs => plugins
            .master_job_cache
            .iter()
            .chain(&plugins.ext_job_cache)
            .any(|cache| cache == returner),
    }
}

impl Spool {
    pub(super) fn bodies(&self) -> Vec<Bytes> {
        self.records.iter().map(|record| record.body.clone()).collect()
    }

    fn take_batch(&mut self) -> Vec<Record> {
        let sizes = self
            .records
            .iter()
            .scan(0, |size, record| Some(std::mem::replace(size, *size + record.body.len())));
        let count = sizes.take(BATCH).take_while(|before| *before < BATCH_BYTES).count();
        self.records.drain(..count).collect()
    }
}
