//! End-to-end tests. Each starts real processes on a loopback address of its own.

#![expect(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod batches;
mod chaos;
mod commands;
mod confinement;
mod control;
mod delivery;
mod duties;
mod faults;
mod formats;
mod git;
mod hostile;
mod identity;
mod impact;
mod lifecycle;
mod live;
mod logins;
mod members;
mod minion_reload;
mod pillar_requests;
mod plugin_faults;
mod plugins;
mod preflight;
mod proxies;
mod publishing;
mod reactor;
mod rehearsal;
mod released;
mod reload;
mod returners;
mod rollouts;
mod rotation;
mod same_access;
mod same_files;
mod same_pillar;
mod same_targets;
mod service;
mod stock;
mod syndic;
mod under_load;
mod units;
mod upgrade;
mod watch;
