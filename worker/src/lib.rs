//! The worker process. It holds nothing that cannot be rebuilt, and turns each request into a reply
//! plus effects for the master to apply.
//!
//! A worker may die at any point, and another then gets the same request. So every handler must be
//! safe to repeat.

mod access;
mod autosign;
mod context;
mod crew;
mod dispatch;
mod events;
mod files;
mod fleet;
mod impact;
mod logins;
mod members;
mod mine;
mod options;
mod peers;
mod pillar;
mod process;
mod publish;
mod python;
mod reactions;
mod returns;
mod runners;
mod services;
mod session;
mod sign_in;
mod survey;
mod wheel;

pub use impact::{assess_impact, changed_keys};
pub use pillar::{compile_pillar, pillar_call};
pub use process::run;
pub use services::missing_service_files;
pub use survey::files_that_need_python;
