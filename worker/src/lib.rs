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
mod impact;
mod mine;
mod options;
mod peers;
mod pillar;
mod process;
mod publish;
mod reactions;
mod returns;
mod session;
mod sign_in;
mod wheel;

pub use impact::assess_impact;
pub use pillar::compile_pillar;
pub use process::run;
