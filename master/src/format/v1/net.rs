//! The sockets of the hand-over.

use std::os::fd::RawFd;

use bytes::{Bytes, BytesMut};
use jiff::Timestamp;
use saltern_common::Series;
use serde::{Deserialize, Serialize};

/// A listening socket: its descriptor, its role if it has one, and whether it is systemd's.
#[derive(Serialize, Deserialize)]
pub(crate) struct Listener(pub(crate) RawFd, pub(crate) Option<Role>, pub(crate) bool);

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Role {
    Jobs,
    Requests,
    Metrics,
    Http,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Connection {
    pub(crate) descriptor: RawFd,
    #[serde(rename = "talk")]
    pub(crate) read_state: ReadState,
    /// What it has yet to write, as indexes into the `pieces` of the hand-over.
    pub(crate) unwritten: Vec<usize>,
    pub(crate) request: Option<OpenRequest>,
}

/// A request's frames, and its stamp if it had been given one. None of its effects was applied.
#[derive(Serialize, Deserialize)]
pub(crate) struct OpenRequest(pub(crate) Vec<Bytes>, pub(crate) Option<Timestamp>);

#[derive(Serialize, Deserialize)]
pub(crate) struct ReadState {
    #[serde(rename = "duty")]
    pub(crate) kind: ConnectionKind,
    pub(crate) decoder: Decoder,
    pub(crate) unread: BytesMut,
    pub(crate) topics: Vec<Bytes>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum ConnectionKind {
    Requests,
    Jobs(Option<u64>),
    EventReader(Series),
    EventWriter,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Decoder {
    pub(crate) own_type: SocketType,
    pub(crate) stage: Stage,
    pub(crate) peer_knows_ping: bool,
    /// The whole frames of a message that is not whole yet.
    pub(crate) parts: Vec<Bytes>,
    /// The size that the unfinished message has declared so far.
    pub(crate) declared: usize,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum SocketType {
    Router,
    Pub,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Stage {
    Greeting,
    Handshake,
    Traffic,
}
