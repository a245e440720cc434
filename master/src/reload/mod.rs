//! A reload: load, validate, prepare, commit.
//!
//! The first three steps change nothing that serves a request, so a failure in any of them leaves
//! the running generation as it was. The last step only swaps what was prepared. It closes no
//! connection and holds up no request, and fails only if no worker is left or the master stops.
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
#[cfg(test)]
mod tests;
mod thread;
mod watch;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use jiff::Timestamp;
use openssl::ssl::SslAcceptor;
use saltern_common::ipc::{Generation, Snapshot};
use saltern_common::msgpack;
use saltern_config::diff::Change;
use saltern_config::plugins::concerns_host;
use saltern_config::{Files, Loaded, Problem, Report as Rejection};
use saltern_host::Host;
use saltern_protocol::{HistoryEntry, Outcome};

pub(crate) use checks::needing_restart;
pub(crate) use first::{FilesSeen, FirstGeneration, FirstReading, resume};
pub(crate) use history::History;
use queue::LastRead;
use reading::Reading;
pub(crate) use report::{LastReload, Reporter};
pub(crate) use request::{Ballot, Findings, ReloadHandle, ReloadKind, Trigger};
pub(crate) use thread::ReloaderThread;
use watch::Watch;

use crate::git::{Fetcher, missing};
use crate::hub::{Commit, Confirmation, HubHandle};
use crate::net::Listeners;
use crate::python;
use crate::shared::{CommandError, ConfigSource, LiveConfig, Running, tls};
use crate::sys::logging::Outputs;

/// Why a master whose own files are fine rejects a reload of its whole cluster.
pub(crate) const OUTVOTED: &str = "the reload was called off, because not every master could do it";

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
    /// The record of the generation in force, if a full disk has kept it out of the history.
    unrecorded: Option<HistoryEntry>,
}

/// A configuration that is valid, and not in force yet.
struct Candidate {
    loaded: Loaded,
    tls: Option<SslAcceptor>,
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
    /// Carries out one reload, and fills in its report.
    ///
    /// Returns `None` if nobody asked for this reload and the files have nothing new.
    fn reload(
        &mut self,
        kind: ReloadKind,
        mut findings: Findings,
        ballot: Option<Ballot>,
    ) -> Option<Findings> {
        let files = self.load(kind)?;
        findings.report.result = match self.apply(kind, files, &mut findings, ballot) {
            Ok(outcome) => outcome,
            Err(Rejection { errors, warnings }) => {
                findings.report.errors.extend(errors);
                findings.report.warnings.extend(warnings);
                Outcome::Rejected
            }
        };
        findings.report.generation = self.live.running().generation();
        findings.report.time = Timestamp::now();
        Some(findings)
    }

    fn apply(
        &mut self,
        kind: ReloadKind,
        files: Files,
        findings: &mut Findings,
        ballot: Option<Ballot>,
    ) -> Result<Outcome, Rejection> {
        let candidate = self.validate(kind, files, findings)?;
        if kind == ReloadKind::DryRun {
            self.rehearse(&candidate, findings)?;
            return Ok(Outcome::Valid);
        }
        if findings.report.changes.is_empty() {
            self.keep_generation(candidate, findings);
            return Ok(Outcome::Unchanged);
        }
        let prepared = self.prepare(&candidate, findings, ballot)?;
        self.commit(candidate, prepared, &findings.report.changes)?;
        Ok(Outcome::Applied)
    }

    /// Step 1 reads each file once. Workers never read the files, so all see the same bytes.
    ///
    /// A rollback reads them too, so that the watcher does not take them for an edit and undo it.
    fn load(&mut self, kind: ReloadKind) -> Option<Files> {
        let ConfigSource { dir, overrides } = &self.source;
        // Half a file can be valid, so a file that is being written is never used. The watcher
        // comes back to it later, and any other reload gives the writer a moment to finish.
        let is_watching =
            kind == ReloadKind::IfEdited && self.live.running().config().saltern.watch;
        let reading = if is_watching || matches!(kind, ReloadKind::Rollback(_)) {
            Reading::read(dir, overrides)
        } else {
            Reading::read_when_closed(dir, overrides)
        };
        self.paths = reading.paths();

        let is_being_written = !reading.being_written.is_empty()
            || reading.unverified.iter().any(|path| self.watch.is_unclosed(path));
        if is_watching && is_being_written {
            // The writer may close the file where no event shows it.
            self.watch.note_hint(Instant::now());
            return None;
        }
        self.last_read.note_and_decide(kind, reading.digest).then_some(reading.files)
    }

