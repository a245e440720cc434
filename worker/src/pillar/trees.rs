//! The directories that one minion's pillar is read from.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Instant;
use std::{fs, io};

use anyhow::Result;
use saltern_common::{Map, Value, map};
use saltern_config::Config;
use saltern_config::git::Remote;
use saltern_render::Request;

use crate::files::{Root, RootGuard, Tree};

pub(super) struct Trees<'a> {
    /// `pillar_roots`, with each link to a root already followed. So a link that is swapped for
    /// another release meanwhile cannot mix the two.
    pub(super) local: Tree<'a>,
    /// The trees of each `git` entry in `ext_pillar`.
    pub(super) git: Vec<Vec<Tree<'a>>>,
    releases: Vec<Release>,
}

/// What one of `pillar_roots` was when the render began.
struct Release {
    configured: PathBuf,
    real: PathBuf,
    identity: Option<(u64, u64)>,
}

impl<'a> Trees<'a> {
    pub(super) fn of(config: &'a Config, request: &Request<'_>) -> Result<Self> {
        let mut local = local_tree(config, request);
        let mut releases = Vec::new();
        for root in local.environments.iter_mut().flat_map(|(_, roots)| roots) {
            let real = fs::canonicalize(&root.dir).unwrap_or_else(|_| root.dir.clone());
            let configured = std::mem::replace(&mut root.dir, real.clone());
            releases.push(Release { configured, identity: identity(&real), real });
        }
        let trees_of = |remotes: &Vec<Remote>| git_trees(config, remotes, request);
        let git = config.git.pillar.iter().map(trees_of).collect::<Result<_>>()?;
        Ok(Self { local, git, releases })
    }

    /// Whether a root is another directory by now. The old one may have been half removed while it
    /// was read.
    pub(super) fn has_new_release(&self) -> bool {
        self.releases.iter().any(|release| identity(&release.configured) != release.identity)
    }

    pub(super) fn in_release(&self, path: &Path) -> PathBuf {
        let moved = |release: &Release| {
            let rest = path.to_str()?.strip_prefix(release.configured.to_str()?)?;
            rest.starts_with('/').then(|| format!("{}{rest}", release.real.display()))
        };
        self.releases.iter().find_map(moved).map_or_else(|| path.into(), Into::into)
    }

    /// Returns the real directory of each root that is behind a link, for Python.
    pub(super) fn describe_releases(&self) -> Map {
        let text = |path: &Path| Value::from(&*path.to_string_lossy());
        let linked = self.releases.iter().filter(|release| release.real != release.configured);
        linked.map(|release| (text(&release.configured), text(&release.real))).collect()
    }

    /// Returns the git trees of each entry, for Python.
    pub(super) fn describe_git(&self, pillarenv: Option<&str>) -> Value {
        let describe_root =
            |root: &Root| Value::from_iter([&*root.dir.to_string_lossy(), &root.mountpoint]);
        let describe_tree = |tree: &Tree<'_>| {
            let (environment, roots) = &tree.environments[0];
            let roots: Value = roots.iter().map(describe_root).collect();
            map! { "environment" => environment, "pillarenv" => pillarenv, "roots" => roots }
        };
        self.git.iter().map(|trees| trees.iter().map(describe_tree).collect::<Value>()).collect()
    }
}

fn identity(dir: &Path) -> Option<(u64, u64)> {
    fs::metadata(dir).ok().map(|found| (found.dev(), found.ino()))
}

/// A minion would take a pillar that lacks a whole root for the truth, and run its states on it.
pub(super) fn ensure_no_root_is_away(
    guard: &RootGuard,
    local: &Tree<'_>,
    request: &Request<'_>,
) -> io::Result<()> {
    let (_, pillarenv) = request.environments(local.config);
    let now = Instant::now();
    for (environment, roots) in &local.environments {
        // With a `pillarenv` no other environment is read. The roots of the others are checked
        // all the same, because that keeps their marks true for the requests that do read them.
        let is_read = pillarenv.is_none_or(|only| only == environment);
        for root in roots {
            let checked = guard.check(local.config, &root.dir, now);
            if is_read {
                checked?;
            }
        }
    }
    Ok(())
}

/// Returns the environment that `__env__` stands for in this request.
fn wanted_environment<'a>(config: &'a Config, request: &Request<'a>) -> &'a str {
    let (saltenv, pillarenv) = request.environments(config);
    pillarenv.or(saltenv).unwrap_or("base")
}

/// Returns `pillar_roots`, where `__env__` stands for the wanted environment and for no other.
pub(super) fn local_tree<'a>(config: &'a Config, request: &Request<'_>) -> Tree<'a> {
    let wanted = wanted_environment(config, request);
    let roots = &config.pillar_roots;
    let names = roots
        .environments()
        .filter(|name| *name != "__env__")
        .chain(roots.named(wanted).is_none().then_some(wanted));
    let environment =
        |name: &str| Some((name.into(), roots.of(name)?.into_iter().map(Root::plain).collect()));
    Tree { config, environments: names.filter_map(environment).collect() }
}

/// Returns a tree for each remote whose top file is read. A remote with a mountpoint gets no tree,
/// and only lends its files to the others.
fn git_trees<'a>(
    config: &'a Config,
    remotes: &[Remote],
    request: &Request<'_>,
) -> Result<Vec<Tree<'a>>> {
    let wanted = wanted_environment(config, request);
    let mut roots = Vec::new();
    for remote in remotes {
        let (revision, environment, mount) = remote.for_pillar(wanted);
        if let Some(root) = Root::of_revision(config, remote, &revision, &mount)? {
            roots.push((environment, root));
        }
    }

    let (_, pillarenv) = request.environments(config);
    let mut trees = Vec::new();
    for (environment, own) in &roots {
        if !own.mountpoint.is_empty() || pillarenv.is_some_and(|only| only != environment) {
            continue;
        }
        let mut searched = vec![own.clone()];
        if config.git_pillar_includes {
            let others = roots.iter().filter(|(other, root)| other == environment && root != own);
            searched.extend(others.map(|(_, root)| root.clone()));
        }
        trees.push(Tree { config, environments: vec![(environment.clone(), searched)] });
    }
    Ok(trees)
}

#[cfg(test)]
mod tests {
    use saltern_common::MinionId;

    use super::*;

    #[test]
    fn a_missing_root_stops_only_the_requests_that_can_read_it() {
        let dir = tempfile::tempdir().unwrap();
        let config = crate::test_config(dir.path());
        let environment = |name: &str| {
            fs::create_dir(dir.path().join(name)).unwrap();
            (name.to_owned(), vec![Root::plain(dir.path().join(name))])
        };
        let environments = vec![environment("base"), environment("dev")];
        let local = Tree { config: &config, environments };
        let guard = RootGuard::default();
        let is_served = |pillarenv| {
            let request = Request {
                minion: &MinionId::parse("web").unwrap(),
                grains: &Value::Nil,
                saltenv: None,
                pillarenv,
                overrides: &Map::new(),
            };
            ensure_no_root_is_away(&guard, &local, &request).is_ok()
        };

        // This request alone marks `dev` as a root that has been served.
        assert!(is_served(Some("base")));
        fs::remove_dir(dir.path().join("dev")).unwrap();
        assert!(is_served(Some("base")));
        assert!(!is_served(Some("dev")));
        assert!(!is_served(None));
    }
}
