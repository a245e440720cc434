//! One connection of any kind. Whenever its task is not running, all that it has read and not yet
//! handled, and all that it has yet to write, is here as plain data. So an upgrade can take it at any moment.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, IoSlice, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytes::{Buf, Bytes, BytesMut};
use saltern_common::Series;
use saltern_common::zmtp::{self, Decoder, SocketType};
use serde::{Deserialize, Serialize};
use socket2::Socket;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::{Notify, oneshot};

use crate::members::ConnectionId;

/// What a queued piece costs besides its bytes.
const OVERHEAD: usize = 128;
const PIECES_AT_ONCE: usize = 256;
const READ_SIZES: (usize, usize) = (4 << 10, 256 << 10);

pub(crate) struct Connection {
    socket: AsyncFd<Socket>,
    pub(crate) talk: RefCell<Talk>,
    /// The queues of many connections share their bytes: a thousand stalled peers cost little more than one.
    unwritten: RefCell<VecDeque<Bytes>>,
    unwritten_cost: Cell<usize>,
    pub(crate) open_request: RefCell<Option<OpenRequest>>,
    filled: Notify,
    overflowed: Notify,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Talk {
    pub(crate) duty: Duty,
    /// The event bus has no use for it.
    pub(crate) decoder: Decoder,
    pub(crate) unread: BytesMut,
    /// What a subscriber has asked for. It counts only under `zmq_filtering`.
    pub(crate) topics: Vec<Bytes>,
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Duty {
    Requests,
    /// It is numbered once it has shaken hands.
    Jobs(Option<ConnectionId>),
    /// It keeps the framing that it began with.
    EventReader(Series),
    EventWriter,
}

pub(crate) struct OpenRequest {
    /// The peer's envelope, which goes back as it came, and then the payload.
    pub(crate) frames: Vec<Bytes>,
    pub(crate) has_left: Arc<AtomicBool>,
    pub(crate) reply: oneshot::Receiver<Bytes>,
}

impl Talk {
    pub(crate) fn new(duty: Duty) -> Self {
        Self {
            duty,
            decoder: Decoder::new(duty.socket_type()),
            unread: BytesMut::new(),
            topics: Vec::new(),
        }
    }
}

impl Duty {
    pub(super) fn socket_type(self) -> SocketType {
        if self == Self::Requests { SocketType::Router } else { SocketType::Pub }
    }

    /// An outbox that holds this much takes no more.
    pub(crate) fn backlog(self) -> usize {
        if matches!(self, Self::EventReader(_)) { 128 << 20 } else { 32 << 20 }
    }
}

impl Connection {
    /// The socket must not block.
    pub(crate) fn new(socket: OwnedFd, talk: Talk) -> io::Result<Rc<Self>> {
        Ok(Rc::new(Self {
            socket: crate::os::watched(socket.into())?,
            talk: talk.into(),
            unwritten: RefCell::default(),
            unwritten_cost: Cell::new(0),
            open_request: RefCell::default(),
            filled: Notify::new(),
            overflowed: Notify::new(),
        }))
    }

    pub(crate) fn socket(&self) -> &Socket {
        self.socket.get_ref()
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }

    pub(crate) fn duty(&self) -> Duty {
        self.talk.borrow().duty
    }

    pub(crate) async fn readable(&self) -> io::Result<()> {
        self.socket.readable().await.map(drop)
    }

    /// Adds to `unread`, with room for `wanted` more bytes.
    pub(crate) fn read_now(&self, wanted: usize) -> io::Result<usize> {
        self.socket.try_io(Interest::READABLE, |mut socket| {
            let unread = &mut self.talk.borrow_mut().unread;
            let before = unread.len();
            unread.reserve(wanted);
            unread.resize(before + wanted.clamp(READ_SIZES.0, READ_SIZES.1), 0);
            let count = socket.read(&mut unread[before..]);
            unread.truncate(before + count.as_ref().map_or(0, |count| *count));
            count
        })
    }

    /// Whether there was more. It loses nothing if it is cancelled.
    pub(crate) async fn read(&self, wanted: usize) -> io::Result<bool> {
        loop {
            self.readable().await?;
            tokio::task::coop::consume_budget().await;
            match self.read_now(wanted) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                count => return Ok(count? > 0),
            }
        }
    }

    /// Returns if the peer hangs up with nothing more sent, and otherwise never.
    pub(super) async fn hung_up(&self) {
        if let Ok(1..) = self
            .socket
            .async_io(Interest::READABLE, |socket| socket.peek(&mut [MaybeUninit::uninit()]))
            .await
        {
            std::future::pending().await
        }
    }

    /// Takes all the pieces or none. An outbox below its limit takes a message of any size.
    pub(crate) fn push(&self, pieces: &[Bytes]) -> bool {
        let has_room = self.unwritten_cost.get() < self.duty().backlog();
        if has_room {
            self.unwritten_cost.update(|cost| {
                cost + pieces.iter().map(|piece| piece.len() + OVERHEAD).sum::<usize>()
            });
            self.unwritten.borrow_mut().extend(pieces.iter().cloned());
        }
        if has_room { &self.filled } else { &self.overflowed }.notify_one();
        has_room
    }

    pub(crate) fn unwritten(&self) -> Vec<Bytes> {
        self.unwritten.borrow().iter().cloned().collect()
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.unwritten_cost.get() == 0
    }

    pub(crate) async fn overflow(&self) {
        self.overflowed.notified().await;
    }

    pub(crate) async fn flush(&self) -> io::Result<()> {
        while !self.is_flushed() {
            self.socket.async_io(Interest::WRITABLE, |socket| self.write_some(socket)).await?;
        }
        self.unwritten.borrow_mut().shrink_to(4);
        Ok(())
    }

    /// Ends only in an error.
    pub(crate) async fn keep_writing(&self) -> io::Result<()> {
        loop {
            self.flush().await?;
            self.filled.notified().await;
        }
    }

    fn write_some(&self, socket: &Socket) -> io::Result<()> {
        let mut unwritten = self.unwritten.borrow_mut();
        let slices: Vec<_> =
            unwritten.iter().take(PIECES_AT_ONCE).map(|piece| IoSlice::new(piece)).collect();
        let mut count = socket.send_vectored_with_flags(&slices, libc::MSG_NOSIGNAL)?;
        self.unwritten_cost.update(|cost| cost - count);
        while let Some(piece) = unwritten.pop_front_if(|piece| piece.len() <= count) {
            count -= piece.len();
            self.unwritten_cost.update(|cost| cost - OVERHEAD);
        }
        unwritten.front_mut().into_iter().for_each(|piece| piece.advance(count));
        Ok(())
    }

    /// Ends the open request. `None` leaves it unanswered.
    pub(crate) fn answer(&self, reply: Option<Bytes>) {
        if let Some((OpenRequest { mut frames, .. }, reply)) = self.open_request.take().zip(reply) {
            frames.pop();
            frames.push(reply);
            self.push(&[zmtp::message(&frames)]);
        }
    }
}
