//! `generation.json`, which stands beside the settings of each generation.

use std::path::PathBuf;

use saltern_protocol::HistoryEntry;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub(crate) struct GenerationFile {
    pub(crate) version: u64,
    pub(crate) config_dir: PathBuf,
    #[serde(flatten)]
    pub(crate) entry: HistoryEntry,
}
