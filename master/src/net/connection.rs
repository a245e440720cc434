//! One connection of any kind.
//!
//! Whenever its task is not running, all that it has read and not handled, and all that it has yet
//! to write, is here as plain data. So an upgrade can take the connection at any moment.

use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::os::fd::OwnedFd;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytes::{Buf, Bytes, BytesMut};
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use saltern_common::Series;
use saltern_common::zmtp::{self, Decoder, SocketType};
use socket2::Socket;
use tokio::sync::{Notify, mpsc, oneshot};

use super::MemoryStream;
use super::transport::Transport;
use crate::sys::os;

/// What a queued piece costs besides its bytes.
const OVERHEAD: usize = 128;
const PIECES_AT_ONCE: usize = 256;
const MIN_READ: usize = 4 << 10;
const MAX_READ: usize = 256 << 10;

pub(crate) struct Connection {
    transport: Transport,
    pub(crate) read_state: RefCell<ReadState>,
    /// Connections share these bytes, so a thousand stalled peers cost little more than one.
    unwritten: RefCell<VecDeque<Bytes>>,
    unwritten_cost: Cell<usize>,
    pub(super) open_request: RefCell<Option<OpenRequest>>,
    filled: Notify,
    overflowed: Notify,
}

pub(crate) struct ReadState {
    pub(crate) kind: ConnectionKind,
    /// The event bus does not speak ZMTP, and leaves this unused.
    pub(crate) decoder: Decoder,
    pub(crate) unread: BytesMut,
    /// The topics that a subscriber has asked for, which count only under `zmq_filtering`.
    pub(crate) topics: Vec<Bytes>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ConnectionKind {
    Requests,
    /// A connection to the publish port, which gets its id once it has shaken hands.
    Jobs(Option<ConnectionId>),
    /// A reader of the bus, which keeps the framing of the series that it began with.
    EventReader(Series),
    EventWriter,
}

pub(super) struct OpenRequest {
    /// The peer's envelope, which goes back as it came.
    pub(super) envelope: Vec<Bytes>,
    /// This is kept for an upgrade, unless the hub has put it on the disk.
    pub(super) payload: Option<Bytes>,
    pub(super) has_left: Arc<AtomicBool>,
    pub(super) reply: oneshot::Receiver<Bytes>,
    pub(super) custody: Option<mpsc::Receiver<Custody>>,
}

/// Ids rise in the order in which connections are opened.
pub(crate) type ConnectionId = u64;

/// Where the hub keeps a large request, which then needs no share of the network's budget.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Custody {
    Memory,
    Disk,
}

impl ReadState {
    fn new(kind: ConnectionKind) -> Self {
        Self {
            kind,
            decoder: Decoder::new(kind.socket_type()),
            unread: BytesMut::new(),
            topics: Vec::new(),
        }
    }
}

impl ConnectionKind {
    pub(super) fn socket_type(self) -> SocketType {
        if self == Self::Requests { SocketType::Router } else { SocketType::Pub }
    }

    /// An outbox that holds this many bytes takes no more.
    pub(crate) fn backlog(self) -> usize {
        if matches!(self, Self::EventReader(_)) { 128 << 20 } else { 32 << 20 }
    }
}

impl Connection {
    /// The socket must not block.
    pub(crate) fn new(socket: OwnedFd, kind: ConnectionKind) -> io::Result<Rc<Self>> {
        Self::with_read_state(socket, ReadState::new(kind))
    }

    pub(super) fn with_read_state(socket: OwnedFd, read_state: ReadState) -> io::Result<Rc<Self>> {
        Ok(Self::over(Transport::Socket(os::register_socket(socket.into())?), read_state))
    }

    pub(super) fn in_memory(stream: MemoryStream, kind: ConnectionKind) -> Rc<Self> {
        Self::over(Transport::Memory(stream), ReadState::new(kind))
    }

    fn over(transport: Transport, read_state: ReadState) -> Rc<Self> {
        Rc::new(Self {
            transport,
            read_state: read_state.into(),
            unwritten: RefCell::default(),
            unwritten_cost: Cell::new(0),
            open_request: RefCell::default(),
            filled: Notify::new(),
            overflowed: Notify::new(),
        })
    }

