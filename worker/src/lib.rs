//! The worker process. It holds nothing that cannot be rebuilt, and turns each request into a reply
//! plus effects for the master to apply.
//!
//! A worker may die at any point, and another then gets the same request. So every handler must be
//! safe to repeat.
//!
//! A request comes in through [`process`], waits for a thread of its [`crew`], is authenticated by
//! [`session`], and goes to its handler with a [`context`]. Start at [`dispatch`]: its tables name every
//! command, and the module that serves it. Handlers share [`access`], [`fleet`] and [`plugin_host`].
//!
//! The other public functions run the same code with no worker: for `saltern check`, `saltern pillar`,
//! and the helper that finds a reload's [`impact`].

mod access;
mod autosign;
mod cache;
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
mod pillar_cache;
mod plugin_host;
mod process;
mod publish;
mod python_scan;
mod reactions;
mod returns;
mod rollout_review;
mod runners;
mod services;
mod session;
mod sign_in;
mod syntax_review;
mod top_review;
mod wheel;

pub use impact::{assess_impact, changed_keys};
pub use pillar::{compile_pillar, pillar_call};
pub use process::run;
pub use python_scan::files_that_need_python;
pub use reactions::review_reactions;
pub use rollout_review::review_rollouts;
pub use services::missing_service_files;
pub use syntax_review::review_syntax;
pub use top_review::review_top_files;
