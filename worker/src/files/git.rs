//! The git remotes, as a worker reads them.

use std::path::PathBuf;
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use saltern_config::Config;
use saltern_config::git::{Mount, Remote};
use saltern_store::git::{Mirror, Refs, SaltCache};

use super::root::Root;
use crate::cache::{self, Cache};

/// Requests wait for a fetch until this long after it was asked for.
const FETCH_WAIT: Duration = Duration::from_secs(10);
const FETCH_POLL: Duration = Duration::from_millis(20);
const MAX_DEMANDS: usize = 1000;
/// No branch has a longer name.
const MAX_REVISION: usize = 1024;

/// The revisions for which a fetch has been demanded, each with the directory of its mirror.
static DEMANDED: LazyLock<Cache<(PathBuf, String), ()>> =
    LazyLock::new(|| cache::with_capacity(MAX_DEMANDS));

/// A remote with its branches and tags, as they were at one moment.
pub(super) struct Fetched<'a> {
    remote: &'a Remote,
    mirror: Mirror<'a>,
    refs: Refs,
}

impl<'a> Fetched<'a> {
    /// A remote that has no mirror is an error, so that the log says why its files are missing.
    pub(super) fn read(config: &Config, remote: &'a Remote) -> Result<Self> {
        let mirror = Mirror::new(&config.cachedir, &remote.source)?;
        if mirror.dir().exists() {
            await_master(config, remote);
        }
        let refs = mirror.refs()?.with_context(|| {
            let name = remote.name();
            let dir = mirror.dir().display();
            format!(
                "there is no mirror of {name} in {dir}; the master makes one as soon as it can \
                fetch"
            )
        })?;
        Ok(Self { remote, mirror, refs })
    }

    /// As in Salt, a pillar environment that is not known has the remote fetched, so that a branch
    /// can be used as soon as it is pushed.
    pub(super) fn fetch_if_unknown(self, config: &Config, revision: &str) -> Result<Self> {
        let Self { remote, mirror, refs } = &self;
        if !remote.follows_environment()
            || revision.len() > MAX_REVISION
            || mirror.find_commit(refs, revision, &remote.ref_types)?.is_some()
        {
            return Ok(self);
        }
        // With a fallback it is usual that a branch is missing, so each is looked for only once.
        let demand = (mirror.dir().to_owned(), revision.to_owned());
        if remote.fallback.is_some() && DEMANDED.get(&demand).is_some() {
            return Ok(self);
        }
        // If the disk is full, what has been fetched is still served.
        if !mirror.demand_fetch().unwrap_or(false) {
            return Ok(self);
        }
        await_fetch(Instant::now(), || mirror.open_demand());
        DEMANDED.insert(demand, ());
        Self::read(config, remote)
    }

    /// Returns `None` if the remote has neither that revision nor its fallback.
    pub(super) fn root(&self, revision: &str, mount: &Mount) -> Result<Option<Root>> {
        let Self { remote, mirror, refs } = self;
        for revision in [revision].into_iter().chain(remote.fallback.as_deref()) {
            if let Some(commit) = mirror.find_commit(refs, revision, &remote.ref_types)? {
                return Ok(Some(Root::in_checkout(mirror.checkout(&commit)?, mount)));
            }
        }
        Ok(None)
    }

    fn environments(&self) -> Vec<String> {
        let kinds = [("branch", &self.refs.branches), ("tag", &self.refs.tags)]
            .into_iter()
            .filter(|(kind, _)| self.remote.ref_types.iter().any(|used| used == kind));
        self.remote.environments(kinds.flat_map(|(_, commits)| commits.keys()).map(String::as_str))
    }
}

/// Returns the directories of a file server environment, in the order of the remotes.
pub(super) fn roots(config: &Config, environment: &str) -> Result<Vec<Root>> {
    let remotes = file_server_remotes(config)?;
    let may_be_commit_id = environment.bytes().all(|byte| byte.is_ascii_hexdigit());
    // The branch that is `base` is not also an environment under its own name.
    let is_known = may_be_commit_id
        || remotes.iter().flat_map(Fetched::environments).any(|known| known == environment);
    let mut roots = Vec::new();
    for fetched in remotes.iter().filter(|fetched| is_known || fetched.remote.fallback.is_some()) {
        if let Some((revision, mount)) = fetched.remote.for_files(environment) {
            roots.extend(fetched.root(&revision, &mount)?);
        }
    }
    Ok(roots)
}

pub(super) fn environments(config: &Config) -> Result<Vec<String>> {
    Ok(file_server_remotes(config)?.iter().flat_map(Fetched::environments).collect())
}

fn file_server_remotes(config: &Config) -> Result<Vec<Fetched<'_>>> {
    config.git.files.iter().map(|remote| Fetched::read(config, remote)).collect()
}

/// A hook runs `salt-run fileserver.update` and then at once a job, which must get the new commit.
/// The runner fetches only Salt's copy, and the master follows a moment later.
fn await_master(config: &Config, remote: &Remote) {
    let cache = SaltCache::new(&config.cachedir, remote.role);
    let began = Instant::now();
    for copy in cache.copies(&remote.salt_name).unwrap_or_default() {
        await_fetch(began, || copy.unfollowed_fetch().map(|fetch| fetch.age));
    }
}

/// `open_for` returns how long ago the fetch was asked for, or `None` once it has been made.
fn await_fetch(began: Instant, open_for: impl Fn() -> Option<Duration>) {
    while open_for().is_some_and(|age| age.max(began.elapsed()) < FETCH_WAIT) {
        thread::sleep(FETCH_POLL);
    }
}

impl Root {
    /// Returns `None` if the remote has neither that revision nor its fallback.
    pub(crate) fn of_revision(
        config: &Config,
        remote: &Remote,
        revision: &str,
        mount: &Mount,
    ) -> Result<Option<Self>> {
        Fetched::read(config, remote)?.fetch_if_unknown(config, revision)?.root(revision, mount)
    }
}
