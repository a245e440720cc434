//! End-to-end tests. Each starts real processes on a loopback address of its own.

mod commands;
mod confinement;
mod hostile;
mod identity;
mod lifecycle;
mod publishing;
mod reload;
mod rotation;
mod same_pillar;
mod stock;
mod under_load;
