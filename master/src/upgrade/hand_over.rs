//! All that one binary leaves to the next. The next is another release, so a change to any type that
//! [`HandOver`] holds, however deep, must be readable by way of a default, or raise the version and keep
//! a way to read this one.

use std::collections::{BTreeMap, HashMap};
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::ipc::Generation;
use saltern_common::msgpack;
use saltern_config::{Files, Loaded};
use serde::{Deserialize, Serialize};

use crate::control::protocol::ReloadReport;
use crate::net::{Role, Talk};
use crate::reactor::Trigger;
use crate::reload::sample_digest;
use crate::shared::Shared;
use crate::{clock, keeper, members, plugins, rollouts};

const MAGIC: &[u8] = b"saltern hand-over ";
const VERSION: u8 = 1;

#[derive(Serialize, Deserialize)]
pub(crate) struct HandOver {
    pub(crate) settings: Settings,
    /// When the last connection was served, on the monotonic clock.
    pub(crate) paused: Duration,
    /// What [`clock::now`] said then, which is ahead of a system clock that has been set back.
    #[serde(default)]
    pub(crate) clock: Option<Timestamp>,
    /// The control connection that waits for the verdict.
    pub(crate) asker: Option<RawFd>,
    pub(crate) estate: BTreeMap<String, RawFd>,
    pub(crate) listeners: Vec<(RawFd, Option<Role>, bool)>,
    pub(crate) connections: Vec<Carried>,
    pub(crate) pieces: Vec<Bytes>,
    pub(crate) serial: u64,
    /// The sample for a trial has none.
    pub(crate) keys: Option<keeper::Luggage>,
    #[serde(default)]
    pub(crate) rollouts: rollouts::Luggage,
    pub(crate) members: members::Luggage,
    pub(crate) plugins: plugins::Luggage,
    pub(crate) reactions: Vec<Trigger>,
    /// The settings that minions may still have their pillar from.
    pub(crate) outdated: Vec<Bytes>,
}

/// The generation in force. An upgrade applies no edit.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub(crate) config_dir: PathBuf,
    pub(crate) generation: Generation,
    pub(crate) restored_from: Option<Generation>,
    pub(crate) last_reload: ReloadReport,
    pub(crate) files_digest: u64,
    /// Tells whether `files_digest` can be compared with one of ours.
    #[serde(default = "sample_digest")]
    pub(crate) sample_digest: u64,
    /// So that a `master` file which has gone is still missed.
    #[serde(default)]
    pub(crate) had_main: bool,
    /// These three are msgpack.
    pinned: Bytes,
    looked_up: Bytes,
    overrides: Bytes,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Carried {
    pub(crate) descriptor: RawFd,
    pub(crate) talk: Talk,
    /// Places in `pieces`.
    pub(crate) unwritten: Vec<usize>,
    /// Its frames, and its stamp if it had been given one. None of its effects has been applied.
    pub(crate) request: Option<(Vec<Bytes>, Option<Timestamp>)>,
}

/// What many connections have yet to write is carried once.
#[derive(Default)]
pub(crate) struct Pieces {
    pub(crate) all: Vec<Bytes>,
    places: HashMap<(usize, usize), usize>,
}

impl Pieces {
    pub(crate) fn place(&mut self, piece: Bytes) -> usize {
        *self.places.entry((piece.as_ptr() as usize, piece.len())).or_insert_with(|| {
            self.all.push(piece);
            self.all.len() - 1
        })
    }
}

impl Settings {
    pub(crate) fn of(shared: &Shared, files_digest: u64, had_main: bool) -> Self {
        let running = shared.running();
        Self {
            config_dir: shared.config_dir.clone(),
            generation: running.generation(),
            restored_from: running.restored_from,
            last_reload: (**shared.last_reload.load()).clone(),
            files_digest,
            sample_digest: sample_digest(),
            had_main,
            pinned: msgpack::encode_map(&running.loaded.pinned).into(),
            looked_up: msgpack::encode_map(&running.loaded.files.looked_up).into(),
            overrides: msgpack::encode_map(&shared.overrides).into(),
        }
    }

    pub(crate) fn running(&self) -> Result<Loaded> {
        self.compile(Files { settings: msgpack::decode_map(&self.pinned)?, ..Files::default() })
    }

    pub(crate) fn on_disk(&self) -> Result<Files> {
        Ok(Files::read(&self.config_dir).with_overrides(&msgpack::decode_map(&self.overrides)?))
    }

    /// With the `sdb://` values that are in use, so that it needs no Python.
    pub(crate) fn compile(&self, files: Files) -> Result<Loaded> {
        Ok(Loaded::compile(Files { looked_up: msgpack::decode_map(&self.looked_up)?, ..files })?)
    }
}

impl HandOver {
    pub(crate) fn new(settings: Settings) -> Self {
        Self {
            settings,
            paused: clock::monotonic(),
            clock: Some(clock::now()),
            asker: None,
            estate: BTreeMap::new(),
            listeners: Vec::new(),
            connections: Vec::new(),
            pieces: Vec::new(),
            serial: 0,
            keys: None,
            rollouts: rollouts::Luggage::default(),
            members: members::Luggage::default(),
            plugins: plugins::Luggage::default(),
            reactions: Vec::new(),
            outdated: Vec::new(),
        }
    }

    pub(super) fn encode(&self) -> Result<Vec<u8>, rmp_serde::encode::Error> {
        let mut packed = [MAGIC, &[VERSION]].concat();
        packed.reserve(self.connections.len() * 512);
        rmp_serde::encode::write_named(&mut packed, self).map(|()| packed)
    }

    pub(super) fn decode(packed: &[u8]) -> Result<Self> {
        let (version, rest) = packed
            .strip_prefix(MAGIC)
            .and_then(<[u8]>::split_first)
            .context("this is no hand-over")?;
        ensure!(
            *version == VERSION,
            "the hand-over has version {version}, and this binary reads {VERSION}; restart the master instead"
        );
        let hand_over: Self = rmp_serde::from_slice(rest).context("the hand-over is malformed")?;
        let mut places = hand_over.connections.iter().flat_map(|connection| &connection.unwritten);
        ensure!(places.all(|place| *place < hand_over.pieces.len()), "the hand-over is incomplete");
        Ok(hand_over)
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        let (listeners, connections) = (
            self.listeners.iter().map(|listener| listener.0),
            self.connections.iter().map(|each| each.descriptor),
        );
        let others = self.asker.iter().chain(self.estate.values()).chain(&self.plugins.running);
        listeners.chain(connections).chain(others.copied())
    }
}

/// Reads one as an arriving binary would, and says how many connections it has.
pub fn check_hand_over(packed: &[u8]) -> Result<usize> {
    HandOver::decode(packed).map(|hand_over| hand_over.connections.len())
}
