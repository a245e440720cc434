//! What joins several masters. This crate moves bytes, and knows nothing of what they mean.
//!
//! What must be agreed is kept as sealed [`Records`] in [`Etcd`], and each master follows them with
//! a [`mirror`]. All else goes from master to master over [`links`], which need no etcd.
//!
//! This is a part of the master, and not for other programs to build on.

#![doc(hidden)]

pub mod links;
pub mod mirror;

mod etcd;
mod records;
mod secret;

pub use etcd::{Etcd, LeaseId, Revision, Unavailable, check_tls};
pub use records::{Record, Records, Transaction};
pub use secret::ClusterSecret;
