//! All that one binary leaves to the next in an upgrade. It is msgpack, with named fields.

use std::collections::BTreeMap;
use std::os::fd::RawFd;
use std::path::PathBuf;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::crypto::Secret;
use saltern_protocol::ReloadReport;
use serde::{Deserialize, Serialize};

use super::keyring::Keyring;
use super::{cluster, members, net, python, rollouts};

#[derive(Serialize, Deserialize)]
pub(crate) struct HandOver {
    pub(crate) settings: Settings,
    /// When the last connection was served, on the monotonic clock.
    pub(crate) paused: Duration,
    /// What the master's clock said then. It is ahead of a system clock that has been set back.
    #[serde(default)]
    pub(crate) clock: Option<Timestamp>,
    /// The control connection that waits for the outcome.
    #[serde(rename = "asker")]
    pub(crate) requester: Option<RawFd>,
    /// The local sockets and the locks, by name.
    #[serde(rename = "estate")]
    pub(crate) inherited_fds: BTreeMap<String, RawFd>,
    pub(crate) listeners: Vec<net::Listener>,
    pub(crate) connections: Vec<net::Connection>,
    /// What the connections have yet to write. A job that many of them wait for is here once.
    pub(crate) pieces: Vec<Bytes>,
    /// The serial of the latest job.
    pub(crate) serial: u64,
    /// The sample for a trial has no keys.
    pub(crate) keys: Option<Keys>,
    /// The rollouts, and whether the disk lacks this state of them.
    #[serde(default)]
    pub(crate) rollouts: (rollouts::State, bool),
    pub(crate) members: members::HandOver,
    #[serde(rename = "plugins")]
    pub(crate) python: python::HandOver,
    /// The events whose reactions have yet to run.
    pub(crate) reactions: Vec<Reaction>,
    /// The settings that minions may still have their pillar from, each as msgpack.
    pub(crate) outdated: Vec<Bytes>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) cluster: Option<cluster::HandOver>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) reactor_edits: Option<ReactorEdits>,
}

/// What the `reactor` runner has changed.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReactorEdits {
    pub(crate) is_paused: bool,
    /// The setting `reactor`, and what takes its place, both as msgpack.
    pub(crate) rules: Option<(Bytes, Bytes)>,
}

/// The keyring, and the master's own key as PEM.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Keys(pub(crate) Keyring, pub(crate) Secret);

/// The generation in force. An upgrade applies no edit.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub(crate) config_dir: PathBuf,
    pub(crate) generation: u64,
    pub(crate) restored_from: Option<u64>,
    pub(crate) last_reload: ReloadReport,
    /// The digest of the configuration files, as they were last read.
    pub(crate) files_digest: u64,
    /// The digest of a fixed sample, which tells whether the two binaries hash alike.
    #[serde(default)]
    pub(crate) sample_digest: Option<u64>,
    /// Whether there has been a file `master`, so that it is still missed if it has gone.
    #[serde(default)]
    pub(crate) had_main: bool,
    /// The merged settings, as msgpack.
    pub(crate) pinned: Bytes,
    /// The values of `sdb://` settings, as msgpack.
    pub(crate) looked_up: Bytes,
    /// The settings from the command line, as msgpack.
    pub(crate) overrides: Bytes,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Reaction {
    /// The packed event.
    pub(crate) body: Bytes,
    pub(crate) depth: u32,
}
