//! The messages of one lane that one master has yet to acknowledge. This does no I/O.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use saltern_common::lock;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

use super::frames::Ack;

/// A master that acknowledges nothing for this long is not reachable, and nobody waits for it.
pub(super) const SILENCE: Duration = Duration::from_secs(3);
/// Nothing is kept for a master that has been unreachable for this long.
const LONGEST_ABSENCE: Duration = Duration::from_secs(60);
/// A sender that can wait does so from half of this on.
const MAX_BYTES: usize = 128 << 20;
/// What a message costs besides its bytes.
const OVERHEAD: usize = 64;

/// Those who wait for other masters to have a message. Each is told by the dropping of its sender.
/// No one waits for a master that is unreachable.
#[derive(Default)]
pub struct Receipt {
    for_one: Mutex<Vec<oneshot::Sender<()>>>,
    for_all: Vec<oneshot::Sender<()>>,
}

pub(super) struct Outbox {
    stored: StoredOutbox,
    /// The receipts of some of the messages, under their numbers.
    receipts: VecDeque<(u64, Arc<Receipt>)>,
    bytes: usize,
    /// When the master last showed that it keeps up.
    heard: Instant,
    /// Whether messages are being thrown away, until there is a connection again.
    is_discarding: bool,
}

/// What an upgrade carries over.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct StoredOutbox {
    /// A new stream tells the other master that it may have missed messages.
    stream: u64,
    /// The number of the message before the first in the backlog.
    acknowledged: u64,
    backlog: VecDeque<Bytes>,
    /// The incarnation of the other master that the messages are for.
    receiver: Option<u64>,
}

pub(super) fn random() -> u64 {
    RandomState::new().hash_one(())
}

impl Receipt {
    /// `waiter` is dropped once one other master has stored the message.
    pub fn wait_for_one(&mut self, waiter: oneshot::Sender<()>) {
        lock(&self.for_one).push(waiter);
    }

    /// `waiter` is dropped once every other master has dealt with the message.
    pub fn wait_for_all(&mut self, waiter: oneshot::Sender<()>) {
        self.for_all.push(waiter);
    }
}

impl StoredOutbox {
    pub(super) fn empty(receiver: Option<u64>) -> Self {
        Self { stream: random(), acknowledged: 0, backlog: VecDeque::new(), receiver }
    }
}

impl Outbox {
    pub(super) fn new(stored: StoredOutbox, now: Instant) -> Self {
        let bytes = stored.backlog.iter().map(|message| message.len() + OVERHEAD).sum();
        Self { stored, receipts: VecDeque::new(), bytes, heard: now, is_discarding: false }
    }

    pub(super) fn pack(&self) -> StoredOutbox {
        if self.is_discarding { StoredOutbox::empty(None) } else { self.stored.clone() }
    }

    pub(super) fn stream(&self) -> u64 {
        self.stored.stream
    }

    pub(super) fn is_reachable(&self, now: Instant) -> bool {
        !self.is_discarding && now < self.heard + SILENCE
    }

    pub(super) fn is_empty(&self) -> bool {
        self.stored.backlog.is_empty()
    }

    pub(super) fn has_room(&self) -> bool {
        self.bytes < MAX_BYTES / 2
    }

    /// Returns false if there was no room, in which case the whole backlog is dropped.
    pub(super) fn push(
        &mut self,
        message: Bytes,
        receipt: Option<&Arc<Receipt>>,
        now: Instant,
    ) -> bool {
        if self.is_discarding {
            return true;
        }
        let has_room = self.bytes < MAX_BYTES;
        if !has_room {
            self.restart();
        }
        self.bytes += message.len() + OVERHEAD;
        self.stored.backlog.push_back(message);
        if let Some(receipt) = receipt.filter(|_| self.is_reachable(now)) {
            let number = self.stored.acknowledged + self.stored.backlog.len() as u64;
            self.receipts.push_back((number, Arc::clone(receipt)));
        }
        has_room
    }

    /// Returns the first message after the number `sent`, with its own number.
    pub(super) fn next(&self, sent: u64) -> Option<(u64, Bytes)> {
        let sent = sent.max(self.stored.acknowledged);
        let message = self.stored.backlog.get((sent - self.stored.acknowledged) as usize)?;
        Some((sent + 1, message.clone()))
    }

    pub(super) fn acknowledge(&mut self, ack: Ack, now: Instant) {
        if ack.done > self.stored.acknowledged || self.is_empty() {
            self.heard = now;
        }
        while self.stored.acknowledged < ack.done
            && let Some(message) = self.stored.backlog.pop_front()
        {
            self.stored.acknowledged += 1;
            self.bytes -= message.len() + OVERHEAD;
        }
        while let Some((number, receipt)) = self.receipts.pop_front_if(|(at, _)| *at <= ack.done) {
            if number > ack.failed {
                lock(&receipt.for_one).clear();
            }
        }
    }

