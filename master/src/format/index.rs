//! Version 1 of `index.db`.
//!
//! Its jobs can be rebuilt from the job cache. Each row of `members` is a [`Facts`] as JSON.

use jiff::Timestamp;
use saltern_protocol::{Highstate, StatusChange};
use serde::{Deserialize, Serialize};

pub(crate) const VERSION: u32 = 1;

/// In `results`, an `outcome` is 0 for silence, 1 for a success and 2 for a failure. In `jobs`,
/// `time` is in microseconds, and `modified` is that of the job's directory when it was last read.
pub(crate) const SCHEMA: &str = "
    CREATE TABLE jobs (
        id INTEGER PRIMARY KEY,
        place TEXT NOT NULL UNIQUE,
        modified INTEGER,
        jid TEXT NOT NULL,
        time INTEGER NOT NULL,
        function TEXT NOT NULL,
        call TEXT NOT NULL,
        target TEXT NOT NULL,
        user TEXT NOT NULL,
        is_listed INTEGER NOT NULL,
        is_highstate INTEGER NOT NULL,
        is_on_master INTEGER NOT NULL,
        silent INTEGER NOT NULL DEFAULT 0,
        succeeded INTEGER NOT NULL DEFAULT 0,
        failed INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX listed_jobs ON jobs (time) WHERE is_listed;
    CREATE INDEX failed_jobs ON jobs (time) WHERE failed > 0;
    CREATE TABLE results (
        job INTEGER NOT NULL,
        outcome INTEGER NOT NULL,
        minion TEXT NOT NULL,
        PRIMARY KEY (job, outcome, minion)
    ) WITHOUT ROWID;
    CREATE TABLE members (id TEXT PRIMARY KEY, facts TEXT NOT NULL) WITHOUT ROWID;";

/// What has been seen of one minion.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Facts {
    pub(crate) connected: Option<Timestamp>,
    pub(crate) address: Option<String>,
    pub(crate) master: Option<String>,
    pub(crate) salt_version: Option<String>,
    /// When a peer with this id was last refused for its protocol.
    pub(crate) too_old: Option<Timestamp>,
    pub(crate) pillar_error: Option<String>,
    pub(crate) last_highstate: Option<Highstate>,
    pub(crate) history: Vec<StatusChange>,
}
