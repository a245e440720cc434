//! The reloader thread. It does what the [`machine`] says, and may block on a disk to do it.

mod first;
mod history;
mod machine;
mod prepare;
mod reading;
mod report;
mod snapshot;
mod watch;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;
use std::{io, thread};

use crossbeam_channel::{Receiver, Sender, select};
use jiff::Timestamp;
use saltern_common::ipc::Generation;
use saltern_config::{Files, Loaded, Problem, Report};
use saltern_store::disk;
use tokio::sync::oneshot;

pub(crate) use first::{FirstReading, Seen, resume};
pub(crate) use history::History;
pub(crate) use machine::Order;
use machine::{Finding, Machine, Step};
use prepare::Prepared;
pub(crate) use prepare::needing_restart;
pub(crate) use reading::{Reading, sample_digest};
use watch::Watch;

use crate::control::protocol::{Outcome, ReloadReport};
use crate::hub::Input;
use crate::logging::Outputs;
use crate::net::Listeners;
use crate::remotes::missing;
use crate::shared::{Running, Shared};
use crate::signals::Signals;
use crate::upgrade::{self, Settings};
use crate::{bus, impact, premises, systemd};

const WAITING_ORDERS: usize = 64;
const STOPPING: &str = "the master is stopping";

/// Who wants a reload.
pub(crate) struct Asker {
    pub(crate) trigger: &'static str,
    pub(crate) user: Option<String>,
    pub(crate) reply: Option<oneshot::Sender<Arc<ReloadReport>>>,
}

pub(crate) struct Reloader {
    shared: Arc<Shared>,
    machine: Machine<Asker>,
    listeners: Listeners,
    watch: Watch,
    /// Where the files were found when they were last read.
    paths: Vec<PathBuf>,
    /// Whether there has been a file `master`. A site may keep everything in `master.d`.
    had_main: bool,
}

/// A configuration on its way through the steps.
struct Candidate {
    loaded: Loaded,
    restored_from: Option<Generation>,
}

impl Asker {
    fn nobody(trigger: &'static str) -> Self {
        Self { trigger, user: None, reply: None }
    }
}

impl Reloader {
    pub(crate) fn spawn(
        shared: &Arc<Shared>,
        signals: Signals,
        listeners: Listeners,
        seen: Seen,
    ) -> io::Result<Sender<(Order, Asker)>> {
        let mut machine = Machine::new(shared.running().generation(), seen.digest);
        if seen.looks_again {
            machine.ask(Order::Recheck, Asker::nobody("start"));
        }
        let mut reloader = Self {
            shared: Arc::clone(shared),
            machine,
            listeners,
            watch: Watch::new(),
            paths: seen.paths,
            had_main: seen.had_main,
        };
        if shared.running().config().saltern.watch {
            reloader
                .watch
                .start()
                .map_err(|error| io::Error::other(format!("`saltern.watch`: {error}")))?;
        }
        let (sender, orders) = crossbeam_channel::bounded(WAITING_ORDERS);
        thread::Builder::new()
            .name("reloader".into())
            .spawn(move || reloader.run(&signals, &orders))?;
        Ok(sender)
    }

    fn run(mut self, signals: &Signals, orders: &Receiver<(Order, Asker)>) {
        log::info!("serving generation {}", self.shared.running().generation());
        report::tell_systemd(&self.shared);
        loop {
            while let Some((order, askers)) = self.machine.begin() {
                self.carry_out(order, askers);
            }
            if self.shared.running().config().saltern.watch {
                self.watch.arm(&self.paths)
            } else {
                self.watch.stop()
            }
            select! {
                recv(signals.reload) -> _ => self.machine.ask(Order::Reload, Asker::nobody("signal")),
                recv(signals.reopen_log) -> _ => self.reopen_log(),
                recv(signals.upgrade) -> asker => asker.into_iter().for_each(|asker| self.upgrade(asker, signals)),
                recv(orders) -> order => match order {
                    Ok((order, asker)) => self.machine.ask(order, asker),
                    Err(_) => return,
                },
                recv(self.watch.hints) -> _ => self.watch.stir(Instant::now()),
                recv(self.watch.due().map_or_else(crossbeam_channel::never, crossbeam_channel::at)) -> _ => {
                    self.watch.rest();
                    self.machine.ask(Order::Recheck, Asker::nobody("watch"));
                }
            }
            orders
                .try_iter()
                .take(WAITING_ORDERS)
                .for_each(|(order, asker)| self.machine.ask(order, asker));
            signals
                .reload
                .try_iter()
                .take(1)
                .for_each(|()| self.machine.ask(Order::Reload, Asker::nobody("signal")));
        }
    }

