//! The parent process. It owns what must outlive a reload or a worker: connections, the publish key
//! and its serial, and the event bus.
//!
//! One thread runs the [`hub`] and every connection, and never waits on a disk. Whatever may block
//! has a thread of its own: signals, the reloader, the file watcher, the keeper and the log.

pub mod control;
pub mod signals;
pub mod upgrade;

mod bus;
mod clock;
mod estate;
mod hub;
mod impact;
mod keeper;
mod keyring;
mod logging;
mod members;
mod metrics;
mod net;
mod os;
mod plugins;
mod pool;
mod premises;
mod publisher;
mod reactor;
mod reload;
mod remotes;
mod rollouts;
mod shared;
mod startup;
mod state_file;
mod systemd;
mod triage;

pub use startup::{Options, run};
