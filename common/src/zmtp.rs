//! ZMTP 3.0 and 3.1 with the NULL mechanism: as much of ZeroMQ's wire format as Salt uses.
//!
//! zmq.rs has no size limits, so it cannot face the network. The decoder here is plain data, and
//! refuses a frame by its header.

use bytes::{Buf, BufMut, Bytes, BytesMut};
use serde::{Deserialize, Serialize};

pub const MAX_MESSAGE: usize = 64 << 20;
pub const MAX_PARTS: usize = 8;
const MAX_COMMAND: usize = 4096;
const GREETING_LEN: usize = 64;

// These are the flags in the first byte of a frame.
const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SocketType {
    Router,
    Req,
    Pub,
    Sub,
}

impl SocketType {
    fn name(self) -> &'static [u8] {
        match self {
            Self::Router => b"ROUTER",
            Self::Req => b"REQ",
            Self::Pub => b"PUB",
            Self::Sub => b"SUB",
        }
    }

    fn accepts(self, peer: &[u8]) -> bool {
        match self {
            Self::Router => matches!(peer, b"REQ" | b"DEALER"),
            Self::Req => matches!(peer, b"ROUTER" | b"REP"),
            Self::Pub => matches!(peer, b"SUB" | b"XSUB"),
            Self::Sub => matches!(peer, b"PUB" | b"XPUB"),
        }
    }

    fn max_message(self) -> usize {
        match self {
            // A subscriber sends nothing but topics.
            Self::Pub => 256,
            Self::Router => MAX_MESSAGE,
            // Sealing makes the largest job a little larger than its request.
            Self::Req | Self::Sub => 2 * MAX_MESSAGE,
        }
    }
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("the peer does not speak ZMTP 3 with the NULL mechanism")]
    Greeting,
    #[error("the peer is the wrong kind of socket for this port")]
    WrongSocketType,
    #[error("a message of {declared} bytes; the limit is {limit}")]
    TooLarge { declared: u64, limit: usize },
    #[error("a message of more than {MAX_PARTS} frames")]
    TooManyParts,
    #[error("a malformed frame")]
    Malformed,
}

/// Something complete that the peer has sent.
#[derive(Debug, PartialEq, Eq)]
pub enum Incoming {
    Ready,
    Message(Vec<Bytes>),
    Subscribe(Bytes),
    Cancel(Bytes),
    /// A ping, which must be answered with a [`pong`] of this context.
    Ping(Bytes),
    /// A pong, or a command that we have no use for. Either shows that the peer lives.
    Alive,
}

/// How far a connection has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    Greeting,
    Handshake,
    Traffic,
}

/// The state of reading from one connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Decoder {
    own_type: SocketType,
    stage: Stage,
    peer_knows_ping: bool,
    parts: Vec<Bytes>,
    declared: usize,
}

/// What a [`Decoder`] has learnt of its peer, so that another process can go on from there.
pub struct DecoderState {
    pub stage: Stage,
    pub peer_knows_ping: bool,
    /// The whole frames of the unfinished message.
    pub parts: Vec<Bytes>,
    /// The size that the unfinished message has declared so far.
    pub declared: usize,
}

impl Decoder {
    pub fn new(own_type: SocketType) -> Self {
        Self {
            own_type,
            stage: Stage::Greeting,
            peer_knows_ping: false,
            parts: Vec::new(),
            declared: 0,
        }
    }

    pub fn resume(own_type: SocketType, state: DecoderState) -> Self {
        let DecoderState { stage, peer_knows_ping, parts, declared } = state;
        Self { own_type, stage, peer_knows_ping, parts, declared }
    }

    pub fn state(&self) -> DecoderState {
        DecoderState {
            stage: self.stage,
            peer_knows_ping: self.peer_knows_ping,
            parts: self.parts.clone(),
            declared: self.declared,
        }
    }

    pub fn has_shaken_hands(&self) -> bool {
        self.stage == Stage::Traffic
    }

    /// Returns whether the peer may be pinged. PING came with 3.1, and some 3.0 peers hang up on
    /// it.
    pub fn peer_knows_ping(&self) -> bool {
        self.peer_knows_ping
    }

    /// Returns the size that the headers of the unfinished message have declared so far, or 0
    /// between messages.
    pub fn declared(&self) -> usize {
        self.declared
    }

    /// Returns how many bytes of the unfinished message have been taken from the buffer.
    pub fn held(&self) -> usize {
        self.parts.iter().map(Bytes::len).sum()
    }

