//! Keeps the git mirrors fetched, and remembers how that went.

pub(crate) mod missing;
mod salt_copies;

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use jiff::Timestamp;
use saltern_common::{lock, map};
use saltern_config::git::Remote;
use saltern_config::{Config, Loaded, Problem};
use saltern_store::git::Mirror;

use crate::control::protocol::RemoteStatus;
use crate::hub::Input;
use crate::shared::{Running, Shared};

/// The pause between tries to replace a mirror that is gone.
const REPLACE_AGAIN: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Remotes {
    mirrors: Mutex<HashMap<PathBuf, Arc<MirrorState>>>,
    /// For each `update_interval`, when its remotes were last fetched together.
    rounds: Mutex<HashMap<Duration, Instant>>,
    copies: salt_copies::Maker,
    missing: missing::Known,
}

#[derive(Default)]
struct MirrorState {
    /// Held for the length of a fetch.
    turn: Mutex<()>,
    record: Mutex<Record>,
    /// Whether it has changed since the last event.
    has_news: AtomicBool,
    copies: salt_copies::Filler,
}

#[derive(Clone, Default)]
struct Record {
    tried: Option<Instant>,
    fetched: Option<Timestamp>,
    error: Option<String>,
    has_no_mirror: bool,
}

/// One mirror, and the remotes that share it.
struct Tracked<'a> {
    config: &'a Config,
    mirror: Mirror<'a>,
    /// Never empty.
    remotes: Vec<&'a Remote>,
    state: Arc<MirrorState>,
}

impl Remotes {
    /// Fetches the remotes that `running` lacks, so that their files never seem to be missing. One that
    /// is down passes only if it has content from before.
    pub(crate) fn prepare(&self, loaded: &Loaded, running: &Config) -> Result<(), Problem> {
        let mirrors =
            self.track(&loaded.config).map_err(|error| Problem::new(error.to_string()))?;
        for tracked in &mirrors {
            let remote = tracked.remotes[0];
            let is_empty = || !tracked.mirror.refs().is_ok_and(|refs| refs.is_some());
            let is_new = running.git.all().all(|known| known.name() != remote.name());
            if (is_new || is_empty())
                && let Err(cause) = tracked.fetch()
                && is_empty()
            {
                let setting = remote.setting();
                let message = format!("`{setting}`: cannot fetch {}: {cause}", remote.name());
                return Err(loaded.files.problem(&[setting.into()], message));
            }
        }
        self.copies.prepare(loaded, &mirrors);
        Ok(())
    }

    /// Returns when all have been tried.
    pub(crate) fn fetch_all(shared: &Shared, running: &Running) -> Vec<RemoteStatus> {
        let mirrors = shared.remotes.track(running.config()).unwrap_or_default();
        // One fetch that is under way may have begun before the push, so each waits for its turn.
        fetch_together(&mirrors);
        shared.remotes.copies.prepare(&running.loaded, &mirrors);
        announce(shared, &mirrors, |_| true);
        missing::note(shared);
        shared.remotes.status(running.config())
    }

    /// Starts the fetches that are due, that a worker or one of Salt's runners has asked for, or that
    /// replace a mirror.
    pub(crate) fn fetch_due(shared: &Arc<Shared>) -> anyhow::Result<()> {
        let running = shared.running();
        for (index, tracked) in shared.remotes.track(running.config())?.iter().enumerate() {
            if tracked.is_idle() && (tracked.is_asked_for() || tracked.needs_replacing()) {
                in_background(shared, &running, move |_, mirrors| {
                    let _ = mirrors[index].fetch();
                })?;
            }
        }
        for (interval, is_first) in shared.remotes.begin_rounds(running.config()) {
            in_background(shared, &running, move |shared, mirrors| {
                let is_in_round = |remote: &Remote| remote.update_interval == interval;
                let is_due = |tracked: &&Tracked<'_>| {
                    // A start or a reload may have fetched it a moment ago.
                    let is_fresh = is_first && tracked.was_tried_within(interval / 2);
                    tracked.remotes.iter().copied().any(is_in_round)
                        && tracked.is_idle()
                        && !is_fresh
                };
                fetch_together(mirrors.iter().filter(is_due));
                announce(shared, mirrors, is_in_round);
            })?;
        }
        Ok(())
    }

    /// Mends Salt's own copies of the remotes, which `fileserver.clear_cache` or a new Salt may remove.
    pub(crate) fn keep_copies(shared: &Arc<Shared>) -> anyhow::Result<()> {
        let running = shared.running();
        let mirrors = shared.remotes.track(running.config())?;
        Ok(shared.remotes.copies.maintain(&running.loaded, &mirrors)?)
    }

    pub(crate) fn status(&self, config: &Config) -> Vec<RemoteStatus> {
        let status = |remote: &Remote| {
            let mirror = Mirror::new(&config.cachedir, &remote.source);
            let state = mirror.map(|mirror| self.state_of(&mirror)).unwrap_or_default();
            let Record { fetched, error, has_no_mirror, .. } = lock(&state.record).clone();
            RemoteStatus {
                url: remote.name(),
                fetched,
                error,
                copy_error: state.copies.error(),
                missing_refs: self.missing.of(remote),
                mirror_missing: has_no_mirror,
            }
        };
        config.git.all().map(status).collect()
    }

    /// The intervals that have passed, and for each whether this is its first round.
    fn begin_rounds(&self, config: &Config) -> Vec<(Duration, bool)> {
        let intervals: BTreeSet<_> =
            config.git.all().map(|remote| remote.update_interval).collect();
        let mut rounds = lock(&self.rounds);
        rounds.retain(|interval, _| intervals.contains(interval));
        let mut due = Vec::new();
        for interval in intervals {
            if rounds.get(&interval).is_none_or(|began| began.elapsed() >= interval) {
                let is_first = rounds.insert(interval, Instant::now()).is_none();
                due.push((interval, is_first));
            }
        }
        due
    }

    fn track<'a>(&self, config: &'a Config) -> saltern_store::Result<Vec<Tracked<'a>>> {
        let mut all: Vec<Tracked<'_>> = Vec::new();
        for remote in config.git.all() {
            let mirror = Mirror::new(&config.cachedir, &remote.source)?;
            match all.iter_mut().find(|tracked| tracked.mirror.dir() == mirror.dir()) {
                Some(tracked) => tracked.remotes.push(remote),
                None => {
                    let state = self.state_of(&mirror);
                    all.push(Tracked { config, mirror, remotes: vec![remote], state });
                }
            }
        }
        Ok(all)
    }

    fn state_of(&self, mirror: &Mirror<'_>) -> Arc<MirrorState> {
        Arc::clone(lock(&self.mirrors).entry(mirror.dir().into()).or_default())
    }
}

