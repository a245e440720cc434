//! What masters say to each other.

use std::time::SystemTime;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_common::Series;
use saltern_common::crypto::HashType;
use saltern_common::ipc::Generation;
use serde::{Deserialize, Serialize};

use super::records::Keyring;

/// Reads `packed` as each thing that another master may send. This is for the fuzzer.
pub fn read_any(packed: &[u8]) {
    let _ = rmp_serde::from_slice::<Message>(packed);
    let _ = rmp_serde::from_slice::<Request>(packed);
    let _ = rmp_serde::from_slice::<Batch>(packed);
    let _ = rmp_serde::from_slice::<Vec<Listed>>(packed);
    let _ = rmp_serde::from_slice::<Description>(packed);
}

/// A message on the lanes `Control` and `CatchUp`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Message {
    Heartbeat(Heartbeat),
    /// The sender is about to exit.
    Goodbye,
    Keyring(Keyring),
    Job(Job),
    SignedIn(MinionId),
    /// The answer to a probe that the sender did not send.
    ProbeAnswered {
        minion: MinionId,
        nonce: String,
        is_proxy: bool,
        clock: i64,
    },
    Connected(Connected),
    /// These minions have been connected to the sender for some time.
    Introduced(Vec<Connected>),
    Disconnected(MinionId),
    Leave {
        minion: MinionId,
        notice: Notice,
        clock: i64,
    },
    /// The sender has fired an event that the minion may have sent to other masters too.
    Fired {
        minion: MinionId,
        digest: u64,
    },
    PillarChanged(MinionId),
    Report {
        minion: MinionId,
        load: Bytes,
    },
    /// `request` is a packed [`Request`], so that one of an unknown kind can still be refused.
    Request {
        id: u64,
        request: Bytes,
    },
    Reply {
        id: u64,
        result: Result<Bytes, Failure>,
    },
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Heartbeat {
    /// The number that the process has drawn for itself. An upgrade draws a new one.
    pub(crate) process: u64,
    pub(crate) serial: u64,
    pub(crate) time: Timestamp,
    pub(crate) epoch: u64,
    pub(crate) is_leader: bool,
    pub(crate) has_etcd: bool,
    pub(crate) is_leaving: bool,
    /// Whether it is leaving, and has moved its minions.
    pub(crate) is_drained: bool,
    /// Masters can read each other's cache only if this is the same.
    #[serde(default)]
    pub(crate) layout: Option<(Series, HashType)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Job {
    pub(crate) job: Bytes,
    pub(crate) topics: Option<Vec<String>>,
    pub(crate) expected: Vec<MinionId>,
    pub(crate) possible: Vec<MinionId>,
    /// Whether it goes only down connections that are known to be those of `expected`.
    pub(crate) is_private: bool,
    /// The minions that are connected to several masters, each with the one that sends the job.
    pub(crate) through: Vec<(MinionId, String)>,
    /// The minions that are moving, each with the master that it leaves. All hold the job for them.
    pub(crate) moving: Vec<(MinionId, String)>,
    /// The sender's serial, which counts microseconds, and so gives the job's age.
    pub(crate) serial: u64,
    /// The term of the leader, if the job is a rollout's.
    pub(crate) term: Option<i64>,
    /// The depth of the event, if the job is a reaction to one.
    pub(crate) reaction_depth: Option<u32>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Connected {
    pub(crate) minion: MinionId,
    pub(crate) opened: Timestamp,
    /// The time on the minion as it answered its probe, in seconds.
    pub(crate) clock: i64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Notice {
    pub(crate) seconds: Option<f64>,
    pub(crate) reason: Option<String>,
    pub(crate) permanent: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Request {
    /// The sender is about to close the connections of these minions. The reply is empty.
    LetGo(Vec<MinionId>),
    /// The reply is the [`Listed`] files of one part of the cache that have changed since then.
    List { part: usize, since: SystemTime },
    /// The reply has an optional [`CacheFile`] for each of the first few paths.
    Fetch(Vec<String>),
    /// The reply is a [`Description`].
    Describe,
    /// This holds a line of the control protocol, and the reply is an [`Answered`].
    Command { line: String, user: String },
    /// The reply has a [`Standing`] for each rollout.
    Standings,
    /// The reply is the report so far, as JSON.
    PrepareReload { id: String, user: String },
    /// With no decision, the master looks for one in etcd. The reply is the report, as JSON.
    FinishReload { id: String, commits: Option<bool> },
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Failure {
    pub(crate) message: String,
    /// Whether only a leader could have answered, and nothing was done.
    pub(crate) needs_leader: bool,
    /// `denied`, `invalid` or `not_found`, if it is one of these.
    #[serde(default)]
    pub(crate) kind: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Answered {
    pub(crate) json: String,
    /// The command's changes to etcd have this revision, or a lower one.
    pub(crate) revision: i64,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Description {
    pub(crate) generation: Generation,
    pub(crate) release: String,
    pub(crate) minions: usize,
    /// The digest of each setting that should be the same on all masters.
    pub(crate) settings: Vec<(String, Bytes)>,
}

/// What alerts need to know of a rollout.
#[derive(Serialize, Deserialize)]
pub(crate) struct Standing {
    pub(crate) name: String,
    pub(crate) state: String,
    /// What has gone wrong, if the rollout has stopped by itself or has left failures behind.
    pub(crate) fault: Option<String>,
}

/// A message on the lane `Data`. Its files are stored before its events are fired.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Batch {
    pub(crate) files: Vec<CacheFile>,
    pub(crate) events: Vec<Bytes>,
    /// Whether the sender has had to leave something out since its last batch.
    pub(crate) has_gap: bool,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct CacheFile {
    /// The path inside `cachedir`.
    pub(crate) path: String,
    pub(crate) modified: SystemTime,
    pub(crate) content: Bytes,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Listed {
    pub(crate) path: String,
    pub(crate) modified: SystemTime,
    pub(crate) size: u64,
}
