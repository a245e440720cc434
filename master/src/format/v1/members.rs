//! `members.json`, and the members' part of the hand-over. Both also hold the jobs that wait.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_protocol::Presence;
use serde::{Deserialize, Serialize};

use super::jobs::{Delivery, HeldJob, Jids, Rekeying};

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct File {
    pub(crate) members: BTreeMap<MinionId, Member>,
    pub(crate) queued: Vec<HeldJob>,
    /// The digest of the key that each member's leave, tags and queued jobs belong to.
    #[serde(default)]
    pub(crate) keys: BTreeMap<MinionId, String>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct HandOver {
    pub(crate) table: Table,
    /// There is one for each member of `table`, in the same order.
    pub(crate) links: Vec<Link>,
    #[serde(default)]
    pub(crate) keys: BTreeMap<MinionId, String>,
    pub(crate) delivery: Delivery,
    #[serde(default)]
    pub(crate) rekeying: Rekeying,
    pub(crate) jids: Jids,
    /// When the master started, on the monotonic clock.
    pub(crate) started: Duration,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Table {
    pub(crate) members: BTreeMap<MinionId, Member>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Member {
    pub(crate) status: Presence,
    pub(crate) since: Option<Timestamp>,
    pub(crate) leave: Option<Leave>,
    pub(crate) tags: BTreeMap<String, String>,
    /// What the minion's own clock said when it last came back, in seconds.
    pub(crate) returned: i64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Leave {
    pub(crate) taken: Timestamp,
    pub(crate) reason: Option<String>,
    pub(crate) expected_back: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Link {
    Up,
    Closed(Timestamp),
    Down,
    Awaited,
}
