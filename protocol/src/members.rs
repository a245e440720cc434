//! The types of the commands about members, which are the minions with an accepted key.

use std::collections::BTreeMap;

use jiff::Timestamp;
use saltern_common::MinionId;
use serde::{Deserialize, Serialize};

/// A target, and the way to read it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    /// Salt's `tgt_type`.
    pub kind: String,
    pub target: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Presence {
    /// The member is connected.
    Alive,
    /// The member has announced a leave, and is still connected.
    Leaving,
    /// The member has gone on an announced leave, and is expected back.
    Offline,
    /// The member has gone for good.
    Left,
    /// The member has gone without notice, or has not come back in time.
    Failed,
    /// The member's key is accepted, but it has never connected.
    #[default]
    None,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemberStatus {
    pub id: MinionId,
    pub status: Presence,
    pub since: Option<Timestamp>,
    pub reason: Option<String>,
    pub expected_back: Option<Timestamp>,
    /// After the master starts, this is false until the member reconnects, whatever its status.
    pub connected: bool,
    pub tags: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MemberList {
    pub members: Vec<MemberStatus>,
}

/// Whether a member may take a leave, and why.
#[derive(Debug, Serialize, Deserialize)]
pub struct LeaveVerdict {
    pub allowed: bool,
    pub reason: String,
    pub member: MemberStatus,
}

impl Default for Selection {
    fn default() -> Self {
        Self { kind: "glob".into(), target: "*".into() }
    }
}

impl Presence {
    pub const ALL: [Self; 6] =
        [Self::Alive, Self::Leaving, Self::Offline, Self::Left, Self::Failed, Self::None];

    pub fn name(self) -> &'static str {
        match self {
            Self::Alive => "alive",
            Self::Leaving => "leaving",
            Self::Offline => "offline",
            Self::Left => "left",
            Self::Failed => "failed",
            Self::None => "none",
        }
    }

    pub fn is_present(self) -> bool {
        matches!(self, Self::Alive | Self::Leaving)
    }
}
