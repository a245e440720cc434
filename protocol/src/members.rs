//! The types of the commands about members, which are the minions with an accepted key.

use std::collections::BTreeMap;

use jiff::Timestamp;
use saltern_common::MinionId;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A target, and the way to read it.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Selection {
    /// Salt's `tgt_type`.
    pub kind: String,
    pub target: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct MemberStatus {
    pub id: MinionId,
    pub status: Presence,
    #[schemars(with = "Option<String>")]
    pub since: Option<Timestamp>,
    pub reason: Option<String>,
    #[schemars(with = "Option<String>")]
    pub expected_back: Option<Timestamp>,
    /// After the master starts, this is false until the member reconnects, whatever its status.
    pub connected: bool,
    pub tags: BTreeMap<String, String>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct MemberList {
    pub members: Vec<MemberStatus>,
}

/// The answer to `members`. It is a [`MemberList`], with more said of each member.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct MemberReports {
    pub members: Vec<MemberReport>,
    /// The minions whose ids match a glob or a list, and that have knocked but are no members.
    #[serde(default)]
    pub unaccepted: Vec<MemberReport>,
    /// How many of the target's members have each status, whichever statuses are listed, and how
    /// many keys are `pending` and `denied` in all.
    #[serde(default)]
    pub totals: BTreeMap<String, usize>,
}

/// All that is known of a minion. What is not known is `None`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct MemberReport {
    #[serde(flatten)]
    pub member: MemberStatus,
    /// `accepted`, `pending`, `rejected`, `denied` or `none`.
    #[serde(default)]
    pub key: String,
    /// Why it is silent or unwell, if it is.
    pub cause: Option<String>,
    pub remedy: Option<String>,
    /// The address from which it last connected.
    pub address: Option<String>,
    /// Its release of Salt.
    pub salt_version: Option<String>,
    /// In a cluster, the master to which it last connected.
    pub master: Option<String>,
    pub pillar_error: Option<String>,
    pub last_highstate: Option<Highstate>,
    /// Its last changes of status, the oldest first. Only `member show` fills this in.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub history: Vec<StatusChange>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Highstate {
    pub jid: String,
    #[schemars(with = "String")]
    pub time: Timestamp,
    pub succeeded: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct StatusChange {
    #[schemars(with = "String")]
    pub time: Timestamp,
    pub status: Presence,
    pub reason: Option<String>,
}

/// Whether a member may take a leave, and why.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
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
