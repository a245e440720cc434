//! Every generation, kept as a configuration directory of its own that never changes.

use std::fs;
use std::path::{Path, PathBuf};

use saltern_common::Map;
use saltern_common::ipc::Generation;
use saltern_config::{Loaded, Problem, Report, diff, yaml};
use saltern_store::disk::{self, At, PRIVATE_DIR};
use serde::{Deserialize, Serialize};

use crate::control::protocol::HistoryEntry;
use crate::premises::private_dir;

const VERSION: u64 = 1;
const KEPT: usize = 50;
const RECORD: &str = "generation.json";

#[derive(Serialize, Deserialize)]
struct Record {
    version: u64,
    config_dir: PathBuf,
    #[serde(flatten)]
    entry: HistoryEntry,
}

pub(crate) struct History(PathBuf);

impl History {
    pub(crate) fn new(cachedir: &Path) -> Self {
        Self(private_dir(cachedir).join("generations"))
    }

    /// Oldest first.
    pub(super) fn generations(&self) -> disk::Result<Vec<Generation>> {
        let mut generations: Vec<_> =
            disk::list(&self.0)?.iter().filter_map(|name| name.parse().ok()).collect();
        generations.sort_unstable();
        Ok(generations)
    }

    /// A damaged record is left out; its number is still never used again.
    pub(crate) fn entries(&self) -> disk::Result<Vec<HistoryEntry>> {
        Ok(self
            .generations()?
            .into_iter()
            .filter_map(|generation| Some(self.record(generation)?.entry))
            .collect())
    }

    /// The latest generation that was made from the files in `config_dir`.
    pub(super) fn latest_from(&self, config_dir: &Path) -> Option<Generation> {
        let is_ours = |generation: &Generation| {
            self.record(*generation).is_some_and(|record| record.config_dir == config_dir)
        };
        self.generations().ok()?.into_iter().rfind(is_ours)
    }

    /// The latest before `generation`, if possible with other settings than those `running`: each
    /// start makes a generation, changed or not.
    pub(super) fn previous(
        &self,
        generation: Generation,
        running: &Loaded,
        overrides: &Map,
    ) -> Option<Generation> {
        let mut earlier = self.generations().ok()?;
        earlier.retain(|each| *each < generation);
        let differs = |each: &&Generation| {
            self.load(**each)
                .map(|files| files.with_overrides(overrides))
                .is_ok_and(|files| !diff::changes(&files.settings, &running.pinned).is_empty())
        };
        earlier.iter().rfind(differs).or(earlier.last()).copied()
    }

    pub(super) fn load(&self, generation: Generation) -> Result<saltern_config::Files, Report> {
        if self.record(generation).is_none() {
            return Err(Problem::new(format!(
                "generation {generation} is not kept; `saltern config history` lists those that are"
            ))
            .into());
        }
        Ok(saltern_config::Files::read(&self.dir(generation)))
    }

    /// The directory appears whole or not at all.
    pub(super) fn write(
        &self,
        loaded: &Loaded,
        config_dir: &Path,
        entry: HistoryEntry,
    ) -> disk::Result<()> {
        let (draft, dir) = (self.0.join(".draft"), self.dir(entry.generation));
        let record = serde_json::to_vec_pretty(&Record {
            version: VERSION,
            config_dir: config_dir.into(),
            entry,
        });
        disk::create_dir(&draft, PRIVATE_DIR)?;
        fs::write(draft.join("master"), yaml::emit(&loaded.pinned.clone().into())).at(&draft)?;
        record
            .map_err(Into::into)
            .and_then(|record| fs::write(draft.join(RECORD), record))
            .at(&draft)?;
        fs::rename(&draft, &dir).at(&dir)
    }

    /// The slow part of writing, which can wait until the generation serves.
    pub(super) fn settle(&self, generation: Generation) -> disk::Result<()> {
        let dir = self.dir(generation);
        [dir.join("master"), dir.join(RECORD), dir, self.0.clone()]
            .iter()
            .try_for_each(|path| disk::sync(path))?;
        let mut too_old = self.generations()?.into_iter().rev().skip(KEPT).map(|old| self.dir(old));
        too_old.try_for_each(|old| fs::remove_dir_all(&old).at(&old))
    }

    fn record(&self, generation: Generation) -> Option<Record> {
        serde_json::from_slice(&fs::read(self.dir(generation).join(RECORD)).ok()?)
            .ok()
            .filter(|record: &Record| record.version == VERSION)
    }

    fn dir(&self, generation: Generation) -> PathBuf {
        self.0.join(generation.to_string())
    }
}
