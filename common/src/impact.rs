//! The blast radius of a reload.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::MinionId;

/// Resolved settings, as msgpack. A minion's pillar counts as changed if it was different under any
/// of `before`; nodegroups are compared with the first.
#[derive(Debug, Serialize, Deserialize)]
pub struct ImpactQuery {
    pub before: Vec<Bytes>,
    pub after: Bytes,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Impact {
    pub nodegroups: BTreeMap<String, Membership>,
    /// The names of the pillar keys that change, by minion.
    pub pillar: BTreeMap<MinionId, Vec<String>>,
    /// Accepted, but with no cached grains to compile a pillar from.
    pub unknown: Vec<MinionId>,
    /// Those whose pillar is compiled by Python, and so may change.
    pub python: Vec<MinionId>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Membership {
    pub joined: Vec<MinionId>,
    pub left: Vec<MinionId>,
}

// These names were released, so they keep working.
#[doc(hidden)]
pub use ImpactQuery as Question;
