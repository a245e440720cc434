//! The reloader's thread. It waits for a signal, a command or an edit, and takes one at a time.

use std::path::PathBuf;
use std::time::{Duration, Instant};
use std::{io, thread};

use crossbeam_channel::{Receiver, select};
use saltern_common::msgpack;
use saltern_protocol::{Outcome, ReloadReport};

use super::queue::ReloadQueue;
use super::reading::sample_digest;
use super::request::ReloadRequester;
use super::{FilesSeen, Findings, ReloadHandle, ReloadKind, Reloader, Reporter, Trigger, checks};
use crate::format::v1;
use crate::sys::signals::Signals;
use crate::sys::systemd;
use crate::upgrade::{self, Plan, UpgradeOutcome, UpgradeRequest};

const MAX_WAITING_RELOADS: usize = 64;
/// How often a generation is tried again that a full disk has kept out of the history.
const RECORD_RETRY: Duration = Duration::from_secs(2);

pub(crate) struct ReloaderThread {
    reloader: Reloader,
    reporter: Reporter,
    signals: Signals,
    /// The path of the binary that an upgrade runs.
    binary: PathBuf,
    reloads: Receiver<(ReloadKind, ReloadRequester)>,
    upgrades: Receiver<UpgradeRequest>,
    queue: ReloadQueue<ReloadRequester>,
}

impl ReloaderThread {
    /// Starts the thread, whose first act is to tell systemd that the master is ready.
    pub(crate) fn spawn(
        mut reloader: Reloader,
        reporter: Reporter,
        signals: Signals,
        binary: PathBuf,
        seen: &FilesSeen,
    ) -> io::Result<ReloadHandle> {
        if reloader.live.running().config().saltern.watch {
            let started = reloader.watch.start();
            started.map_err(|error| io::Error::other(format!("`saltern.watch`: {error}")))?;
        }
        let mut queue = ReloadQueue::new();
        if seen.applies_later_edits {
            queue.push(ReloadKind::IfEdited, ReloadRequester::anonymous(Trigger::Start));
        }
        let (ask_reload, reloads) = crossbeam_channel::bounded(MAX_WAITING_RELOADS);
        let (ask_upgrade, upgrades) = crossbeam_channel::bounded(1);
        let own = Self { reloader, reporter, signals, binary, reloads, upgrades, queue };
        thread::Builder::new().name("reloader".into()).spawn(move || own.run())?;
        Ok(ReloadHandle { reloads: ask_reload, upgrades: ask_upgrade })
    }

    fn run(mut self) {
        log::info!("serving generation {}", self.reloader.live.running().generation());
        self.reporter.tell_systemd();
        loop {
            while let Some((kind, requesters)) = self.queue.pop() {
                self.reload(kind, requesters);
            }
            if self.wait().is_err() {
                return;
            }
            // Whatever else has come by now is served by the same reload.
            for (kind, requester) in self.reloads.try_iter().take(MAX_WAITING_RELOADS) {
                self.queue.push(kind, requester);
            }
            if self.signals.reload.try_recv().is_ok() {
                self.queue.push(ReloadKind::Reload, ReloadRequester::anonymous(Trigger::Signal));
            }
        }
    }

    /// Waits for one thing to happen. This fails once the API has gone, as the master exits.
    fn wait(&mut self) -> Result<(), crossbeam_channel::RecvError> {
        let Reloader { live, watch, paths, .. } = &mut self.reloader;
        if live.running().config().saltern.watch {
            watch.watch_paths(paths);
        } else {
            watch.stop();
        }
        let files_are_still =
            watch.read_time().map_or_else(crossbeam_channel::never, crossbeam_channel::at);
        let is_unrecorded = self.reloader.unrecorded.is_some();
        let retry = if is_unrecorded {
            crossbeam_channel::after(RECORD_RETRY)
        } else {
            crossbeam_channel::never()
        };
        select! {
            recv(self.signals.reload) -> _ => {
                self.queue.push(ReloadKind::Reload, ReloadRequester::anonymous(Trigger::Signal));
            }
            recv(self.reloads) -> request => {
                let (kind, requester) = request?;
                self.queue.push(kind, requester);
            }
            recv(self.reloader.watch.hints) -> _ => self.reloader.watch.note_hint(Instant::now()),
            recv(files_are_still) -> _ => {
                self.reloader.watch.clear_hints();
                self.queue.push(ReloadKind::IfEdited, ReloadRequester::anonymous(Trigger::Watch));
            }
            recv(retry) -> _ => self.record_late(),
            recv(self.signals.reopen_log) -> _ => self.reopen_log(),
            recv(self.signals.upgrade) -> _ => self.upgrade(None),
            recv(self.upgrades) -> request => self.upgrade(Some(request?)),
        }
        Ok(())
    }

