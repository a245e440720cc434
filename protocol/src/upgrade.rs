//! The answer to an upgrade.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UpgradeReport {
    /// `upgraded`, `refused` or `fell_back`.
    pub result: String,
    /// Of the binary that runs now.
    pub release: String,
    pub reason: Option<String>,
    /// How many were carried over, and for how long nothing was served.
    pub connections: usize,
    pub pause_ms: f64,
}
