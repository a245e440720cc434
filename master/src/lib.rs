//! The parent process. It owns what must outlive a reload or a worker: connections, the publish key
//! and its serial, and the event bus.
//!
//! One thread runs the [`hub`] and every connection, and never waits on a disk. Whatever may block
//! has a thread of its own: signals, the reloader, the file watcher, each of the [`chores`], each call to
//! Python, and the log. They meet in [`shared`].
//!
//! | To follow | Read |
//! |---|---|
//! | a start | [`startup`]; [`premises`] for directories and the account; [`identity`] for its key; [`estate`] for local sockets and locks; [`preflight`] for the rehearsal of one |
//! | a request | [`net`], [`hub`], [`pool`]; [`plugins`] if it needs Python |
//! | a job or an event | [`publisher`], [`members`]; [`bus`], [`reactor`], [`batches`] |
//! | a reload | [`signals`] or [`control`], then [`reload`]; [`impact`] for the minions that it touches |
//! | a new binary | [`upgrade`] |
//! | a changed template | [`rollouts`] |
//! | the publish key; git and file roots | [`keeper`] and [`keyring`]; [`remotes`] and [`root_events`] |

pub mod control;
pub mod preflight;
pub mod signals;
pub mod upgrade;

mod batches;
mod bus;
mod chores;
mod clock;
mod disk_threads;
mod estate;
mod format;
mod health;
mod housekeeping;
mod hub;
mod identity;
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
mod root_events;
mod shared;
mod startup;
mod state_file;
mod systemd;
mod throttle;

pub use startup::{Options, run};
