//! The worker process. It holds nothing that cannot be rebuilt, and turns each request into a reply
//! plus effects for the master to apply.
//!
//! A worker may die at any point, and another then gets the same request. So every handler must be
//! safe to repeat.
//!
//! A request comes in through `process`, waits for a thread of its `thread_group`, is authenticated
//! by `session`, and goes to its handler with a `context`. Start at `dispatch`: its tables name
//! every command, and the module that serves it. Handlers share `access`, `files`, `fleet`,
//! `launch` and `plugin_host`.
//!
//! The other public functions run the same code with no worker: for `saltern check` and
//! `saltern pillar`.

mod access;
mod audit;
mod autosign;
mod cache;
mod comparison;
mod context;
mod dispatch;
mod event_rules;
mod events;
mod failed_states;
mod file_server;
mod files;
mod fleet;
mod heap;
mod impact;
mod keys;
mod launch;
mod logins;
mod members;
mod mine;
mod options;
mod parent;
mod peers;
mod pillar;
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
mod sharing;
mod sign_in;
mod syndics;
mod syntax_review;
mod thread_group;
mod top_review;

#[doc(hidden)]
pub use heap::tune_heap;
pub use impact::{assess_impact, changed_keys};
#[doc(hidden)]
pub use pillar::{Outcome, PieceCost, compile_with_pieces};
pub use pillar::{compile_pillar, pillar_call};
pub use process::run;
pub use python_scan::files_that_need_python;
pub use reactions::review_reactions;
pub use rollout_review::{missing_service_files, review_rollouts};
pub use syntax_review::review_syntax;
pub use top_review::review_top_files;

/// Returns the default settings, with every directory below `dir`.
#[cfg(test)]
fn test_config(dir: &std::path::Path) -> saltern_config::Config {
    let settings = format!("root_dir: {0}\nfile_roots: {{base: [{0}/states]}}", dir.display());
    std::fs::write(dir.join("master"), settings).unwrap();
    saltern_config::Loaded::read(dir).unwrap().config
}
