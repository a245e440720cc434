//! End-to-end tests. Each starts real processes on a loopback address of its own.

mod commands;
mod confinement;
mod control;
mod hostile;
mod identity;
mod lifecycle;
mod live;
mod preflight;
mod publishing;
mod reload;
mod rotation;
mod same_pillar;
mod service;
mod stock;
mod under_load;
mod watch;
