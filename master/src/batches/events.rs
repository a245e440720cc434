//! The events that concern batches, on their way from the bus to the thread that drives them.

use std::collections::HashSet;
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use saltern_common::{Jid, lock};

use crate::events::Origin;
use crate::events::{Bus, BusEvent, Subscriber};
use crate::metrics::Metrics;
use crate::shared::{UpgradeGate, UpgradeGuard};

const MAX_BYTES: usize = 128 << 20;

#[derive(Clone)]
pub(crate) struct BatchEvents {
    metrics: Metrics,
    gate: UpgradeGate,
    contents: Arc<Mutex<Contents>>,
    filled: Arc<Condvar>,
}

#[derive(Default)]
struct Contents {
    /// The jids whose returns are wanted.
    watched: HashSet<String>,
    events: Events,
    is_closed: bool,
}

#[derive(Default)]
pub(super) struct Events {
    pub(super) bodies: Vec<Bytes>,
    bytes: usize,
    /// These events are in no hand-over, so an upgrade waits until they have been acted on.
    _guard: Option<UpgradeGuard>,
}

impl Subscriber for BatchEvents {
    fn receive(&self, event: &BusEvent<'_>, _: &Bus) {
        let Some(tag) = event.tag else { return };
        let mut contents = lock(&self.contents);
        // A batch is driven by the master on whose disk it lies.
        let is_wanted = (tag.starts_with("salt/batch/") && event.origin != Origin::OtherMaster)
            || split_return_tag(tag).is_some_and(|(jid, _)| contents.watched.contains(jid));
        if !is_wanted {
            return;
        }
        let events = &mut contents.events;
        if events.bytes >= MAX_BYTES {
            if self.metrics.count_overflow("batch") {
                log::error!("too many events of batches wait; {tag:.200} and others are dropped");
            }
            return;
        }
        events.bodies.push(event.body.clone());
        events.bytes += event.body.len();
        events._guard = Some(self.gate.guard());
        self.filled.notify_one();
    }
}

impl BatchEvents {
    pub(crate) fn new(metrics: Metrics, gate: UpgradeGate) -> Self {
        Self { metrics, gate, contents: Arc::default(), filled: Arc::default() }
    }

    /// Takes all that has come, and waits up to `patience` if nothing has.
    pub(super) fn take(&self, patience: Duration) -> Events {
        let must_wait =
            |contents: &mut Contents| contents.events.bodies.is_empty() && !contents.is_closed;
        let waited = self.filled.wait_timeout_while(lock(&self.contents), patience, must_wait);
        let (mut contents, _) = waited.unwrap_or_else(PoisonError::into_inner);
        std::mem::take(&mut contents.events)
    }

    /// Ends the wait in [`take`](Self::take), now and from now on.
    pub(super) fn close(&self) {
        lock(&self.contents).is_closed = true;
        self.filled.notify_one();
    }

    pub(super) fn watch(&self, jid: &Jid) {
        lock(&self.contents).watched.insert(jid.as_str().into());
    }

    pub(super) fn unwatch(&self, jid: &Jid) {
        lock(&self.contents).watched.remove(jid.as_str());
    }
}

/// Returns the jid and the minion, if this is the tag of a return.
pub(super) fn split_return_tag(tag: &str) -> Option<(&str, &str)> {
    tag.strip_prefix("salt/job/")?.split_once("/ret/")
}
