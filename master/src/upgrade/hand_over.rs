//! The hand-over as bytes: a fixed text, one byte for the version, and then msgpack.

use std::collections::BTreeMap;
use std::os::fd::RawFd;

use anyhow::{Context, Result, ensure};

use crate::format::v1::{self, HandOver};
use crate::sys::clock;

const MAGIC: &[u8] = b"saltern hand-over ";
const VERSION: u8 = 1;
/// About what an idle connection takes.
const BYTES_PER_CONNECTION: usize = 512;

/// A hand-over that holds nothing but the settings, for the trial of a new binary.
pub(super) fn sample(settings: v1::Settings) -> HandOver {
    HandOver {
        settings,
        paused: clock::monotonic(),
        clock: Some(clock::now()),
        requester: None,
        inherited_fds: BTreeMap::new(),
        listeners: Vec::new(),
        connections: Vec::new(),
        pieces: Vec::new(),
        serial: 0,
        keys: None,
        rollouts: (v1::rollouts::State::default(), false),
        members: v1::members::HandOver::default(),
        python: v1::python::HandOver::default(),
        reactions: Vec::new(),
        reactor_edits: None,
        outdated: Vec::new(),
        cluster: None,
    }
}

pub(super) fn encode(hand_over: &HandOver) -> Result<Vec<u8>, rmp_serde::encode::Error> {
    let mut packed = [MAGIC, &[VERSION]].concat();
    packed.reserve(hand_over.connections.len() * BYTES_PER_CONNECTION);
    rmp_serde::encode::write_named(&mut packed, hand_over)?;
    Ok(packed)
}

pub(super) fn decode(packed: &[u8]) -> Result<HandOver> {
    let versioned = packed.strip_prefix(MAGIC).and_then(<[u8]>::split_first);
    let (version, rest) = versioned.context("this is no hand-over")?;
    ensure!(
        *version == VERSION,
        "the hand-over has version {version}, and this binary reads {VERSION}; \
        restart the master instead"
    );
    let hand_over: HandOver = rmp_serde::from_slice(rest).context("the hand-over is malformed")?;
    let mut indexes = hand_over.connections.iter().flat_map(|connection| &connection.unwritten);
    ensure!(indexes.all(|index| *index < hand_over.pieces.len()), "the hand-over is incomplete");
    Ok(hand_over)
}

/// Every descriptor that the hand-over names.
pub(super) fn descriptors(hand_over: &HandOver) -> Vec<RawFd> {
    let mut all = Vec::new();
    all.extend(hand_over.listeners.iter().map(|v1::net::Listener(descriptor, ..)| descriptor));
    all.extend(hand_over.connections.iter().map(|connection| connection.descriptor));
    all.extend(hand_over.requester);
    all.extend(hand_over.inherited_fds.values());
    all.extend(&hand_over.python.running);
    all
}

/// Reads a hand-over as an arriving binary would, and says how many connections it has.
pub fn check_hand_over(packed: &[u8]) -> Result<usize> {
    Ok(decode(packed)?.connections.len())
}
