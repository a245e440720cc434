//! End-to-end tests. Each starts real processes on a loopback address of its own.

mod commands;
mod confinement;
mod control;
mod git;
mod hostile;
mod identity;
mod impact;
mod lifecycle;
mod live;
mod logins;
mod plugin_faults;
mod plugins;
mod preflight;
mod publishing;
mod reactor;
mod reload;
mod returners;
mod rotation;
mod same_files;
mod same_pillar;
mod same_targets;
mod service;
mod stock;
mod under_load;
mod watch;
