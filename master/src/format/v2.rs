//! Version 2 of the members, the rollouts and the holders of the publish key: the records in
//! `state.db`. Each is msgpack with named fields, and says by itself what it is a record of.

use std::collections::BTreeSet;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_protocol::PastRollout;
use serde::{Deserialize, Serialize};

use super::v1;

pub(crate) const VERSION: u32 = 2;

/// A minion that may know the publish key.
#[derive(Serialize, Deserialize)]
pub(crate) struct Holder {
    pub(crate) id: MinionId,
    pub(crate) digest: Option<String>,
    pub(crate) missing_since: Option<Timestamp>,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum MemberRecord {
    Member {
        id: MinionId,
        member: Option<v1::members::Member>,
        /// The digest of the key that the member's leave, tags and queued jobs belong to.
        key: Option<String>,
    },
    /// The numbers give the order of the jobs.
    QueuedJob { number: u64, job: Bytes, until: Timestamp, minions: Vec<MinionId> },
    /// This one of a queued job's minions waits for it no longer.
    Released { number: u64, id: MinionId },
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum RolloutRecord {
    JobsStarted(u64),
    Rollout {
        name: String,
        head: RolloutHead,
    },
    Job {
        name: String,
        definition: serde_json::Value,
        policy: v1::rollouts::Policy,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        request: Option<v1::rollouts::JobRequest>,
    },
    Member {
        name: String,
        id: MinionId,
        member: v1::rollouts::Member,
    },
    /// What a job's function returned on one member, as msgpack.
    Return {
        name: String,
        id: MinionId,
        packed: Bytes,
    },
}

/// All of a rollout that does not grow with its members.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct RolloutHead {
    pub(crate) number: u64,
    pub(crate) hold: Option<v1::rollouts::Hold>,
    pub(crate) is_under_way: bool,
    pub(crate) successes: usize,
    pub(crate) roots: BTreeSet<String>,
    /// Whether this is the rollout of a job, and that job is over.
    pub(crate) is_over: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) is_promoted: bool,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) history: Vec<PastRollout>,
}
