//! The parent process. It owns what must outlive a reload or a worker: the connections, the publish
//! key and its serial, the event bus, the members and the rollouts.
//!
//! One thread runs the hub and every connection, and never waits for a disk. Whatever may block has
//! its own thread: signals, the reloader, each periodic task, each call to Python, and the log.
//!
//! The modules are listed from the top down, and each imports only those of the groups below it.
//! `docs/architecture.md` says who owns what, and follows a return, a job and a reload.

// The start, and its rehearsal.
pub mod preflight;
mod startup;

// The fronts.
pub mod control;
mod http;

// What an operator can ask, and what runs by itself.
mod api;
mod duties;
mod periodic;

// The cluster.
mod cluster;

// The reload.
mod reload;

// The loop.
mod hub;

// The upgrade.
pub mod upgrade;

// The work that is spread over many minions.
mod batches;
mod rollouts;

// The members.
mod members;

// The way out for a job.
mod jobs;

// What is kept of the past: who did what, and how jobs and members have fared.
mod audit;
mod index;

// The event bus.
mod events;

// The keys and tokens, and the other processes.
mod git;
mod keys;
mod python;
mod tokens;
mod workers;

// The way to the other masters.
mod peers;

// The sockets, and the stored records.
mod net;
mod state;

// The handles and the structs that many parts use.
mod format;
mod metrics;
mod shared;

// The operating system.
mod sys;

#[doc(hidden)]
pub use http::openapi;
pub use startup::{Options, run};
pub use sys::signals;

// These are for the benchmarks and the fuzzers, and may change.
#[doc(hidden)]
pub use {
    format::v1::cluster::messages::read_any as read_link_message, net::Dial, net::MemoryStream,
    startup::run_with_dials,
};