impl Tracked<'_> {
    fn name(&self) -> String {
        self.remotes[0].name()
    }

    fn is_idle(&self) -> bool {
        self.state.turn.try_lock().is_ok()
    }

    fn was_tried_within(&self, time: Duration) -> bool {
        lock(&self.state.record).tried.is_some_and(|tried| tried.elapsed() < time)
    }

    fn needs_replacing(&self) -> bool {
        let has_failed = lock(&self.state.record).has_no_mirror;
        self.mirror.is_absent() && !(has_failed && self.was_tried_within(REPLACE_AGAIN))
    }

    /// Keeps `status` true for as long as the fetch that follows takes.
    fn note_absence(&self) {
        let is_absent = self.mirror.is_absent();
        let mut record = lock(&self.state.record);
        if is_absent && !record.has_no_mirror && record.tried.is_some() {
            log::error!("the mirror of {} is gone, so it is fetched again", self.name());
        }
        record.has_no_mirror = is_absent;
    }

    fn fetch(&self) -> Result<(), String> {
        let _turn = lock(&self.state.turn);
        self.note_absence();
        let requests = self.requests();
        let is_demanded = self.mirror.open_demand().is_some();
        let result = self.mirror.fetch().map_err(|error| error.to_string());
        let before = lock(&self.state.record).clone();
        match &result {
            Ok(true) => {
                log::info!("{} has new commits", self.name());
                // The runner that fetched gitfs has fired its own event.
                let is_announced = requests.iter().any(|request| request.remote.serves_files());
                self.state.has_news.fetch_or(!is_announced, Ordering::Relaxed);
            }
            Err(error) if before.error.is_none() => {
                let served =
                    if before.has_no_mirror { "nothing of it" } else { "what was last fetched" };
                log::error!("cannot fetch {}, so {served} is served: {error}", self.name());
            }
            _ => {}
        }
        let fetched = if result.is_ok() { Some(Timestamp::now()) } else { before.fetched };
        let has_no_mirror = self.mirror.is_absent();
        *lock(&self.state.record) = Record {
            tried: Some(Instant::now()),
            fetched,
            error: result.clone().err(),
            has_no_mirror,
        };
        self.answer(&requests, is_demanded);
        result.map(drop)
    }
}

/// Each on a thread of its own, so that a remote that hangs delays no other.
fn fetch_together<'a>(mirrors: impl IntoIterator<Item = &'a Tracked<'a>>) {
    thread::scope(|scope| {
        for tracked in mirrors {
            let thread = thread::Builder::new().name("git".into());
            if thread.spawn_scoped(scope, || tracked.fetch()).is_err() {
                let _ = tracked.fetch();
            }
        }
    });
}

fn in_background(
    shared: &Arc<Shared>,
    running: &Arc<Running>,
    work: impl FnOnce(&Shared, &[Tracked<'_>]) + Send + 'static,
) -> io::Result<()> {
    let shared = Arc::clone(shared);
    let running = Arc::clone(running);
    thread::Builder::new().name("git".into()).spawn(move || {
        if let Ok(mirrors) = shared.remotes.track(running.config()) {
            work(&shared, &mirrors);
            missing::note(&shared);
        }
    })?;
    Ok(())
}

/// Fires Salt's event for an update of the chosen remotes, if any of them serves files.
fn announce(shared: &Shared, mirrors: &[Tracked<'_>], is_chosen: impl Fn(&Remote) -> bool) {
    let counts = |remote: &&Remote| remote.serves_files() && is_chosen(remote);
    let news: Vec<bool> = mirrors
        .iter()
        .filter(|tracked| tracked.remotes.iter().any(counts))
        .map(|tracked| tracked.state.has_news.swap(false, Ordering::Relaxed))
        .collect();
    if !news.is_empty() && shared.running().config().fileserver_events {
        let data = map! { "changed" => news.contains(&true), "backend" => "gitfs" };
        let _ = shared.hub.blocking_send(Input::Fire("salt/fileserver/gitfs/update".into(), data));
    }
}
