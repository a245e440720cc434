//! Gathers the answer to `status` from every part.

use saltern_config::{Files, Loaded, Problem};
use saltern_protocol::WorkerState;
use saltern_protocol::{Health, ReloadReport, Status};
use saltern_store::KeyStore;

use super::handlers::{Handlers, Result, run_blocking};
use crate::reload::needing_restart;
use crate::shared::CommandError;
use crate::sys::dirs::is_full;

impl Handlers {
    pub(super) async fn status(&self) -> Result<Status> {
        let on_disk = self.compile_files().await;
        let hub = self.hub.status().await?;
        let running = self.live.running();
        let (changes, file_errors) = match on_disk {
            Ok(loaded) => {
                let changes = loaded.changes_since(&running.loaded);
                let errors = needing_restart(&loaded, &changes);
                (changes, errors)
            }
            Err(errors) => (Vec::new(), errors),
        };
        let store = self.store.clone();
        let cachedir = running.config().cachedir.clone();
        let look = move || (store.set_aside(), is_full(&cachedir));
        let (set_aside, cache_full) =
            run_blocking(&self.threads.cache, look).await.unwrap_or_default();
        let mut status = Status {
            problems: Vec::new(),
            pid: std::process::id(),
            release: env!("CARGO_PKG_VERSION").into(),
            generation: running.generation(),
            restored_from: running.restored_from,
            files_differ: !changes.is_empty() || !file_errors.is_empty(),
            pending_changes: changes.into_iter().map(|change| change.path).collect(),
            file_errors,
            last_reload: ReloadReport::clone(&self.last_reload.get()),
            workers: hub.workers,
            crash_loop: hub.crash_loop,
            reaction_loop: hub.reaction_loop,
            remotes: self.git.remotes.status(running.config()),
            python: self.python.status(&running),
            storage_error: hub.storage_error,
            cache_full,
            keys_error: self.keys_error().await,
            set_aside,
            dry_run: self.dry_run.borrow().upgrade().map(|progress| progress.get()),
            events_dropped: self.metrics.dropped("event").get(),
            minions_connected: hub.minions_connected,
            event_readers: hub.event_readers,
            requests_in_flight: hub.requests_in_flight,
            queued: hub.queued,
            cluster: self.cluster.as_ref().map(|cluster| cluster.status()),
        };
        status.problems = self.problems(&status).await;
        Ok(status)
    }

    pub(super) async fn health(&self) -> Result<Health> {
        let problems = self.status().await?.problems;
        Ok(Health { ok: problems.is_empty(), problems })
    }

    pub(super) async fn fitness(&self) -> Result<()> {
        let workers = self.hub.status().await?.workers;
        let is_serving = workers.iter().any(|worker| worker.state == WorkerState::Serving);
        let unfitness = self.cluster.as_ref().and_then(|cluster| cluster.unfitness());
        match unfitness.or((!is_serving).then_some("no worker is serving")) {
            Some(cause) => Err(CommandError::Refused(cause.into())),
            None => Ok(()),
        }
    }

    /// Compiles the files as they are now, with the `sdb://` values that are in use.
    async fn compile_files(&self) -> std::result::Result<Loaded, Vec<Problem>> {
        let source = self.source.clone();
        let live = self.live.clone();
        let compile = move || {
            let mut files = Files::read(&source.dir).with_overrides(&source.overrides);
            files.looked_up = live.running().loaded.files.looked_up.clone();
            saltern_host::compile(files, &source.dir)
        };
        match run_blocking(&self.threads.config_files, compile).await {
            Ok(compiled) => compiled.map_err(|rejection| rejection.errors),
            Err(error) => Err(vec![Problem::new(error.to_string())]),
        }
    }

    /// Says why the accepted keys cannot be read, if they cannot.
    async fn keys_error(&self) -> Option<String> {
        let pki_dir = self.live.running().config().pki_dir.clone();
        let look = move || KeyStore::new(&pki_dir).accepted_dir().err();
        let error = run_blocking(&self.threads.config_files, look).await.ok()??;
        Some(error.to_string())
    }
}
