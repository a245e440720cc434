//! Events, jobs and returns on their way to a returner. They wait here while it is down.

use std::collections::{BTreeMap, VecDeque};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, Thread};
use std::time::Duration;

use bytes::Bytes;
use saltern_common::ipc::Call;
use saltern_common::{Value, lock, map, python};
use saltern_protocol::ReturnerStatus;
use tokio::sync::oneshot;

use crate::metrics::Metrics;
use crate::shared::{LiveConfig, UpgradeGate};

const MAX_BYTES: usize = 128 << 20;
const BATCH_RECORDS: usize = 1000;
const BATCH_BYTES: usize = 8 << 20;
/// Each batch costs a fork, so records are left to gather unless someone waits for one.
const GATHER_TIME: Duration = Duration::from_millis(250);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);

/// There is a queue, and a thread, for each returner and each kind of content.
#[derive(Clone)]
pub(crate) struct ReturnerQueues {
    live: LiveConfig,
    metrics: Metrics,
    gate: UpgradeGate,
    queues: Arc<Mutex<Backlogs>>,
}

pub(super) type Backlogs = BTreeMap<Destination, Backlog>;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Destination {
    pub(super) returner: String,
    pub(super) content: Content,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Content {
    Events,
    Jobs,
}

pub(super) struct Backlog {
    records: VecDeque<Entry>,
    /// The count and the bytes include the batch that is being stored.
    count: usize,
    bytes: usize,
    dropped: u64,
    /// Why the returner is down, if it is.
    error: Option<String>,
    thread: Thread,
}

struct Entry {
    body: Bytes,
    /// This is dropped when the record is stored, or is known to have to wait.
    _waiter: Option<oneshot::Sender<()>>,
}

/// What a returner made of a batch.
#[derive(Default)]
struct BatchResult {
    /// How many records, from the first, need not be offered again.
    done: usize,
    /// How many of those the returner would not take.
    refused: u64,
    error: Option<String>,
}

impl Content {
    fn name(self) -> &'static str {
        match self {
            Self::Events => "events",
            Self::Jobs => "jobs",
        }
    }
}

impl ReturnerQueues {
    pub(crate) fn new(live: LiveConfig, metrics: Metrics, gate: UpgradeGate) -> Self {
        Self { live, metrics, gate, queues: Arc::default() }
    }

    /// This never blocks.
    pub(crate) fn push(&self, returner: &str, content: Content, body: Bytes) {
        self.add(returner, content, body, None);
    }

    /// Puts a record first. The receiver ends when it is stored, or is known to have to wait.
    pub(crate) fn push_urgent(
        &self,
        returner: &str,
        content: Content,
        body: Bytes,
    ) -> oneshot::Receiver<()> {
        let (waiter, stored) = oneshot::channel();
        self.add(returner, content, body, Some(waiter));
        stored
    }

    /// Whether nothing is left that could be stored now.
    pub(crate) fn is_flushed(&self) -> bool {
        self.lock().values().all(|queue| queue.count == 0 || queue.error.is_some())
    }

