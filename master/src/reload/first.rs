//! The generation that the master starts on.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use saltern_common::ipc::Generation;
use saltern_config::{Loaded, Problem, Report, SalvagedPaths};
use saltern_host::Host;
use saltern_protocol::{HistoryEntry, Outcome, ReloadReport};

use super::queue::{Digest, LastRead};
use super::reading::sample_digest;
use super::{History, Reading, Reloader, Trigger, Watch, snapshot};
use crate::format::v1;
use crate::git::Fetcher;
use crate::hub::HubHandle;
use crate::net::Listeners;
use crate::python;
use crate::shared::tls;
use crate::shared::{ConfigSource, LiveConfig, Running};
use crate::sys::dirs::hosts_dir;
use crate::upgrade::settings as carried;

/// The settings of a start, before they have a generation.
pub(crate) struct FirstReading {
    pub(crate) loaded: Loaded,
    /// The generation that stands in for the files, and what is wrong with them.
    fallback: Option<(Generation, Report)>,
    seen: FilesSeen,
}

pub(crate) struct FirstGeneration {
    pub(crate) running: Running,
    pub(crate) report: ReloadReport,
    pub(crate) seen: FilesSeen,
}

/// What the reloader needs to know of the files as they were at the start.
pub(crate) struct FilesSeen {
    pub(super) digest: Digest,
    pub(super) paths: Vec<PathBuf>,
    pub(super) had_main: bool,
    /// Whether an edit that was made since then is applied without being asked for.
    pub(super) applies_later_edits: bool,
    /// The record of the first generation, if the history lacks it.
    pub(super) unrecorded: Option<HistoryEntry>,
}

impl Reloader {
    /// Makes the reloader that goes on from the first generation.
    pub(crate) fn new(
        source: ConfigSource,
        live: LiveConfig,
        hub: HubHandle,
        git: Fetcher,
        listeners: Listeners,
        seen: &FilesSeen,
    ) -> Self {
        Self {
            next_generation: live.running().generation() + 1,
            last_read: LastRead::new(seen.digest),
            paths: seen.paths.clone(),
            had_main: seen.had_main,
            unrecorded: seen.unrecorded.clone(),
            watch: Watch::new(),
            source,
            live,
            hub,
            git,
            listeners,
        }
    }
}

impl FirstReading {
    /// With `last_good`, broken files give way to the last generation that was applied.
    pub(crate) fn read(source: &ConfigSource, last_good: bool) -> Result<Self> {
        let ConfigSource { dir, overrides } = source;
        let reading = Reading::read_when_closed(dir, overrides);
        let seen = FilesSeen {
            digest: reading.digest,
            paths: reading.paths(),
            had_main: dir.join("master").exists(),
            // systemd swallows a reload that is asked for before READY.
            applies_later_edits: true,
            unrecorded: None,
        };
        let history = History::new(&SalvagedPaths::guess(&reading.files).cachedir);
        let mut rejection = match saltern_host::compile(reading.files, dir) {
            Ok(loaded) => return Ok(Self { loaded, fallback: None, seen }),
            Err(rejection) => rejection,
        };

        let latest = history.latest_from(dir);
        if !last_good {
            if let Some(generation) = latest {
                rejection.errors.push(Problem::new(format!(
                    "`saltern master --last-good` would start on generation {generation}"
                )));
            }
            return Err(rejection.into());
        }
        let generation = latest.with_context(|| {
            format!("{rejection}\nand no earlier generation was found to start on")
        })?;
        let loaded =
            saltern_host::compile(history.load(generation)?.with_overrides(overrides), dir)?;
        Ok(Self { loaded, fallback: Some((generation, rejection)), seen })
    }

    /// Records the settings as a generation, whose number is above that of any before it.
    pub(crate) fn adopt(self, config_dir: &Path) -> Result<FirstGeneration> {
        let Self { loaded, fallback, mut seen } = self;
        let history = History::new(&loaded.config.cachedir);
        let previous = history.generations()?.pop();
        let before =
            previous.and_then(|previous| Loaded::compile(history.load(previous).ok()?).ok());
        let trigger = if fallback.is_some() { Trigger::LastGood } else { Trigger::Start };
        let mut report = ReloadReport {
            result: Outcome::Applied,
            generation: previous.unwrap_or(0) + 1,
            changes: before.map(|before| loaded.changes_since(&before)).unwrap_or_default(),
            warnings: loaded.warnings.clone(),
            ..ReloadReport::new(trigger.name(), None)
        };

        let snapshot = snapshot::make(&loaded, config_dir, report.generation)?;
        let tls = tls::load(&loaded)?;
        let host = python::first_host(&loaded, config_dir, &mut report.warnings)?;
        seen.unrecorded = history.write_unless_full(&loaded, config_dir, &mut report)?;
        if seen.unrecorded.is_none() {
            history.sync_and_prune(report.generation)?;
        }
        for warning in &report.warnings {
            log::warn!("{warning}");
        }

        let mut running = Running { loaded, snapshot, host, tls, restored_from: None };
        if let Some((generation, rejection)) = fallback {
            for error in &rejection.errors {
                log::error!("{error}");
            }
            log::error!(
                "the files are broken; starting on the settings of generation {generation}"
            );
            report.result = Outcome::Rejected;
            report.errors = rejection.errors;
            running.restored_from = Some(generation);
        }
        Ok(FirstGeneration { running, report, seen })
    }
}

/// Takes up the generation that ran before an upgrade, under its own number.
pub(crate) fn resume(settings: &v1::Settings, source: &ConfigSource) -> Result<FirstGeneration> {
    let in_force = carried::in_force(settings)?;
    let reading = Reading::read(&source.dir, &source.overrides);
    // Only the watcher may apply an edit that nobody has asked for, and only if it can tell one.
    let hashes_alike = settings.sample_digest.is_none_or(|digest| digest == sample_digest());
    let applies_later_edits = in_force.config.saltern.watch && hashes_alike;
    let is_recorded = History::new(&in_force.config.cachedir).has(settings.generation);
    let entry =
        HistoryEntry { generation: settings.generation, ..settings.last_reload.history_entry() };
    let seen = FilesSeen {
        unrecorded: (!is_recorded).then_some(entry),
        digest: if applies_later_edits { settings.files_digest } else { reading.digest },
        paths: reading.paths(),
        had_main: settings.had_main,
        applies_later_edits,
    };

    // If the files say the same, they are preferred, because they know the line of each setting.
    let loaded = match carried::compile(settings, reading.files) {
        Ok(on_disk) if on_disk.resolved == in_force.resolved => on_disk,
        _ => in_force,
    };
    let host = Host::of(&loaded, &source.dir, &hosts_dir(&loaded.config)).map(Arc::new);
    let snapshot = snapshot::make(&loaded, &source.dir, settings.generation)?;
    // An upgrade must not fail for a file that the running master no longer needed.
    let tls =
        tls::load(&loaded).inspect_err(|problem| log::error!("{problem}")).unwrap_or_default();
    let running = Running { loaded, snapshot, host, tls, restored_from: settings.restored_from };
    Ok(FirstGeneration { running, report: settings.last_reload.clone(), seen })
}
