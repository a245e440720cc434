//! The answer to an upgrade.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpgradeReport {
    /// `upgraded`, `refused` or `fell_back`.
    pub result: String,
    /// The version of the binary that is running afterwards.
    pub release: String,
    /// Why the new binary did not take over, if it did not.
    pub reason: Option<String>,
    /// How many connections were handed over.
    pub connections: usize,
    /// For how many milliseconds nothing was served.
    pub pause_ms: f64,
}
