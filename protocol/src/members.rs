use std::collections::BTreeMap;

use jiff::Timestamp;
use saltern_common::MinionId;
use serde::{Deserialize, Serialize};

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
    Alive,
    /// Announced, and still connected.
    Leaving,
    /// Announced, gone, and expected back.
    Offline,
    /// For good.
    Left,
    /// Gone unannounced, or overdue.
    Failed,
    /// Accepted, and never seen.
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
    /// False for one that has yet to come back after the master's start, whatever its status.
    pub connected: bool,
    pub tags: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct MemberList {
    pub members: Vec<MemberStatus>,
}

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
        ["alive", "leaving", "offline", "left", "failed", "none"][self as usize]
    }

    pub fn is_present(self) -> bool {
        matches!(self, Self::Alive | Self::Leaving)
    }
}