    fn carry_out(&mut self, order: Order, askers: Vec<Asker>) {
        let is_asked_for =
            matches!(order, Order::Reload | Order::Rollback(_)) && !self.shared.is_stopping();
        if is_asked_for {
            systemd::reloading();
            self.reopen_log();
        }
        let asker =
            askers.iter().max_by_key(|asker| (asker.reply.is_some(), asker.trigger == "signal"));
        let mut report = ReloadReport::new(
            asker.map_or("", |asker| asker.trigger),
            asker.and_then(|asker| asker.user.clone()),
        );
        let Some(outcome) = self.take_steps(order, &mut report) else { return };

        (report.result, report.generation, report.time) =
            (outcome, self.shared.running().generation(), Timestamp::now());
        let report = Arc::new(report);
        if order != Order::DryRun {
            missing::note(&self.shared);
            report::announce(&self.shared, &report);
        }
        askers
            .into_iter()
            .filter_map(|asker| asker.reply)
            .for_each(|reply| _ = reply.send(Arc::clone(&report)));
        if outcome == Outcome::Applied {
            self.history()
                .settle(report.generation)
                .unwrap_or_else(|error| log::warn!("cannot tidy the history: {error}"));
        }
    }

    fn take_steps(&mut self, order: Order, report: &mut ReloadReport) -> Option<Outcome> {
        let (mut step, mut candidate) = self.load(order, report);
        let mut prepared = None;
        loop {
            step = match (step, candidate.take()) {
                (Step::Prepare(generation), Some(next)) => {
                    let result =
                        self.prepare(&next, generation, report).map(|done| prepared = done);
                    candidate = Some(next);
                    self.machine.prepared(
                        result.map_err(|rejection| report.errors.extend(rejection.errors)).is_ok(),
                    )
                }
                (Step::Commit, Some(next)) => {
                    let touches_minions = impact::may_touch_minions(&report.changes);
                    let failure = self.commit(next, prepared.take()?, touches_minions).err();
                    let succeeded = failure.is_none();
                    report.errors.extend(failure);
                    self.machine.committed(succeeded)
                }
                (
                    Step::Report(outcome @ Outcome::Unchanged),
                    Some(Candidate { loaded, restored_from }),
                ) => {
                    report.warnings.extend(missing::warnings(&loaded));
                    // The settings are the same, but the files and lines that they come from may not be.
                    self.shared.running.store(Arc::new(Running {
                        loaded,
                        snapshot: self.shared.running().snapshot.clone(),
                        host: self.shared.running().host.clone(),
                        restored_from,
                    }));
                    return Some(outcome);
                }
                (Step::Report(outcome), _) => return Some(outcome),
                _ => return None,
            };
        }
    }

    fn load(&mut self, order: Order, report: &mut ReloadReport) -> (Step, Option<Candidate>) {
        let (dir, overrides) = (&self.shared.config_dir, &self.shared.overrides);
        // The watcher comes back to a file that is being written. Nobody else does.
        let is_watching = order == Order::Recheck && self.shared.running().config().saltern.watch;
        let must_wait = !is_watching && !matches!(order, Order::Rollback(_));
        let reading = if must_wait {
            Reading::settled(dir, overrides)
        } else {
            Reading::take(dir, overrides)
        };
        self.paths = reading.paths();
        let is_unsettled = !reading.being_written.is_empty()
            || reading.unverified.iter().any(|path| self.watch.is_unclosed(path));
        let digest = reading.digest;
        if is_watching && is_unsettled {
            // The writer may close the file where we do not see it.
            self.watch.stir(Instant::now());
            return (self.machine.loaded(digest, Finding::Unsettled), None);
        }
        if self.machine.skips(digest) {
            // Compiling them may ask a secret store.
            return (Step::Skip, None);
        }
        let (finding, candidate) = match self.candidate(order, reading.files) {
            Ok(candidate) => {
                report.warnings = candidate.loaded.warnings.clone();
                report.changes = candidate.loaded.changes_since(&self.shared.running().loaded);
                report.errors = prepare::needing_restart(&candidate.loaded, &report.changes);
                if report.changes.is_empty() && order == Order::Reload {
                    report.changes = snapshot::renewed_user_keys(
                        &candidate.loaded,
                        &self.shared.running().snapshot,
                    );
                }
                let finding =
                    if report.changes.is_empty() { Finding::Same } else { Finding::Different };
                (if report.errors.is_empty() { finding } else { Finding::Invalid }, Some(candidate))
            }
            Err(rejection) => {
                (report.errors, report.warnings) = (rejection.errors, rejection.warnings);
                (Finding::Invalid, None)
            }
        };
        (self.machine.loaded(digest, finding), candidate)
    }

