//! The small handles that many parts hold. Each is cheap to clone, and gives access to one thing.

mod error;
mod event_sender;
mod lead;
mod live_config;
#[cfg(test)]
pub(crate) mod testing;
pub(crate) mod tls;
mod upgrade_gate;

pub(crate) use error::CommandError;
pub(crate) use event_sender::{EventSender, NewEvent};
pub(crate) use lead::Lead;
pub(crate) use live_config::{ConfigSource, LiveConfig, Running};
pub(crate) use upgrade_gate::{UpgradeGate, UpgradeGuard};
