//! The release series of Salt that saltern works with.

use serde::{Deserialize, Serialize};

/// The Salt series whose commands share this machine. They differ in bus framing and cache layout.
///
/// Its serialized form is frozen, as part of the control protocol and of the hand-over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Series {
    #[serde(rename = "3006")]
    V3006,
    #[serde(rename = "3008")]
    V3008,
}

impl Series {
    pub fn number(self) -> u16 {
        match self {
            Self::V3006 => 3006,
            Self::V3008 => 3008,
        }
    }
}