    /// Takes the next complete item off `buffer`, or returns `None` if more bytes are needed.
    pub fn decode(&mut self, buffer: &mut BytesMut) -> Result<Option<Incoming>, Error> {
        if self.stage == Stage::Greeting && !self.read_greeting(buffer)? {
            return Ok(None);
        }
        while let Some((flags, body)) = self.read_frame(buffer)? {
            if flags & COMMAND != 0 {
                self.declared = self.held();
                return self.read_command(body).map(Some);
            }
            self.parts.push(body);
            if flags & MORE == 0 {
                self.declared = 0;
                return Ok(Some(self.finish_message()));
            }
        }
        Ok(None)
    }

    /// Returns whether the whole greeting has been read. A wrong byte is refused as soon as it
    /// arrives.
    fn read_greeting(&mut self, buffer: &mut BytesMut) -> Result<bool, Error> {
        let wrong =
            |at: usize, is_wrong: fn(u8) -> bool| buffer.get(at).copied().is_some_and(is_wrong);
        let has_wrong_signature = wrong(0, |byte| byte != 0xff) || wrong(9, |byte| byte & 1 == 0);
        let is_too_old = wrong(10, |major| major < 3);
        if has_wrong_signature || is_too_old {
            return Err(Error::Greeting);
        }
        if buffer.len() < GREETING_LEN {
            return Ok(false);
        }
        if !buffer[12..].starts_with(b"NULL\0") {
            return Err(Error::Greeting);
        }
        self.peer_knows_ping = (buffer[10], buffer[11]) > (3, 0);
        self.stage = Stage::Handshake;
        buffer.advance(GREETING_LEN);
        Ok(true)
    }

    /// Returns the flags and the body of the next frame, once all of it has arrived.
    fn read_frame(&mut self, buffer: &mut BytesMut) -> Result<Option<(u8, Bytes)>, Error> {
        let Some(&flags) = buffer.first() else { return Ok(None) };
        let is_command = flags & COMMAND != 0;
        if flags > (MORE | LONG | COMMAND) || (!is_command && self.stage != Stage::Traffic) {
            return Err(Error::Malformed);
        }
        if !is_command && self.parts.len() == MAX_PARTS {
            return Err(Error::TooManyParts);
        }

        let header = if flags & LONG == 0 { 2 } else { 9 };
        let Some(size) = buffer.get(1..header) else { return Ok(None) };
        let size = size.iter().fold(0u64, |size, byte| size << 8 | u64::from(*byte));
        let held = self.held();
        let declared = if is_command { size } else { size.saturating_add(held as u64) };
        let limit = if is_command { MAX_COMMAND } else { self.own_type.max_message() };
        if declared > limit as u64 {
            return Err(Error::TooLarge { declared, limit });
        }

        self.declared = held + size as usize;
        if buffer.len() < header + size as usize {
            return Ok(None);
        }
        buffer.advance(header);
        Ok(Some((flags, buffer.split_to(size as usize).freeze())))
    }

    fn read_command(&mut self, mut body: Bytes) -> Result<Incoming, Error> {
        let name = take_counted(&mut body, 1)?;
        if self.stage == Stage::Traffic {
            return Ok(match &name[..] {
                b"SUBSCRIBE" => Incoming::Subscribe(body),
                b"CANCEL" => Incoming::Cancel(body),
                b"PING" if (2..=18).contains(&body.len()) => Incoming::Ping(body.slice(2..)),
                _ => Incoming::Alive,
            });
        }
        while name == "READY" && !body.is_empty() {
            let property = take_counted(&mut body, 1)?;
            let value = take_counted(&mut body, 4)?;
            if property.eq_ignore_ascii_case(b"Socket-Type") && self.own_type.accepts(&value) {
                self.stage = Stage::Traffic;
                return Ok(Incoming::Ready);
            }
        }
        Err(Error::WrongSocketType)
    }

    fn finish_message(&mut self) -> Incoming {
        let parts = std::mem::take(&mut self.parts);
        // 3.0 has no commands for subscriptions, and marks them with a first byte instead.
        match (self.own_type, &parts[..]) {
            (SocketType::Pub, [part]) if part.first() == Some(&1) => {
                Incoming::Subscribe(part.slice(1..))
            }
            (SocketType::Pub, [part]) if part.first() == Some(&0) => {
                Incoming::Cancel(part.slice(1..))
            }
            _ => Incoming::Message(parts),
        }
    }
}

/// Takes a length of `width` bytes off `body`, and then that many bytes.
fn take_counted(body: &mut Bytes, width: usize) -> Result<Bytes, Error> {
    let len = body.try_get_uint(width).map_err(|_| Error::Malformed)? as usize;
    if len > body.len() { Err(Error::Malformed) } else { Ok(body.split_to(len)) }
}

