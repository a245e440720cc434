//! The git remotes, as a worker reads them.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result};
use saltern_config::Config;
use saltern_config::git::{Place, Remote};
use saltern_store::git::{Mirror, Refs, SaltCache};

use super::roots::Root;

/// For how long after a runner's fetch requests wait for the master's.
const FOLLOW_DEADLINE: Duration = Duration::from_secs(10);
const FOLLOW_POLL: Duration = Duration::from_millis(20);

/// A remote with its branches and tags, as they were at one moment.
pub(super) struct Fetched<'a> {
    remote: &'a Remote,
    mirror: Mirror<'a>,
    refs: Refs,
}

impl<'a> Fetched<'a> {
    /// A remote that was never fetched is an error, so that the log says why its files are missing.
    pub(super) fn read(config: &Config, remote: &'a Remote) -> Result<Self> {
        let mirror = Mirror::new(&config.cachedir, &remote.source)?;
        if mirror.dir().exists() {
            await_master(config, remote);
        }
        let refs = mirror.refs()?.with_context(|| {
            format!("{} has not been fetched yet; a running master does that", remote.name())
        })?;
        Ok(Self { remote, mirror, refs })
    }

    /// `None` if the remote has neither that revision nor its fallback.
    pub(super) fn root(&self, revision: &str, place: &Place) -> Result<Option<Root>> {
        let Self { remote, mirror, refs } = self;
        for revision in [revision].into_iter().chain(remote.fallback.as_deref()) {
            if let Some(commit) = mirror.find_commit(refs, revision, &remote.ref_types)? {
                return Ok(Some(Root::in_checkout(mirror.checkout(&commit)?, place)));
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

/// The directories of a file server environment, in the order of the remotes.
pub(super) fn roots(config: &Config, environment: &str) -> Result<Vec<Root>> {
    let remotes = of_file_server(config)?;
    // The branch that is `base` is not also an environment under its own name.
    let is_known = environment.bytes().all(|byte| byte.is_ascii_hexdigit())
        || remotes.iter().flat_map(Fetched::environments).any(|known| known == environment);
    let mut roots = Vec::new();
    for fetched in remotes.iter().filter(|fetched| is_known || fetched.remote.fallback.is_some()) {
        if let Some((revision, place)) = fetched.remote.for_files(environment) {
            roots.extend(fetched.root(&revision, &place)?);
        }
    }
    Ok(roots)
}

pub(super) fn environments(config: &Config) -> Result<Vec<String>> {
    Ok(of_file_server(config)?.iter().flat_map(Fetched::environments).collect())
}

fn of_file_server(config: &Config) -> Result<Vec<Fetched<'_>>> {
    config.git.files.iter().map(|remote| Fetched::read(config, remote)).collect()
}

/// A hook runs `salt-run fileserver.update` and then at once a job, which must get the new commit.
/// The runner fetches only Salt's copy, and the master follows a moment later.
fn await_master(config: &Config, remote: &Remote) {
    let cache = SaltCache::new(&config.cachedir, remote.role);
    let began = Instant::now();
    for copy in cache.copies(&remote.salt_name).unwrap_or_default() {
        let is_awaited =
            || copy.unfollowed_fetch().is_some_and(|fetch| fetch.age < FOLLOW_DEADLINE);
        while is_awaited() && began.elapsed() < FOLLOW_DEADLINE {
            thread::sleep(FOLLOW_POLL);
        }
    }
}
