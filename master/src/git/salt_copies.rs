//! Keeps Salt's own copies of the remotes at the mirrors' commits, so that runners see what minions
//! see. Salt *makes* each copy, and the master *fills* it with the commits of its mirror.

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
use crate::sys::dirs::hosts_dir;

/// The wait after Salt has failed to make a copy. A missing library may be installed meanwhile.
const MAKE_RETRY: Duration = Duration::from_secs(600);
/// The wait after a copy could not be filled.
const FILL_RETRY: Duration = Duration::from_secs(10);

/// Has Salt make its copies. That starts Python, so it is done only if it may change something.
#[derive(Default)]
pub(super) struct Maker {
    last: Mutex<Option<Attempt>>,
    /// The settings for which the copies were last checked, and unused ones removed.
    maintained: Mutex<Option<Map>>,
}

/// When Salt is asked to make its copies.
#[derive(Clone, Copy, PartialEq, Eq)]
enum AskSalt {
    IfCopyIsMissing,
    /// Salt is also asked if it has not seen these settings.
    IfCopyIsMissingOrUnchecked,
}

/// One run of Salt that was to make the copies.
struct Attempt {
    at: Instant,
    settings: Map,
    /// The role and the name of each remote that was left without a copy.
    missing: Vec<(&'static str, String)>,
    problems: Vec<Problem>,
}

/// Fills the copies of one mirror.
#[derive(Default)]
pub(super) struct Filler {
    /// This lock lets only one thread fill the copies at a time.
    fill_lock: Mutex<()>,
    /// When and why the last fill failed, if it did.
    failure: Mutex<Option<(Instant, String)>>,
    /// Whether a request could not be marked as answered. Requests are then ignored, because that
    /// one would cause one fetch after another.
    cannot_answer: AtomicBool,
}

/// A runner's fetch of a copy, which asks for a fetch of the mirror.
pub(super) struct Request<'a> {
    pub(super) remote: &'a Remote,
    copy: SaltCopy,
    fetch: SaltFetch,
}

impl Maker {
    /// Makes the copies ready for these settings. Minions do not need the copies, so nothing here
    /// rejects a reload.
    pub(super) fn prepare(&self, loaded: &Loaded, mirrors: &[Tracked<'_>]) {
        self.make(loaded, AskSalt::IfCopyIsMissing);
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

    /// Makes, fills and removes copies as `loaded`, the generation in force, calls for.
    pub(super) fn maintain(&self, loaded: &Loaded, mirrors: &[Tracked<'_>]) -> Result<()> {
        if mirrors.is_empty() {
            return Ok(());
        }
        let config = &loaded.config;
        let settings = git_copies::settings(loaded);
        let is_new = lock(&self.maintained).replace(settings.clone()) != Some(settings);

        // Salt empties copies that another version has made. That should not wait for a runner.
        let when =
            if is_new { AskSalt::IfCopyIsMissingOrUnchecked } else { AskSalt::IfCopyIsMissing };
        self.make(loaded, when);
        for tracked in mirrors.iter().filter(|tracked| tracked.can_be_filled()) {
            tracked.fill();
        }

        if is_new && !config.git.files.is_empty() {
            let names: Vec<_> = config.git.files.iter().map(|remote| &*remote.salt_name).collect();
            gitfs_cache(config).retain(&names)?;
        }
        Ok(())
    }

    fn make(&self, loaded: &Loaded, when: AskSalt) {
        let config = &loaded.config;
        if config.saltern.python.is_none() {
            return;
        }
        let mut last = lock(&self.last);
        let missing = remotes_without_copy(config);
        if missing.is_empty() && when == AskSalt::IfCopyIsMissing {
            return;
        }

        let settings = git_copies::settings(loaded);
        let would_repeat = |last: &Attempt| {
            let has_failed_lately = last.at.elapsed() < MAKE_RETRY;
            last.settings == settings
                && missing.iter().all(|remote| has_failed_lately && last.missing.contains(remote))
        };
        if last.as_ref().is_some_and(would_repeat) {
            return;
        }

        let problems = git_copies::make(loaded, &hosts_dir(config));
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
    /// Whether a worker or a runner waits for a fetch of the mirror.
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

    /// Marks the requests as answered after a fetch of the mirror, and fills the copies. If the
    /// fetch failed, a copy that a runner has fetched goes back to what minions get.
    pub(super) fn answer(&self, requests: &[Request<'_>], is_demanded: bool) {
        let mut cannot_answer = is_demanded && self.mirror.close_demand().is_err();
        for Request { copy, fetch, .. } in requests {
            if copy.mark_stale().and_then(|()| copy.mark_followed(fetch)).is_err() {
                cannot_answer = true;
            }
        }
        self.state.copies.cannot_answer.store(cannot_answer, Ordering::Relaxed);
        self.fill();
    }

    /// Returns false soon after a failure, and while a runner's fetch has brought, or is bringing,
    /// commits that the mirror lacks.
    fn can_be_filled(&self) -> bool {
        let failed_at = lock(&self.state.copies.failure).as_ref().map(|(at, _)| *at);
        let copies = self.remotes.iter().flat_map(|remote| copies_of(self.config, remote));
        failed_at.is_none_or(|at| at.elapsed() >= FILL_RETRY)
            && !self.is_asked_for()
            && !copies.flatten().any(|copy| copy.is_being_fetched())
    }

    fn fill(&self) {
        let filler = &self.state.copies;
        let _filling = lock(&filler.fill_lock);

        let mut errors = Vec::new();
        for remote in &self.remotes {
            match copies_of(self.config, remote) {
                Ok(copies) => {
                    errors.extend(copies.iter().filter_map(|copy| copy.fill(&self.mirror).err()));
                }
                Err(error) => errors.push(error),
            }
        }

        let mut failure = lock(&filler.failure);
        if failure.is_none()
            && let Some(error) = errors.first()
        {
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
