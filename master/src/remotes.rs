//! Keeps the git mirrors fetched, and remembers how that went.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Instant;

use jiff::Timestamp;
use saltern_common::lock;
use saltern_config::git::Remote;
use saltern_config::{Config, Loaded, Problem};
use saltern_store::git::Mirror;

use crate::control::protocol::RemoteStatus;
use crate::shared::Shared;

#[derive(Default)]
pub(crate) struct Remotes(Mutex<HashMap<PathBuf, Arc<Tracked>>>);

#[derive(Default)]
struct Tracked {
    /// Held for the length of a fetch.
    turn: Mutex<()>,
    record: Mutex<Record>,
}

#[derive(Clone, Default)]
struct Record {
    tried: Option<Instant>,
    fetched: Option<Timestamp>,
    error: Option<String>,
}

impl Remotes {
    /// Fetches the remotes that `running` lacks, so that their files never seem to be missing. One that
    /// is down passes only if it has content from before.
    pub(crate) fn prepare(&self, loaded: &Loaded, running: &Config) -> Result<(), Problem> {
        let config = &loaded.config;
        let is_empty = |remote: &Remote| {
            !Mirror::new(&config.cachedir, &remote.source)
                .and_then(|mirror| mirror.refs())
                .is_ok_and(|refs| refs.is_some())
        };
        let is_new = |remote: &&Remote| {
            is_empty(remote) || running.git.all().all(|known| known.name() != remote.name())
        };
        for remote in config.git.all().filter(is_new) {
            let setting = if config.git.files.iter().any(|known| std::ptr::eq(known, remote)) {
                "gitfs_remotes"
            } else {
                "ext_pillar"
            };
            let problem = |cause| {
                loaded.files.problem(
                    &[setting.into()],
                    format!("`{setting}`: cannot fetch {}: {cause}", remote.name()),
                )
            };
            self.fetch(config, remote)
                .or_else(|cause| if is_empty(remote) { Err(problem(cause)) } else { Ok(()) })?;
        }
        Ok(())
    }

    /// Returns when all have been tried.
    pub(crate) fn fetch_all(&self, config: &Config) {
        thread::scope(|scope| {
            config.git.all().for_each(|remote| {
                _ = thread::Builder::new().spawn_scoped(scope, || self.fetch(config, remote))
            })
        });
    }

    /// Each on a thread of its own, so that a remote that hangs delays no other.
    pub(crate) fn fetch_due(shared: &Arc<Shared>) -> std::io::Result<()> {
        let running = shared.running();
        for (index, remote) in running.config().git.all().enumerate() {
            let Ok((_, tracked)) = shared.remotes.track(running.config(), remote) else { continue };
            let mut record = lock(&tracked.record);
            if record.tried.is_none_or(|tried| tried.elapsed() >= remote.update_interval)
                && tracked.turn.try_lock().is_ok()
            {
                record.tried = Some(Instant::now());
                let (shared, running) = (Arc::clone(shared), Arc::clone(&running));
                let fetch = move || {
                    running
                        .config()
                        .git
                        .all()
                        .nth(index)
                        .map(|remote| shared.remotes.fetch(running.config(), remote))
                };
                thread::Builder::new().name("git".into()).spawn(fetch)?;
            }
        }
        Ok(())
    }

    pub(crate) fn status(&self, config: &Config) -> Vec<RemoteStatus> {
        let status = |remote: &Remote| {
            let Record { fetched, error, .. } = self
                .track(config, remote)
                .map(|(_, tracked)| lock(&tracked.record).clone())
                .unwrap_or_default();
            RemoteStatus { url: remote.name(), fetched, error }
        };
        config.git.all().map(status).collect()
    }

    fn fetch(&self, config: &Config, remote: &Remote) -> Result<(), String> {
        let (mirror, tracked) = self.track(config, remote)?;
        let _turn = lock(&tracked.turn);
        let result = mirror.fetch().map_err(|error| error.to_string());
        let before = lock(&tracked.record).clone();
        match &result {
            Ok(true) => log::info!("{} has new commits", remote.name()),
            Err(error) if before.error.is_none() => log::error!(
                "cannot fetch {}, so what was last fetched is served: {error}",
                remote.name()
            ),
            _ => {}
        }
        let fetched = if result.is_ok() { Some(Timestamp::now()) } else { before.fetched };
        *lock(&tracked.record) =
            Record { tried: Some(Instant::now()), fetched, error: result.clone().err() };
        result.map(drop)
    }

    fn track<'a>(
        &self,
        config: &Config,
        remote: &'a Remote,
    ) -> Result<(Mirror<'a>, Arc<Tracked>), String> {
        let mirror =
            Mirror::new(&config.cachedir, &remote.source).map_err(|error| error.to_string())?;
        let tracked = Arc::clone(lock(&self.0).entry(mirror.dir().into()).or_default());
        Ok((mirror, tracked))
    }
}
