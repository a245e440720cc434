//! A new binary under the same pid.
//!
//! The new binary first passes a trial in a process of its own. Then the hub packs a hand-over, and
//! runs the binary by `exec`. On its arrival, the new binary can still go back to the old one.

mod arrival;
mod exec;
pub(crate) mod hand_over;
pub(crate) mod settings;
#[cfg(test)]
mod tests;
mod trial;

use std::fs::File;
use std::os::fd::OwnedFd;

use crossbeam_channel::Receiver;
use saltern_common::Value;
use saltern_protocol::UpgradeReport;
use tokio::sync::oneshot;

pub(crate) use arrival::{Arrival, Arrived};
pub(crate) use exec::{binary_path, depart};
pub use hand_over::check_hand_over;
pub use trial::stand_trial;
pub(crate) use trial::try_binary;

use crate::format::v1;
use crate::net::Listeners;
use crate::shared::NewEvent;

/// A command that asks for an upgrade.
pub(crate) struct UpgradeRequest {
    /// If the upgrade goes ahead, the next binary answers on this control connection.
    pub(crate) connection: Option<OwnedFd>,
    /// If it does not, this binary answers here.
    pub(crate) refusal: oneshot::Sender<UpgradeReport>,
}

/// What the hub needs from the reloader, which does nothing else until the upgrade is over.
pub(crate) struct Plan {
    /// The very file that passed the trial.
    pub(crate) binary: File,
    pub(crate) settings: v1::Settings,
    pub(crate) listeners: Listeners,
    pub(crate) connection: Option<OwnedFd>,
    /// What waits in these three is passed on to the next binary, as a signal.
    pub(crate) reload_signals: Receiver<()>,
    pub(crate) upgrade_signals: Receiver<()>,
    pub(crate) upgrade_requests: Receiver<UpgradeRequest>,
}

pub(crate) enum UpgradeOutcome {
    Upgraded,
    /// The new binary was never run in this process, for this reason.
    Refused(String),
    /// The new binary could not take over for this reason, and the old one runs again.
    FellBack(String),
}

impl UpgradeOutcome {
    pub(crate) fn into_report(self) -> UpgradeReport {
        let (result, reason) = match self {
            Self::Upgraded => ("upgraded", None),
            Self::Refused(reason) => ("refused", Some(reason)),
            Self::FellBack(reason) => ("fell_back", Some(reason)),
        };
        UpgradeReport {
            result: result.into(),
            release: env!("CARGO_PKG_VERSION").into(),
            reason,
            connections: 0,
            pause_ms: 0.0,
        }
    }
}

/// Logs the report, and returns its event.
pub(crate) fn announce(report: &UpgradeReport) -> NewEvent {
    let UpgradeReport { result, release, connections, .. } = report;
    match &report.reason {
        Some(reason) => log::error!("upgrade {result}, and saltern {release} serves on: {reason}"),
        None => log::info!("upgraded to saltern {release}, with {connections} connections"),
    }
    NewEvent {
        tag: format!("saltern/upgrade/{result}"),
        data: Value::from_json(&serde_json::json!(report)).into_map().unwrap_or_default(),
    }
}