    fn candidate(&mut self, order: Order, files: Files) -> Result<Candidate, Report> {
        let running = self.shared.running();
        if let Order::Rollback(chosen) = order {
            // A second rollback goes further back, not forward again.
            let before = running.restored_from.unwrap_or(running.generation());
            let generation = chosen
                .or_else(|| {
                    self.history().previous(before, &running.loaded, &self.shared.overrides)
                })
                .ok_or_else(|| Problem::new("there is no earlier generation to go back to"))?;
            let loaded = saltern_host::compile(
                self.history().load(generation)?.with_overrides(&self.shared.overrides),
                &self.shared.config_dir,
            )?;
            return Ok(Candidate { loaded, restored_from: Some(generation) });
        }
        let main = self.shared.config_dir.join("master");
        if files.sources.iter().any(|source| source.path == main) {
            self.had_main = true;
        } else if files.errors.is_empty() && self.had_main {
            return Err(Problem::at(
                &main,
                None,
                "the file is gone; restore it, or create an empty one if that is meant",
            )
            .into());
        }
        if let Some(dir) = vanished_dir(&running.loaded.files, &files) {
            let remedy =
                "the directory is gone; restore it, or create an empty one if that is meant";
            return Err(Problem::at(dir, None, remedy).into());
        }
        Ok(Candidate {
            loaded: saltern_host::compile(files, &self.shared.config_dir)?,
            restored_from: None,
        })
    }

    /// Returns when every worker has the new generation.
    fn commit(
        &mut self,
        candidate: Candidate,
        prepared: Prepared,
        touches_minions: bool,
    ) -> Result<(), Problem> {
        let before = self.shared.running();
        let running = Arc::new(Running {
            loaded: candidate.loaded,
            snapshot: prepared.snapshot,
            host: prepared.host,
            restored_from: candidate.restored_from,
        });
        let config = running.config();
        prepared.log.switch_to();
        prepared.listeners.apply_backlog(config);
        self.listeners = prepared.listeners;
        premises::raise_descriptor_limit(config);
        let mut chores = bus::update_mode(config);
        if config.pidfile != before.config().pidfile {
            chores = chores.and(
                premises::write_pid_file(&config.pidfile)
                    .and_then(|()| disk::remove(&before.config().pidfile).map(drop)),
            );
        }
        chores.unwrap_or_else(|error| log::warn!("{error}"));

        let (confirmed, confirmation) = oneshot::channel();
        let commit = Input::Commit {
            running,
            listeners: self.listeners.clone(),
            confirmed,
            touches_minions,
        };
        let _ = self.shared.hub.blocking_send(commit);
        match confirmation.blocking_recv() {
            Ok(true) => Ok(()),
            Ok(false) => Err(Problem::new(
                "the new settings are in force, but every worker has died and none starts; the log says why",
            )),
            Err(_) => Err(Problem::new(STOPPING)),
        }
    }

    /// On this thread, so that no reload is under way.
    fn upgrade(&self, asker: upgrade::Asker, signals: &Signals) {
        let settings = Settings::of(&self.shared, self.machine.last_read(), self.had_main);
        upgrade::attempt(&self.shared, settings, &self.listeners, asker, signals);
    }

    fn reopen_log(&self) {
        prepare::open_log(&self.shared.running().loaded)
            .map_or_else(|problem| log::error!("{problem}"), Outputs::switch_to);
    }

    fn history(&self) -> History {
        History::new(&self.shared.running().config().cachedir)
    }
}

/// A directory that the running settings came from, that is still included, and that is not there.
fn vanished_dir<'a>(running: &'a Files, now: &Files) -> Option<&'a Path> {
    let is_included = |dir: &Path| now.patterns.iter().any(|pattern| pattern.parent() == Some(dir));
    let mut dirs = running.sources.iter().filter_map(|source| source.path.parent());
    dirs.find(|dir| is_included(dir) && !dir.is_dir())
}
