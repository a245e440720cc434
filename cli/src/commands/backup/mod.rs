//! `saltern backup` and `saltern restore`.
//!
//! A backup is a gzipped tar file of plain files and directories. [`MANIFEST`] is first, and the
//! rest is under the names of the three [`Part`]s.

mod create;
mod restore;

pub(super) use create::create;
use jiff::Timestamp;
pub(super) use restore::restore;
use serde::{Deserialize, Serialize};

const MANIFEST: &str = "saltern-backup.json";
const VERSION: u32 = 1;
/// This comes last, so that a restore which was interrupted can be run again.
const MASTER_KEY: &str = "master.pem";

#[derive(Serialize, Deserialize)]
struct Manifest {
    version: u32,
    release: String,
    time: Timestamp,
    /// The queued jobs and the rollouts of jobs that had yet to reach some minions.
    unfinished: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Part {
    Config,
    Cache,
    Pki,
}

impl Part {
    const ALL: [Self; 3] = [Self::Config, Self::Cache, Self::Pki];

    fn name(self) -> &'static str {
        match self {
            Self::Config => "config",
            Self::Cache => "cache",
            Self::Pki => "pki",
        }
    }
}
