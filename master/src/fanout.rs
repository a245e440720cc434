//! One message to many peers, each with its own bounded queue, so that a slow one delays nobody.
//!
//! The queues share their bytes: a thousand stalled peers cost little more than one.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::io;
use std::ops::Deref;
use std::rc::Rc;

use bytes::Bytes;
use tokio::io::{AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;

/// What a queued message costs besides its bytes.
const OVERHEAD: usize = 128;
const BATCH: usize = 64 << 10;

/// `Peer` is whatever the sender needs to know of each.
pub(crate) struct Fanout<Peer> {
    outboxes: RefCell<HashMap<u64, Rc<Outbox<Peer>>>>,
    joined: Cell<u64>,
    limit: usize,
}

pub(crate) struct Outbox<Peer> {
    pub(crate) peer: Peer,
    queue: RefCell<VecDeque<Bytes>>,
    /// Counts what is being written, too.
    bytes: Cell<usize>,
    limit: usize,
    filled: Notify,
    overflowed: Notify,
}

/// Leaves the fanout when dropped.
pub(crate) struct Member<Peer> {
    fanout: Rc<Fanout<Peer>>,
    id: u64,
    outbox: Rc<Outbox<Peer>>,
}

impl<Peer> Fanout<Peer> {
    /// `limit` is in bytes, for each peer.
    pub(crate) fn new(limit: usize) -> Rc<Self> {
        Rc::new(Self { outboxes: RefCell::default(), joined: Cell::new(0), limit })
    }

    pub(crate) fn join(self: &Rc<Self>, peer: Peer) -> Member<Peer> {
        self.join_as(self.joined.replace(self.joined.get() + 1), peer)
    }

    /// For a fanout whose peers are numbered by someone else.
    pub(crate) fn join_as(self: &Rc<Self>, id: u64, peer: Peer) -> Member<Peer> {
        let (filled, overflowed) = (Notify::new(), Notify::new());
        let outbox = Rc::new(Outbox {
            peer,
            queue: RefCell::default(),
            bytes: Cell::new(0),
            limit: self.limit,
            filled,
            overflowed,
        });
        self.outboxes.borrow_mut().insert(id, Rc::clone(&outbox));
        Member { fanout: Rc::clone(self), id, outbox }
    }

    /// Offers each peer what `pieces` makes for it, and says how many had no room.
    pub(crate) fn send<Pieces: AsRef<[Bytes]>>(
        &self,
        pieces: impl Fn(&Peer) -> Option<Pieces>,
    ) -> u64 {
        self.outboxes
            .borrow()
            .values()
            .filter(|outbox| outbox.refuses(pieces(&outbox.peer)))
            .count() as u64
    }

    /// The same, for some of them.
    pub(crate) fn send_to<Pieces: AsRef<[Bytes]>>(
        &self,
        ids: &[u64],
        pieces: impl Fn(&Peer) -> Option<Pieces>,
    ) -> u64 {
        let outboxes = self.outboxes.borrow();
        ids.iter()
            .filter_map(|id| outboxes.get(id))
            .filter(|outbox| outbox.refuses(pieces(&outbox.peer)))
            .count() as u64
    }

    pub(crate) fn len(&self) -> usize {
        self.outboxes.borrow().len()
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.outboxes.borrow().values().all(|outbox| outbox.is_empty())
    }
}

impl<Peer> Outbox<Peer> {
    /// Takes all the pieces or none. A queue below its limit takes a message of any size.
    pub(crate) fn push(&self, pieces: &[Bytes]) -> bool {
        if self.bytes.get() >= self.limit {
            self.overflowed.notify_one();
            return false;
        }
        self.bytes.set(
            self.bytes.get() + pieces.iter().map(|piece| piece.len() + OVERHEAD).sum::<usize>(),
        );
        self.queue.borrow_mut().extend(pieces.iter().cloned());
        self.filled.notify_one();
        true
    }

    fn refuses(&self, pieces: Option<impl AsRef<[Bytes]>>) -> bool {
        pieces.is_some_and(|pieces| !self.push(pieces.as_ref()))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.bytes.get() == 0
    }

    pub(crate) async fn overflow(&self) {
        self.overflowed.notified().await;
    }

    /// Ends only in an error.
    pub(crate) async fn write_to(&self, mut stream: impl AsyncWrite + Unpin) -> io::Result<()> {
        loop {
            let batch = self.take_batch();
            match &batch[..] {
                [] => self.filled.notified().await,
                [single] => stream.write_all(single).await?,
                several => stream.write_all(&several.concat()).await?,
            }
            self.bytes.set(
                self.bytes.get() - batch.iter().map(|piece| piece.len() + OVERHEAD).sum::<usize>(),
            );
        }
    }

    fn take_batch(&self) -> Vec<Bytes> {
        let mut queue = self.queue.borrow_mut();
        let sizes = queue
            .iter()
            .scan(0, |size, piece| Some(*size + piece.len()).inspect(|total| *size = *total));
        let count = sizes.take_while(|size| *size <= BATCH).count().max(1).min(queue.len());
        let batch = queue.drain(..count).collect();
        if queue.is_empty() {
            queue.shrink_to(8);
        }
        batch
    }
}

impl<Peer> Deref for Member<Peer> {
    type Target = Outbox<Peer>;

    fn deref(&self) -> &Self::Target {
        &self.outbox
    }
}

impl<Peer> Drop for Member<Peer> {
    fn drop(&mut self) {
        self.fanout.outboxes.borrow_mut().remove(&self.id);
    }
}