    fn reload(&mut self, kind: ReloadKind, mut requesters: Vec<ReloadRequester>) {
        let is_asked_for =
            matches!(kind, ReloadKind::Reload | ReloadKind::Rollback(_) | ReloadKind::WithOthers);
        if is_asked_for && !self.signals.stop.is_cancelled() {
            systemd::reloading();
            self.reopen_log();
        }
        // The report names a command before a signal, and a signal before the watcher.
        let rank =
            |each: &&ReloadRequester| (each.reply.is_some(), each.trigger == Trigger::Signal);
        let Some(named) = requesters.iter().max_by_key(rank) else { return };
        let report = ReloadReport::new(named.trigger.name(), named.user.clone());
        let findings = Findings { report, rehearsed_settings: None };
        let ballot = requesters.iter_mut().find_map(|requester| requester.ballot.take());
        let Some(findings) = self.reloader.reload(kind, findings, ballot) else { return };

        if kind != ReloadKind::DryRun {
            self.reloader.git.note_missing_revisions();
            self.reporter.announce(&findings.report);
        }
        for reply in requesters.into_iter().filter_map(|requester| requester.reply) {
            let _ = reply.send(findings.clone());
        }
        if findings.report.result == Outcome::Applied && self.reloader.unrecorded.is_none() {
            self.tidy_history();
        }
    }

    fn record_late(&mut self) {
        let Reloader { live, source, unrecorded: Some(entry), .. } = &self.reloader else { return };
        if self.reloader.history().write(&live.running().loaded, &source.dir, entry.clone()).is_ok()
        {
            log::info!("generation {} is in the history now", entry.generation);
            self.reloader.unrecorded = None;
            self.tidy_history();
        }
    }

    fn tidy_history(&self) {
        let generation = self.reloader.live.running().generation();
        if let Err(error) = self.reloader.history().sync_and_prune(generation) {
            log::warn!("cannot tidy the history: {error}");
        }
    }

    /// An upgrade begins on this thread, so no reload is under way. This returns only on a refusal.
    fn upgrade(&self, request: Option<UpgradeRequest>) {
        // A signal and a command that have waited together are served by one upgrade.
        let _ = self.signals.upgrade.try_recv();
        let request = request.or_else(|| self.upgrades.try_recv().ok());
        let (connection, refusal) = match request {
            Some(request) => (request.connection, Some(request.refusal)),
            None => (None, None),
        };
        let settings = self.pack_settings();
        let error = match upgrade::try_binary(&self.binary, &settings, &self.signals.stop) {
            Err(error) => error,
            Ok(binary) => self.reloader.hub.upgrade(Plan {
                binary,
                settings,
                listeners: self.reloader.listeners.clone(),
                connection,
                reload_signals: self.signals.reload.clone(),
                upgrade_signals: self.signals.upgrade.clone(),
                upgrade_requests: self.upgrades.clone(),
            }),
        };

        let report = UpgradeOutcome::Refused(format!("{error:#}")).into_report();
        let event = upgrade::announce(&report);
        self.reporter.events.fire(event.tag, event.data);
        if let Some(refusal) = refusal {
            let _ = refusal.send(report);
        }
    }

    fn pack_settings(&self) -> v1::Settings {
        let Reloader { source, live, last_read, had_main, .. } = &self.reloader;
        let running = live.running();
        v1::Settings {
            config_dir: source.dir.clone(),
            generation: running.generation(),
            restored_from: running.restored_from,
            last_reload: ReloadReport::clone(&self.reporter.last_reload.get()),
            files_digest: last_read.digest(),
            sample_digest: Some(sample_digest()),
            had_main: *had_main,
            pinned: msgpack::encode_map(&running.loaded.pinned).into(),
            looked_up: msgpack::encode_map(&running.loaded.files.looked_up).into(),
            overrides: msgpack::encode_map(&source.overrides).into(),
        }
    }

    fn reopen_log(&self) {
        match checks::open_log(&self.reloader.live.running().loaded) {
            Ok(outputs) => outputs.switch_to(),
            Err(problem) => log::error!("{problem}"),
        }
    }
}