    /// Step 2 compiles the settings, and compares them with those in force.
    fn validate(
        &mut self,
        kind: ReloadKind,
        files: Files,
        Findings { report, .. }: &mut Findings,
    ) -> Result<Candidate, Rejection> {
        let running = self.live.running();
        let (files, restored_from) = if let ReloadKind::Rollback(chosen) = kind {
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
            return Err(Rejection { errors, ..Rejection::default() });
        }
        checks::could_reach_etcd(&loaded, &report.changes)?;
        if report.changes.is_empty() && matches!(kind, ReloadKind::Reload | ReloadKind::WithOthers)
        {
            report.changes = snapshot::renewed_user_keys(&loaded, &running.snapshot);
        }
        Ok(Candidate { tls: tls::load(&loaded)?, loaded, restored_from })
    }

    /// Ends a reload that changes nothing. The files and lines of the settings may still be new.
    fn keep_generation(&self, candidate: Candidate, findings: &mut Findings) {
        let Candidate { loaded, tls, restored_from } = candidate;
        findings.report.warnings.extend(missing::warnings(&loaded));
        let running = self.live.running();
        let snapshot = running.snapshot.clone();
        let host = running.host.clone();
        self.live.swap(Arc::new(Running { loaded, snapshot, host, tls, restored_from }));
    }

    /// A dry run takes the place of step 3. It leaves no trace but the mirror of a new remote.
    fn rehearse(&self, candidate: &Candidate, findings: &mut Findings) -> Result<(), Rejection> {
        let loaded = &candidate.loaded;
        self.acquire(loaded, findings)?;
        checks::could_open_log(loaded)?;
        snapshot::try_signatures(loaded)?;
        findings.rehearsed_settings =
            Some(msgpack::encode_map(&loaded.resolved_in(&self.source.dir)).into());
        Ok(())
    }

    /// Step 3 gets all that the generation needs, while the one in force serves on.
    fn prepare(
        &mut self,
        Candidate { loaded, restored_from, .. }: &Candidate,
        findings: &mut Findings,
        ballot: Option<Ballot>,
    ) -> Result<Prepared, Rejection> {
        let (listeners, host) = self.acquire(loaded, findings)?;
        let report = &mut findings.report;
        if let Some(generation) = restored_from {
            report.warnings.push(checks::rollback_warning(*generation, &loaded.config));
        }
        if loaded.config.saltern.watch {
            self.watch.start().map_err(|error| checks::watch_problem(loaded, &error))?;
        }
        let log = checks::open_log(loaded)?;

        let mut snapshot = snapshot::make(loaded, &self.source.dir, self.next_generation)?;
        if keeps_host(&report.changes) {
            snapshot.host_generation = self.live.running().snapshot.host_generation;
        }
        // Each worker compiles the snapshot now and holds it, so that its swap cannot fail.
        self.hub.offer(snapshot.clone()).map_err(as_problem)?;

        if ballot.is_some_and(|ballot| !ballot.cast(report)) {
            self.hub.withdraw_offer();
            return Err(Problem::new(OUTVOTED).into());
        }

        // The generation is recorded before it serves, so that its number is never used again.
        report.generation = self.next_generation;
        match self.history().write_unless_full(loaded, &self.source.dir, report) {
            Ok(unrecorded) => self.unrecorded = unrecorded,
            Err(error) => {
                self.hub.withdraw_offer();
                return Err(Problem::new(format!("cannot record the generation: {error}")).into());
            }
        }
        Ok(Prepared { listeners, host, log, snapshot })
    }

    /// Binds new ports, fetches new git remotes, and warms a plug-in host if one is called for.
    fn acquire(
        &self,
        loaded: &Loaded,
        Findings { report, .. }: &mut Findings,
    ) -> Result<(Listeners, Option<Arc<Host>>), Rejection> {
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

    /// Step 4 swaps the generation, and returns when every worker has confirmed it.
    fn commit(
        &mut self,
        Candidate { loaded, tls, restored_from }: Candidate,
        Prepared { listeners, host, log, snapshot }: Prepared,
        changes: &[Change],
    ) -> Result<(), Problem> {
        self.next_generation += 1;
        log.switch_to();
        listeners.apply_backlog(&loaded.config);
        self.listeners = listeners.clone();
        process::adjust(self.live.running().config(), &loaded.config);

        let running = Arc::new(Running { loaded, snapshot, host, tls, restored_from });
        let touches_pillar = changes.iter().any(Change::touches_pillar);
        match self.hub.commit(Commit { running, listeners, touches_pillar }).map_err(as_problem)? {
            Confirmation::Served => Ok(()),
            Confirmation::NoWorkers => Err(Problem::new(
                "the new settings are in force, but every worker has died and none starts; \
                the log says why",
            )),
        }
    }

    fn history(&self) -> History {
        History::new(&self.live.running().config().cachedir)
    }
}

fn keeps_host(changes: &[Change]) -> bool {
    !changes.iter().any(concerns_host)
}

fn as_problem(error: CommandError) -> Problem {
    Problem::new(error.to_string())
}
