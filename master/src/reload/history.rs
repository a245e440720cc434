//! Every generation, kept as a configuration directory of its own that never changes.

use std::path::{Path, PathBuf};
use std::{fs, io};

use saltern_common::Map;
use saltern_common::ipc::Generation;
use saltern_config::{Files, Loaded, Problem, Report, diff, yaml};
use saltern_protocol::{HistoryEntry, ReloadReport};
use saltern_store::disk::{self, At, PRIVATE_DIR};

use crate::format::v1::generation::GenerationFile;
use crate::shared::{ConfigSource, Running};
use crate::sys::dirs::private_dir;

const VERSION: u64 = 1;
const KEPT_GENERATIONS: usize = 50;
const RECORD_FILE: &str = "generation.json";

pub(crate) struct History {
    root: PathBuf,
}

impl History {
    pub(crate) fn new(cachedir: &Path) -> Self {
        Self { root: private_dir(cachedir).join("generations") }
    }

    /// Returns the generations that are kept, oldest first.
    pub(super) fn generations(&self) -> disk::Result<Vec<Generation>> {
        let mut generations: Vec<_> =
            disk::list(&self.root)?.iter().filter_map(|name| name.parse().ok()).collect();
        generations.sort_unstable();
        Ok(generations)
    }

    /// Leaves out a generation whose record is damaged. Its number is still never used again.
    pub(crate) fn entries(&self) -> disk::Result<Vec<HistoryEntry>> {
        let generations = self.generations()?.into_iter();
        let records = generations.filter_map(|generation| self.record(generation));
        Ok(records.map(|record| record.entry).collect())
    }

    /// Returns the latest generation that was made from the files in `config_dir`.
    pub(super) fn latest_from(&self, config_dir: &Path) -> Option<Generation> {
        let is_ours = |generation: &Generation| {
            self.record(*generation).is_some_and(|record| record.config_dir == config_dir)
        };
        self.generations().ok()?.into_iter().rfind(is_ours)
    }

    /// Returns the generation that a rollback goes to, and its settings.
    pub(super) fn recall(
        &self,
        chosen: Option<Generation>,
        running: &Running,
        source: &ConfigSource,
    ) -> Result<(Generation, Files), Report> {
        // A second rollback goes further back, and not forward again.
        let current = running.restored_from.unwrap_or(running.generation());
        let generation = chosen
            .or_else(|| self.previous(current, &running.loaded, &source.overrides))
            .ok_or_else(|| Problem::new("there is no earlier generation to go back to"))?;
        Ok((generation, self.load(generation)?.with_overrides(&source.overrides)))
    }

    /// Returns the latest generation before `generation`. One whose settings differ from `running`
    /// is preferred, because each start makes a generation, whether or not anything has changed.
    fn previous(
        &self,
        generation: Generation,
        running: &Loaded,
        overrides: &Map,
    ) -> Option<Generation> {
        let mut earlier = self.generations().ok()?;
        earlier.retain(|each| *each < generation);
        let differs = |each: &&Generation| {
            let Ok(files) = self.load(**each) else { return false };
            !diff::changes(&files.with_overrides(overrides).settings, &running.pinned).is_empty()
        };
        earlier.iter().rfind(differs).or(earlier.last()).copied()
    }

    pub(super) fn load(&self, generation: Generation) -> Result<Files, Report> {
        if self.record(generation).is_none() {
            let message = format!(
                "generation {generation} is not kept; `saltern config history` lists those that are"
            );
            return Err(Problem::new(message).into());
        }
        Ok(Files::read(&self.dir(generation)))
    }

    /// Records the generation of a report. A full disk must not stop the very reload that frees
    /// room, so it only adds a warning. The entry is then returned, to be written later.
    pub(super) fn write_unless_full(
        &self,
        loaded: &Loaded,
        config_dir: &Path,
        report: &mut ReloadReport,
    ) -> disk::Result<Option<HistoryEntry>> {
        match self.write(loaded, config_dir, report.history_entry()) {
            Err(error) if error.is_full() => {
                report.warnings.push(Problem::new(format!(
                    "the disk of `cachedir` is full, so generation {} is not in the history yet, \
                    and no rollback can return to it; free some room, or lower `keep_jobs_seconds`",
                    report.generation
                )));
                Ok(Some(report.history_entry()))
            }
            written => written.map(|()| None),
        }
    }

    /// Writes a generation's directory, which appears whole or not at all.
    pub(super) fn write(
        &self,
        loaded: &Loaded,
        config_dir: &Path,
        entry: HistoryEntry,
    ) -> disk::Result<()> {
        let draft = self.root.join(".draft");
        let dir = self.dir(entry.generation);
        let record = GenerationFile { version: VERSION, config_dir: config_dir.into(), entry };

        disk::create_dir(&draft, PRIVATE_DIR)?;
        fs::write(draft.join("master"), yaml::emit(&loaded.pinned.clone().into())).at(&draft)?;
        let json = serde_json::to_vec_pretty(&record).map_err(io::Error::from).at(&draft)?;
        fs::write(draft.join(RECORD_FILE), json).at(&draft)?;
        fs::rename(&draft, &dir).at(&dir)
    }

    /// Syncs a generation to the disk, and removes the oldest ones. This is the slow part of
    /// writing, which can wait until the generation serves.
    pub(super) fn sync_and_prune(&self, generation: Generation) -> disk::Result<()> {
        let dir = self.dir(generation);
        for path in [&dir.join("master"), &dir.join(RECORD_FILE), &dir, &self.root] {
            disk::sync(path)?;
        }

        for too_old in self.generations()?.into_iter().rev().skip(KEPT_GENERATIONS) {
            let dir = self.dir(too_old);
            fs::remove_dir_all(&dir).at(&dir)?;
        }
        Ok(())
    }

    pub(super) fn has(&self, generation: Generation) -> bool {
        self.dir(generation).exists()
    }

    fn record(&self, generation: Generation) -> Option<GenerationFile> {
        let json = fs::read(self.dir(generation).join(RECORD_FILE)).ok()?;
        let record: GenerationFile = serde_json::from_slice(&json).ok()?;
        (record.version == VERSION).then_some(record)
    }

    fn dir(&self, generation: Generation) -> PathBuf {
        self.root.join(generation.to_string())
    }
}
