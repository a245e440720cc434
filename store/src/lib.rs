//! Salt's layouts on disk. Stock commands read and write the same files, at any time, so the disk
//! is the truth and every file lands whole, by rename.
//!
//! Three things here are saltern's own, because several of its processes share them: the [`git`]
//! mirrors, the minion [`extension`], and the audit log.

#[doc(hidden)]
pub mod cache_marks;
pub mod disk;
pub mod extension;
pub mod git;
pub mod key_change;
pub mod master_key;
pub mod mtime_map;
pub mod user_keys;

mod audit_log;
mod batches;
mod jobs;
mod key_watch;
mod keys;
mod minion_data;
mod person;
mod stored_job;

pub use batches::BatchStore;
pub use disk::{Error, Result};
pub use jobs::JobCache;
pub use key_watch::{KeyChanges, KeyWatch};
pub use keys::{KeyState, KeyStore, ROTATION_REQUEST};
pub use minion_data::{Environments, Kind, MinionData};
#[doc(hidden)]
pub use {audit_log::AuditLog, person::Person, stored_job::JobHead, stored_job::StoredJob};
