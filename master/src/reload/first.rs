//! The generation that the master starts on.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use saltern_common::ipc::Generation;
use saltern_config::{Loaded, Problem, Report, Whereabouts};
use saltern_host::Host;

use super::machine::Digest;
use super::{History, Reading, sample_digest, snapshot};
use crate::control::protocol::{Outcome, ReloadReport};
use crate::shared::Running;
use crate::upgrade::Settings;
use crate::{Options, plugins};

pub(crate) struct FirstReading {
    pub(crate) loaded: Loaded,
    /// The generation that stands in for the files, and what is wrong with them.
    fallback: Option<(Generation, Report)>,
    seen: Seen,
}

/// What the reloader needs to know of the files as they were at the start.
pub(crate) struct Seen {
    pub(super) digest: Digest,
    pub(super) paths: Vec<PathBuf>,
    pub(super) had_main: bool,
    /// Whether an edit since then is to be applied unasked.
    pub(super) looks_again: bool,
}

impl FirstReading {
    pub(crate) fn take(options: &Options) -> Result<Self> {
        let reading = Reading::settled(&options.config_dir, &options.overrides);
        let seen = Seen {
            digest: reading.digest,
            paths: reading.paths(),
            had_main: options.config_dir.join("master").exists(),
            // systemd swallows a reload that is asked for before READY.
            looks_again: true,
        };
        let history = History::new(&Whereabouts::guess(&reading.files).cachedir);
        let report = match saltern_host::compile(reading.files, &options.config_dir) {
            Ok(loaded) => return Ok(Self { loaded, fallback: None, seen }),
            Err(report) if options.last_good => report,
            Err(mut report) => {
                let hint = |generation| {
                    Problem::new(format!(
                        "`saltern master --last-good` would start on generation {generation}"
                    ))
                };
                report.errors.extend(history.latest_from(&options.config_dir).map(hint));
                return Err(report.into());
            }
        };
        let generation = history.latest_from(&options.config_dir).with_context(|| {
            format!("{report}\nand no earlier generation was found to start on")
        })?;
        let loaded = saltern_host::compile(
            history.load(generation)?.with_overrides(&options.overrides),
            &options.config_dir,
        )?;
        Ok(Self { loaded, fallback: Some((generation, report)), seen })
    }

    /// Gives the configuration its number, which is above that of any before it.
    pub(crate) fn adopt(self, config_dir: &Path) -> Result<(Running, ReloadReport, Seen)> {
        let Self { loaded, fallback, seen } = self;
        let history = History::new(&loaded.config.cachedir);
        let previous = history.generations()?.pop();
        let before =
            previous.and_then(|previous| Loaded::compile(history.load(previous).ok()?).ok());
        let mut report = ReloadReport {
            result: Outcome::Applied,
            generation: previous.unwrap_or(0) + 1,
            changes: before.map(|before| loaded.changes_since(&before)).unwrap_or_default(),
            warnings: loaded.warnings.clone(),
            ..ReloadReport::new(if fallback.is_some() { "last-good" } else { "start" }, None)
        };
        let snapshot = snapshot::make(&loaded, report.generation)?;
        let host = plugins::first_host(&loaded, config_dir, &mut report.warnings)?;
        history.write(&loaded, config_dir, report.history_entry())?;
        history.settle(report.generation)?;
        report.warnings.iter().for_each(|warning| log::warn!("{warning}"));
        let restored_from = fallback.map(|(generation, rejection)| {
            rejection.errors.iter().for_each(|error| log::error!("{error}"));
            log::error!(
                "the files are broken; starting on the settings of generation {generation}"
            );
            (report.result, report.errors) = (Outcome::Rejected, rejection.errors);
            generation
        });
        Ok((Running { loaded, snapshot, host, restored_from }, report, seen))
    }
}

/// The generation that ran before an upgrade, under its own number.
pub(crate) fn resume(settings: &Settings, options: &Options) -> Result<(Running, Seen)> {
    let (running, reading) =
        (settings.running()?, Reading::take(&options.config_dir, &options.overrides));
    // Only a watcher may take up an edit that nobody has asked to apply.
    let looks_again = running.config.saltern.watch && settings.sample_digest == sample_digest();
    let digest = if looks_again { settings.files_digest } else { reading.digest };
    let seen = Seen { digest, paths: reading.paths(), had_main: settings.had_main, looks_again };
    // If they say the same, the files are better: they know their lines.
    let same =
        settings.compile(reading.files).ok().filter(|on_disk| on_disk.resolved == running.resolved);
    let loaded = same.unwrap_or(running);
    let host =
        Host::of(&loaded, &options.config_dir, &plugins::hosts_dir(&loaded.config)).map(Into::into);
    let snapshot = snapshot::make(&loaded, settings.generation)?;
    Ok((Running { loaded, snapshot, host, restored_from: settings.restored_from }, seen))
}
