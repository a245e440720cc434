//! From Salt's `master` and `master.d/*.conf` to one validated, immutable [`Config`].
//!
//! [`Files`] are read and merged, then compiled into [`Loaded`]. Only the master does that; a
//! worker rebuilds the same `Config` from the resolved settings, without touching a disk.
//!
//! `load.rs` takes these steps in order:
//!
//! 1. `files.rs` reads the files, which are in Salt's [`yaml`].
//! 2. `review.rs` accounts for every key, with the help of `support.rs`.
//! 3. `resolve.rs` settles paths and defaults.
//! 4. [`settings`] parses each setting by its row in one table, with the types of `parsing`.
//!    [`acl`], [`availability`], [`cluster`], [`git`], [`plugins`], [`reactor`], [`services`] and
//!    [`strategy`] parse the larger ones.
//!
//! [`diff`] and [`AnnotatedSettings`] present settings, with their [`secrets`] masked.

pub mod acl;
pub mod availability;
pub mod cluster;
pub mod diff;
pub mod git;
pub mod http;
pub mod plugins;
pub mod reactor;
pub mod sdb;
pub mod secrets;
pub mod services;
pub mod settings;
pub mod strategy;
pub mod yaml;

mod files;
mod inspect;
mod installed;
mod load;
mod parsing;
mod paths;
mod problem;
mod provenance;
mod replaced_modules;
mod resolve;
mod review;
mod salvage;
mod support;
mod url_logins;

pub use files::{Files, Origin, ReadFile, Source, read_plainly};
pub use load::Loaded;
pub use paths::expand_glob;
pub use problem::{Problem, Report};
pub use provenance::{AnnotatedSettings, Assignment, Provenance};
#[doc(hidden)]
pub use replaced_modules::own_modules;
pub use review::NO_PYTHON;
pub use salvage::SalvagedPaths;
pub use settings::Config;
pub use support::{Support, support, support_of};

// These names were released, so they keep working.
#[doc(hidden)]
pub use AnnotatedSettings as Shown;
#[doc(hidden)]
pub use Assignment as Place;
#[doc(hidden)]
pub use SalvagedPaths as Whereabouts;
