//! A reload: load, validate, prepare, commit.
//!
//! The first three steps do all that can fail, and change nothing that serves a request. So a
//! rejected reload leaves the running generation as it was. The last step only swaps what was
//! prepared, and no connection is closed and no request is held up for it.
//!
//! The steps run on the reloader's [`thread`], so they may wait for a disk or a git remote.

mod checks;
mod first;
mod history;
mod process;
mod queue;
mod reading;
mod report;
mod request;
mod snapshot;
mod thread;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use saltern_common::ipc::{Generation, Snapshot};
use saltern_common::msgpack;
use saltern_config::diff::Change;
use saltern_config::plugins::concerns_host;
use saltern_config::{Files, Loaded, Problem, Report};
use saltern_host::Host;
use saltern_protocol::Outcome;

pub(crate) use checks::needing_restart;
pub(crate) use first::{FilesSeen, FirstGeneration, FirstReading, resume};
pub(crate) use history::History;
use queue::LastRead;
use reading::Reading;
pub(crate) use report::{LastReload, Reporter};
pub(crate) use request::{Findings, Kind, ReloadHandle, Trigger};
pub(crate) use thread::ReloaderThread;
use watch::Watch;

use crate::git::{Fetcher, missing};
use crate::hub::{Commit, Confirmation, HubHandle};
use crate::net::Listeners;
use crate::python;
use crate::shared::{CommandError, ConfigSource, LiveConfig, Running};
use crate::sys::logging::Outputs;

pub(crate) struct Reloader {
    source: ConfigSource,
    live: LiveConfig,
    hub: HubHandle,
    git: Fetcher,
    listeners: Listeners,
    watch: Watch,
    next_generation: Generation,
    last_read: LastRead,
    /// Where the files were found when they were last read.
    paths: Vec<PathBuf>,
    /// Whether there has been a file `master`. A site may keep everything in `master.d`.
    had_main: bool,
}

/// A configuration that is valid, and not in force yet.
struct Candidate {
    loaded: Loaded,
    /// The generation that it is a copy of, in a rollback.
    restored_from: Option<Generation>,
}

/// All that a new generation needs. Dropping this releases whatever was taken for it.
struct Prepared {
    listeners: Listeners,
    host: Option<Arc<Host>>,
    log: Outputs,
    snapshot: Snapshot,
}

