//! The events that concern batches, on their way from the bus to the thread that drives them.

use std::collections::HashSet;
use std::sync::{Condvar, Mutex, PoisonError};
use std::time::Duration;

use bytes::Bytes;
use saltern_common::{Jid, lock};

use crate::shared::{Shared, Unfinished};

const MAX_BYTES: usize = 128 << 20;

#[derive(Default)]
pub(crate) struct Inbox {
    contents: Mutex<Contents>,
    filled: Condvar,
}

#[derive(Default)]
struct Contents {
    /// The jids whose returns are wanted.
    watched: HashSet<String>,
    events: Events,
}

#[derive(Default)]
pub(super) struct Events {
    pub(super) bodies: Vec<Bytes>,
    bytes: usize,
    /// They are in no hand-over, so an upgrade waits until they have been acted on.
    _unfinished: Option<Unfinished>,
}

impl Inbox {
    /// For every event on the bus.
    pub(crate) fn offer(&self, shared: &Shared, tag: &str, body: &[u8]) {
        let mut contents = lock(&self.contents);
        let is_wanted = tag.starts_with("salt/batch/")
            || split_return_tag(tag).is_some_and(|(jid, _)| contents.watched.contains(jid));
        if !is_wanted {
            return;
        }
        let events = &mut contents.events;
        if events.bytes >= MAX_BYTES {
            if shared.metrics.count_overflow("batch") {
                log::error!("too many events of batches wait; {tag:.200} and others are dropped");
            }
            return;
        }
        events.bodies.push(Bytes::copy_from_slice(body));
        events.bytes += body.len();
        events._unfinished = Some(shared.unfinished());
        self.filled.notify_one();
    }

    pub(super) fn take(&self, patience: Duration) -> Events {
        let is_empty = |contents: &mut Contents| contents.events.bodies.is_empty();
        let waited = self.filled.wait_timeout_while(lock(&self.contents), patience, is_empty);
        let (mut contents, _) = waited.unwrap_or_else(PoisonError::into_inner);
        std::mem::take(&mut contents.events)
    }

    pub(super) fn watch(&self, jid: &Jid) {
        lock(&self.contents).watched.insert(jid.as_str().into());
    }

    pub(super) fn unwatch(&self, jid: &Jid) {
        lock(&self.contents).watched.remove(jid.as_str());
    }
}

/// The jid, and the minion.
pub(super) fn split_return_tag(tag: &str) -> Option<(&str, &str)> {
    tag.strip_prefix("salt/job/")?.split_once("/ret/")
}
