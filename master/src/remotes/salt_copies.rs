//! Keeps Salt's own copies of the remotes at the mirrors' commits, so that runners see what minions see.

use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use saltern_common::{Map, lock};
use saltern_config::git::Remote;
use saltern_config::{Config, Loaded, Problem};
use saltern_host::git_copies;
use saltern_store::Result;
use saltern_store::git::{SaltCache, SaltCopy, SaltFetch};

use super::Tracked;
use crate::plugins;

/// After Salt has failed to make a copy. A library may be installed meanwhile.
const MAKE_AGAIN: Duration = Duration::from_secs(600);
/// After a copy could not be filled.
const FILL_AGAIN: Duration = Duration::from_secs(10);

/// Has Salt make its copies. That starts Python, so it is done only when it may change something.
#[derive(Default)]
pub(super) struct Maker {
    last: Mutex<Option<Attempt>>,
    /// The settings for which the copies were last checked, and unused ones removed.
    maintained: Mutex<Option<Map>>,
}

struct Attempt {
    at: Instant,
    settings: Map,
    /// The remotes that were left without a copy.
    missing: Vec<(&'static str, String)>,
    problems: Vec<Problem>,
}

/// Fills the copies of one mirror.
#[derive(Default)]
pub(super) struct Filler {
    turn: Mutex<()>,
    failure: Mutex<Option<(Instant, String)>>,
    /// Set if a request could not be marked as answered. It must not cause one fetch after another.
    cannot_answer: AtomicBool,
}

/// A runner's fetch of a copy, which asks for a fetch of the mirror.
pub(super) struct Request<'a> {
    pub(super) remote: &'a Remote,
    copy: SaltCopy,
    fetch: SaltFetch,
}

impl Maker {
    /// Makes the copies ready for these settings. Minions do not need them, so nothing here rejects a reload.
    pub(super) fn prepare(&self, loaded: &Loaded, mirrors: &[Tracked<'_>]) {
        self.make(loaded, false);
        for tracked in mirrors {
            tracked.fill();
        }
        // Settings such as `gitfs_base` change what Salt has listed, with no new commit.
        if !loaded.config.git.files.is_empty()
            && let Err(error) = gitfs_cache(&loaded.config).forget_lists()
        {
            log::warn!("`salt-run` may see old lists of files: {error}");
        }
    }

    /// `loaded` is the generation in force.
    pub(super) fn maintain(&self, loaded: &Loaded, mirrors: &[Tracked<'_>]) -> Result<()> {
        if mirrors.is_empty() {
            return Ok(());
        }
        let config = &loaded.config;
        let settings = git_copies::settings(loaded);
        let is_new = lock(&self.maintained).replace(settings.clone()) != Some(settings);
        // Salt empties copies that another version has made. That should not wait for a runner.
        self.make(loaded, is_new);
        for tracked in mirrors.iter().filter(|tracked| tracked.can_be_filled()) {
            tracked.fill();
        }
        if is_new && !config.git.files.is_empty() {
            let names: Vec<_> = config.git.files.iter().map(|remote| &*remote.salt_name).collect();
            gitfs_cache(config).retain(&names)?;
        }
        Ok(())
    }

    /// With `is_in_doubt`, Salt is asked even if no copy is missing, unless it has seen these settings.
    fn make(&self, loaded: &Loaded, is_in_doubt: bool) {
        let config = &loaded.config;
        if config.saltern.python.is_none() {
            return;
        }
        let mut last = lock(&self.last);
        let missing = remotes_without_copy(config);
        if missing.is_empty() && !is_in_doubt {
            return;
        }
        let settings = git_copies::settings(loaded);
        let would_repeat = |last: &Attempt| {
            let has_failed_lately = last.at.elapsed() < MAKE_AGAIN;
            last.settings == settings
                && missing.iter().all(|remote| has_failed_lately && last.missing.contains(remote))
        };
        if last.as_ref().is_some_and(would_repeat) {
            return;
        }
        let problems = git_copies::make(loaded, &plugins::hosts_dir(config));
        for problem in &problems {
            if last.as_ref().is_none_or(|last| !last.problems.contains(problem)) {
                log::warn!("{problem}");
            }
        }
        let missing = remotes_without_copy(config);
        *last = Some(Attempt { at: Instant::now(), settings, missing, problems });
    }
}

impl Filler {
    pub(super) fn error(&self) -> Option<String> {
        lock(&self.failure).as_ref().map(|(_, cause)| cause.clone())
    }
}

impl<'a> Tracked<'a> {
    pub(super) fn is_asked_for(&self) -> bool {
        !self.state.copies.cannot_answer.load(Ordering::Relaxed)
            && (self.mirror.open_demand().is_some() || !self.requests().is_empty())
    }

    pub(super) fn requests(&self) -> Vec<Request<'a>> {
        let mut requests = Vec::new();
        for &remote in &self.remotes {
            for copy in copies_of(self.config, remote).unwrap_or_default() {
                if let Some(fetch) = copy.unfollowed_fetch() {
                    requests.push(Request { remote, copy, fetch });
                }
            }
        }
        requests
    }

    /// Follows a fetch of the mirror. If that failed, a copy that a runner fetched goes back to what
    /// minions get.
    pub(super) fn answer(&self, requests: &[Request<'_>], is_demanded: bool) {
        let mut cannot_answer = is_demanded && self.mirror.close_demand().is_err();
        for Request { copy, fetch, .. } in requests {
            cannot_answer |= copy.mark_stale().and_then(|()| copy.mark_followed(fetch)).is_err();
        }
        self.state.copies.cannot_answer.store(cannot_answer, Ordering::Relaxed);
        self.fill();
    }

    /// Not while a runner's fetch has brought, or is bringing, commits that the mirror lacks.
    fn can_be_filled(&self) -> bool {
        let failed_at = lock(&self.state.copies.failure).as_ref().map(|(at, _)| *at);
        let copies = self.remotes.iter().flat_map(|remote| copies_of(self.config, remote));
        failed_at.is_none_or(|at| at.elapsed() >= FILL_AGAIN)
            && !self.is_asked_for()
            && !copies.flatten().any(|copy| copy.is_being_fetched())
    }

    fn fill(&self) {
        let filler = &self.state.copies;
        let _turn = lock(&filler.turn);
        let mut errors = Vec::new();
        for remote in &self.remotes {
            match copies_of(self.config, remote) {
                Ok(copies) => {
                    errors.extend(copies.iter().filter_map(|copy| copy.fill(&self.mirror).err()))
                }
                Err(error) => errors.push(error),
            }
        }
        let mut failure = lock(&filler.failure);
        if let Some(error) = errors.first().filter(|_| failure.is_none()) {
            log::error!(
                "runners see an old commit of {}, whose copy cannot be updated: {error}",
                self.name()
            );
        }
        *failure = errors.first().map(|error| (Instant::now(), error.to_string()));
    }
}

fn gitfs_cache(config: &Config) -> SaltCache {
    SaltCache::new(&config.cachedir, "gitfs")
}

fn copies_of(config: &Config, remote: &Remote) -> Result<Vec<SaltCopy>> {
    SaltCache::new(&config.cachedir, remote.role).copies(&remote.salt_name)
}

fn remotes_without_copy(config: &Config) -> Vec<(&'static str, String)> {
    let has_none =
        |remote: &&Remote| copies_of(config, remote).is_ok_and(|copies| copies.is_empty());
    config
        .git
        .all()
        .filter(has_none)
        .map(|remote| (remote.role, remote.salt_name.clone()))
        .collect()
}
