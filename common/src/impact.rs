//! Which minions a reload affects.

use std::collections::BTreeMap;

use bytes::Bytes;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::MinionId;

/// The settings to compare, each resolved and packed as msgpack. A minion's pillar counts as
/// changed if it was different under any of `before`. Nodegroups are compared with the first of
/// them.
#[derive(Debug, Serialize, Deserialize)]
pub struct ImpactQuery {
    pub before: Vec<Bytes>,
    pub after: Bytes,
}

/// The answer to an [`ImpactQuery`].
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Impact {
    /// The nodegroups whose members change, by name.
    pub nodegroups: BTreeMap<String, Membership>,
    /// The names of the pillar keys that change, by minion.
    pub pillar: BTreeMap<MinionId, Vec<String>>,
    /// The accepted minions that have no cached grains to compile a pillar from.
    pub unknown: Vec<MinionId>,
    /// The minions whose pillar Python compiles, so that it may or may not change.
    pub python: Vec<MinionId>,
}

/// The minions that join and leave one nodegroup.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Membership {
    pub joined: Vec<MinionId>,
    pub left: Vec<MinionId>,
}

impl Impact {
    /// Adds the impact on other minions.
    pub fn merge(&mut self, other: Self) {
        for (name, Membership { joined, left }) in other.nodegroups {
            let membership = self.nodegroups.entry(name).or_default();
            membership.joined.extend(joined);
            membership.left.extend(left);
        }
        self.pillar.extend(other.pillar);
        self.unknown.extend(other.unknown);
        self.python.extend(other.python);
    }
}

// These names were released, so they keep working.
#[doc(hidden)]
pub use ImpactQuery as Question;
