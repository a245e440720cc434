//! Turns connections into the structs of the hand-over, and back.

use std::collections::HashMap;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::zmtp::{Decoder, DecoderState, SocketType, Stage};

use super::listeners::Role;
use super::{Connection, ConnectionKind, ReadState};
use crate::format::v1::net as wire;

/// Collects what connections have yet to write. Bytes that many of them share are kept once.
#[derive(Default)]
pub(crate) struct Pieces {
    all: Vec<Bytes>,
    /// The index of each piece, by its address and its length.
    indexes: HashMap<(usize, usize), usize>,
}

impl Pieces {
    fn add(&mut self, piece: Bytes) -> usize {
        *self.indexes.entry((piece.as_ptr() as usize, piece.len())).or_insert_with(|| {
            self.all.push(piece);
            self.all.len() - 1
        })
    }

    pub(crate) fn into_vec(self) -> Vec<Bytes> {
        self.all
    }
}

impl Connection {
    /// `stamp_of` finds the stamp of the open request, by the `has_left` flag of its requester. A
    /// connection in memory cannot be carried over.
    pub(crate) fn pack(
        &self,
        pieces: &mut Pieces,
        stamp_of: impl Fn(&Arc<AtomicBool>) -> Option<Timestamp>,
    ) -> Option<wire::Connection> {
        let descriptor = self.socket()?.as_raw_fd();
        // The effects of a request with a reply have been applied, so it must not be handled again.
        let reply =
            self.open_request.borrow_mut().as_mut().and_then(|open| open.reply.try_recv().ok());
        if reply.is_some() {
            self.answer(reply);
        }
        let request = self.open_request.borrow();
        Some(wire::Connection {
            descriptor,
            read_state: wire::ReadState::from(&*self.read_state.borrow()),
            unwritten: self.unwritten().into_iter().map(|piece| pieces.add(piece)).collect(),
            request: request.as_ref().and_then(|open| {
                let frames = open.envelope.iter().chain([open.payload.as_ref()?]).cloned();
                Some(wire::OpenRequest(frames.collect(), stamp_of(&open.has_left)))
            }),
        })
    }

    pub(crate) fn unpack(
        socket: OwnedFd,
        read_state: wire::ReadState,
        unwritten: &[Bytes],
    ) -> io::Result<Rc<Self>> {
        let connection = Self::with_read_state(socket, read_state.into())?;
        connection.push(unwritten);
        Ok(connection)
    }
}

impl From<&ReadState> for wire::ReadState {
    fn from(state: &ReadState) -> Self {
        let DecoderState { stage, peer_knows_ping, parts, declared } = state.decoder.state();
        let own_type = match state.kind {
            ConnectionKind::Requests => wire::SocketType::Router,
            _ => wire::SocketType::Pub,
        };
        let stage = match stage {
            Stage::Greeting => wire::Stage::Greeting,
            Stage::Handshake => wire::Stage::Handshake,
            Stage::Traffic => wire::Stage::Traffic,
        };
        Self {
            kind: state.kind.into(),
            decoder: wire::Decoder { own_type, stage, peer_knows_ping, parts, declared },
            unread: state.unread.clone(),
            topics: state.topics.clone(),
        }
    }
}

impl From<wire::ReadState> for ReadState {
    fn from(state: wire::ReadState) -> Self {
        let wire::Decoder { own_type, stage, peer_knows_ping, parts, declared } = state.decoder;
        let own_type = match own_type {
            wire::SocketType::Router => SocketType::Router,
            wire::SocketType::Pub => SocketType::Pub,
        };
        let stage = match stage {
            wire::Stage::Greeting => Stage::Greeting,
            wire::Stage::Handshake => Stage::Handshake,
            wire::Stage::Traffic => Stage::Traffic,
        };
        let decoder_state = DecoderState { stage, peer_knows_ping, parts, declared };
        Self {
            kind: state.kind.into(),
            decoder: Decoder::resume(own_type, decoder_state),
            unread: state.unread,
            topics: state.topics,
        }
    }
}

impl From<ConnectionKind> for wire::ConnectionKind {
    fn from(kind: ConnectionKind) -> Self {
        match kind {
            ConnectionKind::Requests => Self::Requests,
            ConnectionKind::Jobs(id) => Self::Jobs(id),
            ConnectionKind::EventReader(series) => Self::EventReader(series),
            ConnectionKind::EventWriter => Self::EventWriter,
        }
    }
}

impl From<wire::ConnectionKind> for ConnectionKind {
    fn from(kind: wire::ConnectionKind) -> Self {
        match kind {
            wire::ConnectionKind::Requests => Self::Requests,
            wire::ConnectionKind::Jobs(id) => Self::Jobs(id),
            wire::ConnectionKind::EventReader(series) => Self::EventReader(series),
            wire::ConnectionKind::EventWriter => Self::EventWriter,
        }
    }
}

impl From<Role> for wire::Role {
    fn from(role: Role) -> Self {
        match role {
            Role::Jobs => Self::Jobs,
            Role::Requests => Self::Requests,
            Role::Metrics => Self::Metrics,
            Role::Http => Self::Http,
        }
    }
}

impl From<wire::Role> for Role {
    fn from(role: wire::Role) -> Self {
        match role {
            wire::Role::Jobs => Self::Jobs,
            wire::Role::Requests => Self::Requests,
            wire::Role::Metrics => Self::Metrics,
            wire::Role::Http => Self::Http,
        }
    }
}
