//! Keeps the git mirrors fetched, and remembers how that went.

mod fetcher;
pub(crate) mod missing;
mod salt_copies;

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use jiff::Timestamp;
use saltern_common::lock;
use saltern_config::git::Remote;
use saltern_config::{Config, Loaded, Problem};
use saltern_protocol::RemoteStatus;
use saltern_store::git::Mirror;

pub(crate) use fetcher::Fetcher;

/// The pause between tries to replace a mirror that is gone.
const REPLACE_AGAIN: Duration = Duration::from_secs(10);

/// What is known of the mirrors. The [`Fetcher`] keeps them up to date.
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
    /// This is held for the length of a fetch.
    fetching: Mutex<()>,
    last_fetch: Mutex<LastFetch>,
    /// Whether it has changed since the last event.
    has_news: AtomicBool,
    copies: salt_copies::Filler,
}

#[derive(Clone, Default)]
struct LastFetch {
    tried: Option<Instant>,
    fetched: Option<Timestamp>,
    error: Option<String>,
    has_no_mirror: bool,
}

/// One mirror, and the remotes that share it.
struct Tracked<'a> {
    config: &'a Config,
    mirror: Mirror<'a>,
    /// There is always at least one.
    remotes: Vec<&'a Remote>,
    state: Arc<MirrorState>,
}

impl Remotes {
    /// Fetches the remotes that `running` lacks, so that their files never seem to be missing.
    /// A remote that is down is an error, unless its mirror has content from before.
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

    pub(crate) fn status(&self, config: &Config) -> Vec<RemoteStatus> {
        let status = |remote: &Remote| {
            let mirror = Mirror::new(&config.cachedir, &remote.source);
            let state = mirror.map(|mirror| self.state_of(&mirror)).unwrap_or_default();
            let LastFetch { fetched, error, has_no_mirror, .. } = lock(&state.last_fetch).clone();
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
        self.state.fetching.try_lock().is_ok()
    }

    fn was_tried_within(&self, time: Duration) -> bool {
        lock(&self.state.last_fetch).tried.is_some_and(|tried| tried.elapsed() < time)
    }

    fn needs_replacing(&self) -> bool {
        let has_failed = lock(&self.state.last_fetch).has_no_mirror;
        self.mirror.is_absent() && !(has_failed && self.was_tried_within(REPLACE_AGAIN))
    }

    /// Keeps `status` true for as long as the fetch that follows takes.
    fn note_absence(&self) {
        let is_absent = self.mirror.is_absent();
        let mut last_fetch = lock(&self.state.last_fetch);
        if is_absent && !last_fetch.has_no_mirror && last_fetch.tried.is_some() {
            log::error!("the mirror of {} is gone, so it is fetched again", self.name());
        }
        last_fetch.has_no_mirror = is_absent;
    }

    fn fetch(&self) -> Result<(), String> {
        let _fetching = lock(&self.state.fetching);
        self.note_absence();
        let requests = self.requests();
        let is_demanded = self.mirror.open_demand().is_some();
        let result = self.mirror.fetch().map_err(|error| error.to_string());
        let before = lock(&self.state.last_fetch).clone();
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
        *lock(&self.state.last_fetch) = LastFetch {
            tried: Some(Instant::now()),
            fetched,
            error: result.clone().err(),
            has_no_mirror,
        };
        self.answer(&requests, is_demanded);
        result.map(drop)
    }
}