    pub(super) fn status(&self) -> Vec<ReturnerStatus> {
        let describe = |(destination, queue): (&Destination, &Backlog)| ReturnerStatus {
            name: destination.returner.clone(),
            content: destination.content.name().into(),
            waiting: queue.count,
            dropped: queue.dropped,
            error: queue.error.clone(),
        };
        self.lock().iter().map(describe).collect()
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Backlogs> {
        lock(&self.queues)
    }

    fn add(
        &self,
        returner: &str,
        content: Content,
        body: Bytes,
        waiter: Option<oneshot::Sender<()>>,
    ) {
        let destination = Destination { returner: returner.into(), content };
        let limit = self.live.running().config().saltern.returner_backlog.count();
        let mut queues = self.lock();
        if !queues.contains_key(&destination)
            && let Some(queue) = self.start_queue(&destination)
        {
            queues.insert(destination.clone(), queue);
        }
        if let Some(queue) = queues.get_mut(&destination) {
            if queue.count < limit && queue.bytes < MAX_BYTES {
                return queue.add(body, waiter);
            }
            queue.dropped += 1;
        }
        if self.metrics.count_overflow("record") {
            let content = content.name();
            log::error!("too many {content} wait for {returner}; further ones are dropped");
        }
    }

    fn start_queue(&self, destination: &Destination) -> Option<Backlog> {
        let returners = self.clone();
        let destination = destination.clone();
        let deliver = move || while returners.deliver_batch(&destination).is_some() {};
        let handle = thread::Builder::new().name("returner".into()).spawn(deliver).ok()?;
        Some(Backlog {
            records: VecDeque::new(),
            count: 0,
            bytes: 0,
            dropped: 0,
            error: None,
            thread: handle.thread().clone(),
        })
    }

    /// Waits for a batch to gather, and offers it. Returns `None` once the queue is gone.
    fn deliver_batch(&self, destination: &Destination) -> Option<()> {
        let was_down = self.lock().get(destination)?.error.is_some();
        thread::park_timeout(if was_down { RETRY_INTERVAL } else { GATHER_TIME });

        let mut queues = self.lock();
        let batch = queues.get_mut(destination)?.take_batch();
        // The batch is now in no queue, and an upgrade would miss it.
        let _guard = self.gate.guard();
        drop(queues);

        let result = self.store(destination, &batch);
        let Destination { returner, content } = destination;
        match (&result.error, was_down) {
            (Some(error), false) => {
                log::error!("{returner} is down, and its {} wait for it: {error}", content.name());
            }
            (None, true) => log::warn!("{returner} takes its {} again", content.name()),
            _ => {}
        }
        self.metrics.dropped("record").inc_by(result.refused);

        let mut queues = self.lock();
        let queue = queues.get_mut(destination)?;
        queue.finish_batch(batch, result);
        let is_idle = queue.count == 0 || queue.error.is_some();
        if is_idle && !self.is_configured(destination) {
            self.metrics.dropped("record").inc_by(queue.count as u64);
            queues.remove(destination);
        }
        Some(())
    }

    fn store(&self, destination: &Destination, batch: &[Entry]) -> BatchResult {
        if batch.is_empty() {
            return BatchResult::default();
        }
        let mut arguments = map! {
            "returner" => &destination.returner,
            "events" => Value::List(Vec::new()),
            "jobs" => Value::List(Vec::new()),
        };
        let bodies: Value = batch.iter().map(|record| record.body.to_vec()).collect();
        arguments.set(destination.content.name(), bodies);

        let timeout = self.live.running().config().saltern.python_timeout;
        let call = super::open(self.live.running(), &Call::new("store", &arguments));
        match call.and_then(|mut open| open.finish(timeout)) {
            Ok(answer) => BatchResult {
                done: answer.field("done").as_int().unwrap_or(0),
                refused: answer.field("refused").as_int().unwrap_or(0),
                error: Some(answer.field("error")).filter(|error| !error.is_nil()).map(python::str),
            },
            Err(error) => BatchResult { done: 0, refused: 0, error: Some(format!("{error:#}")) },
        }
    }

    fn is_configured(&self, Destination { returner, content }: &Destination) -> bool {
        let running = self.live.running();
        let plugins = &running.config().plugins;
        let mut job_caches = plugins.master_job_cache.iter().chain(&plugins.ext_job_cache);
        match content {
            Content::Events => plugins.event_returners.contains(returner),
            Content::Jobs => job_caches.any(|cache| cache == returner),
        }
    }
}

impl Backlog {
    pub(super) fn bodies(&self) -> Vec<Bytes> {
        self.records.iter().map(|record| record.body.clone()).collect()
    }

    fn add(&mut self, body: Bytes, waiter: Option<oneshot::Sender<()>>) {
        self.count += 1;
        self.bytes += body.len();
        // Nobody is kept waiting for a returner that is down.
        if waiter.is_some() && self.error.is_none() {
            self.records.push_front(Entry { body, _waiter: waiter });
            self.thread.unpark();
        } else {
            self.records.push_back(Entry { body, _waiter: None });
        }
    }

    fn take_batch(&mut self) -> Vec<Entry> {
        let mut batch = Vec::new();
        let mut bytes = 0;
        while batch.len() < BATCH_RECORDS
            && bytes < BATCH_BYTES
            && let Some(record) = self.records.pop_front()
        {
            bytes += record.body.len();
            batch.push(record);
        }
        batch
    }

    /// Forgets the records that are done, and puts the rest back in front.
    fn finish_batch(&mut self, mut batch: Vec<Entry>, result: BatchResult) {
        let undone = batch.split_off(result.done.min(batch.len()));
        self.count -= batch.len();
        self.bytes -= batch.iter().map(|record| record.body.len()).sum::<usize>();
        for Entry { body, .. } in undone.into_iter().rev() {
            self.records.push_front(Entry { body, _waiter: None });
        }
        self.dropped += result.refused;
        self.error = result.error;
        if self.error.is_none() && self.count >= BATCH_RECORDS {
            self.thread.unpark();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::shared::testing::live_config;

    #[test]
    fn records_beyond_the_backlog_are_counted_as_dropped() {
        let (live, _root) = live_config("saltern: {returner_backlog: 100}");
        let metrics = Metrics::new();
        let returners = ReturnerQueues::new(live, metrics.clone(), UpgradeGate::default());
        // The queue is put in by hand, so that no thread empties it.
        let destination = Destination { returner: "db".into(), content: Content::Jobs };
        let queue = Backlog {
            records: VecDeque::new(),
            count: 0,
            bytes: 0,
            dropped: 0,
            error: None,
            thread: thread::current(),
        };
        returners.lock().insert(destination, queue);

        for _ in 0..103 {
            returners.push("db", Content::Jobs, "record".into());
        }
        let status = returners.status();
        assert_eq!((status[0].waiting, status[0].dropped), (100, 3));
        assert_eq!(metrics.dropped("record").get(), 3);
    }
}