impl Reloader {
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
            watch: Watch::new(),
            source,
            live,
            hub,
            git,
            listeners,
        }
    }

    /// Takes one reload through its steps. Each step adds what it finds to `findings`.
    ///
    /// Returns `None` if nobody asked for this reload and the files have nothing new.
    fn reload(&mut self, kind: Kind, findings: &mut Findings) -> Result<Option<Outcome>, Report> {
        let Some(files) = self.load(kind) else { return Ok(None) };

        let candidate = self.validate(kind, files, findings)?;
        if kind == Kind::DryRun {
            self.rehearse(&candidate, findings)?;
            return Ok(Some(Outcome::Valid));
        }
        if findings.report.changes.is_empty() {
            self.keep_generation(candidate, findings);
            return Ok(Some(Outcome::Unchanged));
        }

        let prepared = self.prepare(&candidate, findings)?;

        self.commit(candidate, prepared, &findings.report.changes)?;
        Ok(Some(Outcome::Applied))
    }

    /// Step 1 reads each file once. Workers never read the files, so all see the same bytes.
    fn load(&mut self, kind: Kind) -> Option<Files> {
        let ConfigSource { dir, overrides } = &self.source;
        // Half a file can be valid, so a file that is being written is never used. The watcher
        // comes back to it later, and any other reload gives the writer a moment to finish.
        let is_watching = kind == Kind::IfEdited && self.live.running().config().saltern.watch;
        let reading = if is_watching || matches!(kind, Kind::Rollback(_)) {
            Reading::take(dir, overrides)
        } else {
            Reading::settled(dir, overrides)
        };
        self.paths = reading.paths();

        let is_being_written = !reading.being_written.is_empty()
            || reading.unverified.iter().any(|path| self.watch.is_unclosed(path));
        if is_watching && is_being_written {
            // The writer may close the file where no event shows it.
            self.watch.note_hint(Instant::now());
            return None;
        }
        self.last_read.is_worth_reloading(kind, reading.digest).then_some(reading.files)
    }

    /// Step 2 compiles the settings, and compares them with those in force.
    fn validate(
        &mut self,
        kind: Kind,
        files: Files,
        Findings { report, .. }: &mut Findings,
    ) -> Result<Candidate, Report> {
        let running = self.live.running();
        let (files, restored_from) = if let Kind::Rollback(chosen) = kind {
            let (generation, files) = self.history().recall(chosen, &running, &self.source)?;
            (files, Some(generation))
        } else {
            self.had_main |= checks::has_main_file(&files, &self.source.dir);
            checks::nothing_has_vanished(&files, &running, &self.source.dir, self.had_main)?;
            (files, None)
        };
        let loaded = saltern_host::compile(files, &self.source.dir)?;

        report.warnings = loaded.warnings.clone();
        report.changes = loaded.changes_since(&running.loaded);
        let errors = needing_restart(&loaded, &report.changes);
        if !errors.is_empty() {
            return Err(Report { errors, ..Report::default() });
        }
        if report.changes.is_empty() && kind == Kind::Reload {
            report.changes = snapshot::renewed_user_keys(&loaded, &running.snapshot);
        }
        Ok(Candidate { loaded, restored_from })
    }

    /// Step 3 gets all that the generation needs, while the one in force serves on.
    fn prepare(
        &mut self,
        Candidate { loaded, restored_from }: &Candidate,
        findings: &mut Findings,
    ) -> Result<Prepared, Report> {
        let (listeners, host) = self.acquire(loaded, findings)?;
        let report = &mut findings.report;
        if let Some(generation) = restored_from {
            report.warnings.push(checks::rollback_warning(*generation, &loaded.config));
        }
        if loaded.config.saltern.watch {
            self.watch.start().map_err(|error| checks::watch_problem(loaded, &error))?;
        }
        let log = checks::open_log(loaded)?;

        let mut snapshot = snapshot::make(loaded, self.next_generation)?;
        if keeps_host(&report.changes) {
            snapshot.host_generation = self.live.running().snapshot.host_generation;
        }
        // Each worker compiles the snapshot now and holds it, so that its swap cannot fail.
        self.hub.offer(snapshot.clone()).map_err(stopping)?.map_err(|cause| {
            Problem::new(format!("the workers cannot take this generation: {cause}"))
        })?;

        // The generation is recorded before it serves, so that its number is never used again.
        report.generation = self.next_generation;
        if let Err(error) = self.history().write(loaded, &self.source.dir, report.history_entry()) {
            self.hub.withdraw_offer();
            return Err(Problem::new(format!("cannot record the generation: {error}")).into());
        }
        Ok(Prepared { listeners, host, log, snapshot })
    }

    /// Step 4 swaps the generation, and returns when every worker has confirmed it.
    fn commit(
        &mut self,
        Candidate { loaded, restored_from }: Candidate,
        Prepared { listeners, host, log, snapshot }: Prepared,
        changes: &[Change],
    ) -> Result<(), Problem> {
        self.next_generation += 1;
        log.switch_to();
        listeners.apply_backlog(&loaded.config);
        self.listeners = listeners.clone();
        process::adjust(self.live.running().config(), &loaded.config);

        let running = Arc::new(Running { loaded, snapshot, host, restored_from });
        let touches_pillar = changes.iter().any(Change::touches_pillar);
        match self.hub.commit(Commit { running, listeners, touches_pillar }).map_err(stopping)? {
            Confirmation::Served => Ok(()),
            Confirmation::NoWorkers => Err(Problem::new(
                "the new settings are in force, but every worker has died and none starts; \
                the log says why",
            )),
        }
    }

    /// Binds new ports, fetches new git remotes, and warms a plug-in host if one is called for.
    fn acquire(
        &self,
        loaded: &Loaded,
        Findings { report, .. }: &mut Findings,
    ) -> Result<(Listeners, Option<Arc<Host>>), Report> {
        let running = self.live.running();
        let listeners = self.listeners.for_config(loaded)?;
        self.git.remotes.prepare(loaded, running.config())?;
        report.warnings.extend(missing::warnings(loaded));
        let host = if keeps_host(&report.changes) {
            running.host.clone()
        } else {
            python::next_host(loaded, &running, &self.source.dir, &mut report.warnings)?
        };
        Ok((listeners, host))
    }

    /// A dry run takes the place of step 3. It leaves no trace but the mirror of a new remote.
    fn rehearse(&self, candidate: &Candidate, findings: &mut Findings) -> Result<(), Report> {
        let loaded = &candidate.loaded;
        self.acquire(loaded, findings)?;
        checks::could_open_log(loaded)?;
        snapshot::try_signatures(loaded)?;
        findings.rehearsed_settings = Some(msgpack::encode_map(&loaded.resolved).into());
        Ok(())
    }

    /// The settings are the same, but the files and lines that they come from may not be.
    fn keep_generation(&self, candidate: Candidate, findings: &mut Findings) {
        let Candidate { loaded, restored_from } = candidate;
        findings.report.warnings.extend(missing::warnings(&loaded));
        let running = self.live.running();
        let snapshot = running.snapshot.clone();
        let host = running.host.clone();
        self.live.swap(Arc::new(Running { loaded, snapshot, host, restored_from }));
    }

    fn history(&self) -> History {
        History::new(&self.live.running().config().cachedir)
    }
}

fn keeps_host(changes: &[Change]) -> bool {
    !changes.iter().any(concerns_host)
}

fn stopping(error: CommandError) -> Problem {
    Problem::new(error.to_string())
}
