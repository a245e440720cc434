//! The jobs that wait, and whose each connection is. Every `u64` here is the id of a connection,
//! unless its name says otherwise.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::ops::Range;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::MinionId;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct HeldJob {
    pub(crate) job: Bytes,
    pub(crate) until: Timestamp,
    pub(crate) is_queued: bool,
    pub(crate) minions: BTreeMap<MinionId, Range<u64>>,
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) proxies: BTreeSet<u64>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Delivery {
    pub(crate) next_id: u64,
    pub(crate) unidentified: BTreeMap<u64, Unidentified>,
    /// The first minion to answer on each connection, and when the connection was opened.
    pub(crate) identified: HashMap<u64, (MinionId, Timestamp)>,
    pub(crate) by_minion: HashMap<MinionId, Vec<u64>>,
    #[serde(default)]
    pub(crate) proxies: HashMap<u64, Proxy>,
    /// When each minion signed in, and the first id that its connection can have.
    pub(crate) arriving: HashMap<MinionId, (Timestamp, u64)>,
    pub(crate) held: Vec<HeldJob>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Unidentified {
    pub(crate) opened: Timestamp,
    pub(crate) secret: String,
    pub(crate) next_probe: Option<Timestamp>,
    pub(crate) probes_sent: u32,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Proxy {
    pub(crate) secret: String,
    pub(crate) minions: BTreeSet<MinionId>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Rekeying {
    pub(crate) rotations: u64,
    pub(crate) first_new: u64,
    pub(crate) have_key: HashSet<u64>,
    pub(crate) asked: HashMap<u64, Timestamp>,
    pub(crate) waiting: Vec<Outgoing>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Outgoing {
    pub(crate) job: Bytes,
    pub(crate) topics: Option<Vec<String>>,
    pub(crate) connections: Vec<u64>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Jids {
    pub(crate) last_microsecond: i64,
}
