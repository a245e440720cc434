//! The worker process. It holds nothing that cannot be rebuilt, and turns each request into a reply
//! plus effects for the master to apply.
//!
//! A worker may die at any point, and another then gets the same request. So every handler must be
//! safe to repeat.

mod access;
mod autosign;
mod context;
mod dispatch;
mod events;
mod files;
mod fleet;
mod mine;
mod options;
mod pillar;
mod process;
mod publish;
mod returns;
mod session;
mod sign_in;

pub use pillar::PillarRoots;
pub use process::run;