/// Returns the greeting and READY together, since under NULL neither waits for the peer.
pub fn handshake(own_type: SocketType) -> Bytes {
    let mut greeting = [0; GREETING_LEN];
    greeting[0] = 0xff;
    greeting[9..16].copy_from_slice(b"\x7f\x03\x01NULL");
    let name = own_type.name();
    let property = [b"\x0bSocket-Type", &(name.len() as u32).to_be_bytes()[..], name].concat();
    [&greeting[..], &command("READY", &property)].concat().into()
}

pub fn message<Part: AsRef<[u8]>>(parts: &[Part]) -> Bytes {
    let mut out = BytesMut::with_capacity(parts.iter().map(|part| 9 + part.as_ref().len()).sum());
    for (index, part) in parts.iter().enumerate() {
        put_frame(&mut out, if index + 1 < parts.len() { MORE } else { 0 }, part.as_ref());
    }
    out.freeze()
}

/// Returns a frame that announces more, so that what is written next completes its message.
pub fn leading_frame(body: &[u8]) -> Bytes {
    let mut out = BytesMut::new();
    put_frame(&mut out, MORE, body);
    out.freeze()
}

/// Returns a message without its last part, which has `last_len` bytes and is to be written next.
pub fn message_head(leading: &[Bytes], last_len: usize) -> Bytes {
    let mut out = BytesMut::new();
    for part in leading {
        put_frame(&mut out, MORE, part);
    }
    put_header(&mut out, 0, last_len);
    out.freeze()
}

pub fn subscribe(topic: &[u8]) -> Bytes {
    command("SUBSCRIBE", topic)
}

pub fn ping() -> Bytes {
    command("PING", &[0, 0])
}

pub fn pong(context: &[u8]) -> Bytes {
    command("PONG", context)
}

fn command(name: &str, data: &[u8]) -> Bytes {
    let mut out = BytesMut::new();
    put_frame(&mut out, COMMAND, &[&[name.len() as u8], name.as_bytes(), data].concat());
    out.freeze()
}

fn put_frame(out: &mut BytesMut, flags: u8, body: &[u8]) {
    put_header(out, flags, body.len());
    out.put_slice(body);
}

fn put_header(out: &mut BytesMut, flags: u8, len: usize) {
    match u8::try_from(len) {
        Ok(len) => out.put_slice(&[flags, len]),
        Err(_) => {
            out.put_u8(flags | LONG);
            out.put_u64(len as u64);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn read(own_type: SocketType, input: &[u8], chunk: usize) -> Result<Vec<Incoming>, Error> {
        let mut decoder = Decoder::new(own_type);
        let mut buffer = BytesMut::new();
        let mut seen = Vec::new();
        for piece in input.chunks(chunk) {
            buffer.extend_from_slice(piece);
            while let Some(incoming) = decoder.decode(&mut buffer)? {
                seen.push(incoming);
            }
        }
        Ok(seen)
    }

    fn after_handshake(bytes: &[u8]) -> Result<Vec<Incoming>, Error> {
        read(SocketType::Router, &[&handshake(SocketType::Req), bytes].concat(), 1)
    }

    #[test]
    fn bad_peers_are_refused_by_their_first_bytes() {
        assert_eq!(read(SocketType::Router, b"G", 1), Err(Error::Greeting));
        assert_eq!(
            read(SocketType::Router, &handshake(SocketType::Sub), 1),
            Err(Error::WrongSocketType)
        );
        assert_eq!(
            after_handshake(b"\x02\0\x04\0\0\0\0\0\0"),
            Err(Error::TooLarge { declared: 1 << 50, limit: MAX_MESSAGE })
        );
        assert_eq!(after_handshake(&[MORE, 0].repeat(9)), Err(Error::TooManyParts));
    }

    #[test]
    fn subscriptions_come_in_both_forms() {
        let input = [handshake(SocketType::Sub), subscribe(b"a"), message(&[b"\x01b"])].concat();
        let expected =
            [Incoming::Ready, Incoming::Subscribe("a".into()), Incoming::Subscribe("b".into())];
        assert_eq!(read(SocketType::Pub, &input, 7).unwrap(), expected);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        #[test]
        fn messages_survive_any_chunking(
            parts in vec(vec(any::<u8>(), 0..600), 1..=MAX_PARTS),
            chunk in 1usize..700,
        ) {
            let input = [handshake(SocketType::Req), message(&parts)].concat();
            let expected = Incoming::Message(parts.into_iter().map(Bytes::from).collect());
            let seen = read(SocketType::Router, &input, chunk);
            prop_assert_eq!(seen, Ok(vec![Incoming::Ready, expected]));
        }
    }
}