    /// Gives up on a master that has been silent for too long.
    pub(super) fn expire(&mut self, now: Instant) {
        if !self.is_reachable(now) {
            self.receipts.clear();
        }
        if !self.is_discarding && now >= self.heard + LONGEST_ABSENCE {
            self.restart();
            self.is_discarding = true;
        }
    }

    /// Notes that there is a connection, and returns the stream that it is to carry.
    pub(super) fn connected(&mut self, now: Instant) -> u64 {
        if std::mem::take(&mut self.is_discarding) {
            self.restart();
            self.heard = now;
        }
        self.stream()
    }

    /// What was meant for a master before its restart is dropped, because it may have acted on it.
    pub(super) fn welcomed(&mut self, incarnation: u64, now: Instant) {
        if self.stored.receiver.replace(incarnation).is_some_and(|known| known != incarnation) {
            self.restart();
            self.heard = now;
        }
    }

    fn restart(&mut self) {
        self.stored = StoredOutbox::empty(self.stored.receiver);
        self.receipts.clear();
        self.bytes = 0;
    }
}

#[cfg(test)]
mod tests {
    use tokio::sync::oneshot::error::TryRecvError;

    use super::*;

    fn outboxes(now: Instant) -> [Outbox; 2] {
        [(); 2].map(|()| Outbox::new(StoredOutbox::empty(None), now))
    }

    /// Sends one message to all, and returns those who wait for one master and for all.
    fn broadcast(outboxes: &mut [Outbox], now: Instant) -> [oneshot::Receiver<()>; 2] {
        let [(to_one, one), (to_all, all)] = [oneshot::channel(), oneshot::channel()];
        let mut receipt = Receipt::default();
        receipt.wait_for_one(to_one);
        receipt.wait_for_all(to_all);
        let receipt = Arc::new(receipt);
        for outbox in outboxes {
            outbox.push("message".into(), Some(&receipt), now);
        }
        [one, all]
    }

    fn are_over(waits: &mut [oneshot::Receiver<()>; 2]) -> [bool; 2] {
        waits.each_mut().map(|wait| wait.try_recv() == Err(TryRecvError::Closed))
    }

    #[test]
    fn a_wait_ends_with_the_first_master_that_stores_or_with_the_last() {
        let now = Instant::now();
        let mut outboxes = outboxes(now);
        let mut waits = broadcast(&mut outboxes, now);
        assert_eq!(are_over(&mut waits), [false, false]);
        outboxes[0].acknowledge(Ack { done: 1, failed: 0 }, now);
        assert_eq!(are_over(&mut waits), [true, false]);
        outboxes[1].acknowledge(Ack { done: 1, failed: 0 }, now);
        assert_eq!(are_over(&mut waits), [true, true]);
    }

    #[test]
    fn a_master_that_cannot_store_is_no_second_copy_and_a_silent_one_is_not_waited_for() {
        let now = Instant::now();
        let mut outboxes = outboxes(now);
        let mut waits = broadcast(&mut outboxes, now);
        outboxes[0].acknowledge(Ack { done: 1, failed: 1 }, now);
        assert_eq!(are_over(&mut waits), [false, false]);
        outboxes[1].expire(now + SILENCE);
        assert_eq!(are_over(&mut waits), [true, true]);
        assert_eq!(outboxes[1].next(0), Some((1, "message".into())));
    }

    #[test]
    fn whatever_drops_a_message_begins_a_new_stream() {
        let now = Instant::now();
        let drops: [fn(&mut Outbox, Instant); 3] = [
            |outbox, now| outbox.welcomed(2, now),
            |outbox, now| outbox.expire(now + LONGEST_ABSENCE),
            |outbox, now| {
                let large = Bytes::from(vec![0; MAX_BYTES / 8]);
                while outbox.push(large.clone(), None, now) {}
            },
        ];
        for lose_messages in drops {
            let mut outbox = Outbox::new(StoredOutbox::empty(Some(1)), now);
            outbox.push("old".into(), None, now);
            outbox.welcomed(1, now);
            let stream = outbox.connected(now);
            assert_eq!(outbox.next(0), Some((1, "old".into())));
            lose_messages(&mut outbox, now);
            assert_ne!(outbox.connected(now), stream);
            assert_ne!(outbox.next(0), Some((1, "old".into())));
        }
    }
}