    pub(super) fn socket(&self) -> Option<&Socket> {
        self.transport.socket()
    }

    /// Returns the user and the process at the other end of a Unix socket.
    pub(crate) fn local_peer(&self) -> Option<(u32, i32)> {
        let peer = getsockopt(self.socket()?, PeerCredentials).ok()?;
        Some((peer.uid(), peer.pid()))
    }

    pub(crate) fn kind(&self) -> ConnectionKind {
        self.read_state.borrow().kind
    }

    pub(crate) async fn readable(&self) -> io::Result<()> {
        self.transport.readable().await
    }

    /// Adds to `unread`, with room for `wanted` more bytes.
    pub(crate) fn read_now(&self, wanted: usize) -> io::Result<usize> {
        self.transport.read_now(|read| {
            let unread = &mut self.read_state.borrow_mut().unread;
            if unread.is_empty() && wanted <= MIN_READ {
                // A whole fleet's small requests may wait at once, so each takes only its own size.
                let mut buffer = [0; MIN_READ];
                let count = read(&mut buffer)?;
                unread.extend_from_slice(&buffer[..count]);
                return Ok(count);
            }
            let before = unread.len();
            unread.reserve(wanted);
            unread.resize(before + wanted.clamp(MIN_READ, MAX_READ), 0);
            let count = read(&mut unread[before..]);
            unread.truncate(before + count.as_ref().map_or(0, |count| *count));
            count
        })
    }

    /// Reads more, and returns false at the end of the stream. Cancelling this loses nothing.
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
        if self.transport.has_more().await {
            std::future::pending::<()>().await;
        }
    }

    /// Takes all the pieces or none. An outbox below its limit takes a message of any size.
    pub(crate) fn push(&self, pieces: &[Bytes]) -> bool {
        if self.unwritten_cost.get() >= self.kind().backlog() {
            self.overflowed.notify_one();
            return false;
        }
        let added: usize = pieces.iter().map(|piece| piece.len() + OVERHEAD).sum();
        self.unwritten_cost.update(|cost| cost + added);
        self.unwritten.borrow_mut().extend(pieces.iter().cloned());
        self.filled.notify_one();
        true
    }

    pub(super) fn unwritten(&self) -> Vec<Bytes> {
        self.unwritten.borrow().iter().cloned().collect()
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.unwritten_cost.get() == 0
    }

    /// Returns once the outbox has turned something away.
    pub(crate) async fn overflow(&self) {
        self.overflowed.notified().await;
    }

    pub(crate) async fn flush(&self) -> io::Result<()> {
        while !self.is_flushed() {
            self.write().await?;
        }
        self.unwritten.borrow_mut().shrink_to(4);
        Ok(())
    }

    /// Writes as much as the socket takes at once, as soon as it takes any.
    pub(super) async fn write(&self) -> io::Result<()> {
        self.transport.write(|send| self.write_some(send)).await
    }

    /// Writes whatever is pushed, and returns only on an error.
    pub(crate) async fn keep_writing(&self) -> io::Result<()> {
        loop {
            self.flush().await?;
            self.filled.notified().await;
        }
    }

    fn write_some(&self, send: &dyn Fn(&[IoSlice<'_>]) -> io::Result<usize>) -> io::Result<()> {
        let mut unwritten = self.unwritten.borrow_mut();
        let slices: Vec<_> =
            unwritten.iter().take(PIECES_AT_ONCE).map(|piece| IoSlice::new(piece)).collect();
        let mut count = send(&slices)?;
        self.unwritten_cost.update(|cost| cost - count);
        while let Some(piece) = unwritten.pop_front_if(|piece| piece.len() <= count) {
            count -= piece.len();
            self.unwritten_cost.update(|cost| cost - OVERHEAD);
        }
        if let Some(piece) = unwritten.front_mut() {
            piece.advance(count);
        }
        Ok(())
    }

    /// Ends the open request. `None` leaves it unanswered.
    pub(super) fn answer(&self, reply: Option<Bytes>) {
        let request = self.open_request.take();
        if let (Some(OpenRequest { envelope, .. }), Some(reply)) = (request, reply) {
            self.push(&[zmtp::message_head(&envelope, reply.len()), reply]);
        }
    }
}
