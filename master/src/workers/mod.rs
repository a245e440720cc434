//! The worker processes: which of them gets each request, and how the master asks them things.

mod client;
pub(crate) mod impact;
mod matches;
mod pool;
mod processes;

pub(crate) use client::WorkerClient;
pub(crate) use matches::{Matches, MatchesUpdate};
pub(crate) use pool::{Action, Death, Pool, Ticket, WorkerId, WorkerSummary};
pub(crate) use processes::{Processes, WorkerEvent};
