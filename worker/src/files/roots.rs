//! From a path that a minion names to a file in a served directory, and to nothing else.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use saltern_common::glob;
use saltern_config::Config;
use saltern_config::git::{Place, Remote};
use saltern_config::settings::Backend;
use saltern_store::extension;
use saltern_store::git::{Mirror, Refs};

use super::listing::{Entry, walk_with};

/// A directory that is served.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Root {
    pub(crate) dir: PathBuf,
    /// Put in front of its paths. Empty, or ends in a slash.
    pub(crate) mountpoint: String,
    /// No link may lead out of this.
    pub(super) fence: Option<PathBuf>,
    pub(super) is_git: bool,
}

pub(crate) struct Found {
    pub(crate) path: PathBuf,
    pub(crate) relative: String,
    pub(crate) metadata: Metadata,
    pub(super) is_git: bool,
}

impl Root {
    pub(crate) fn plain(dir: PathBuf, follows_links: bool) -> Self {
        Self {
            fence: (!follows_links).then(|| dir.clone()),
            dir,
            mountpoint: String::new(),
            is_git: false,
        }
    }

    /// `None` if the remote has neither that revision nor its fallback.
    pub(crate) fn of_revision(
        config: &Config,
        remote: &Remote,
        revision: &str,
        place: &Place,
    ) -> Result<Option<Self>> {
        let (mirror, refs) = mirror(config, remote)?;
        let mut revisions = [revision].into_iter().chain(remote.fallback.as_deref());
        let Some(commit) =
            revisions.find_map(|revision| mirror.resolve(&refs, revision, &remote.ref_types))
        else {
            return Ok(None);
        };
        let checkout = mirror.checkout(&commit)?;
        let mountpoint = if place.mountpoint.is_empty() {
            String::new()
        } else {
            format!("{}/", place.mountpoint)
        };
        // Whoever can push must not be able to read the master's files through a link.
        Ok(Some(Self {
            dir: checkout.join(&place.root),
            mountpoint,
            fence: Some(checkout),
            is_git: true,
        }))
    }

    /// `relative` has been through [`confine`].
    pub(crate) fn find(&self, relative: &str) -> io::Result<Option<Found>> {
        let Some(path) =
            relative.strip_prefix(&self.mountpoint).map(|inside| self.dir.join(inside))
        else {
            return Ok(None);
        };
        match fs::metadata(&path) {
            Ok(metadata) if metadata.is_file() && self.holds(&path) => {
                Ok(Some(Found { path, relative: relative.into(), metadata, is_git: self.is_git }))
            }
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(error),
            _ => Ok(None),
        }
    }

    /// As many as can be read. Services look each second, so the rest is not logged.
    fn files(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        let mut visit = |entry: &Entry<'_>| {
            paths.extend((!entry.is_dir).then(|| entry.path.into()));
            // A checkout's own files are no pillar.
            !entry.path.ends_with(".git")
        };
        let _ = walk_with(&self.dir, self.fence.is_none(), &mut visit, |_, _| {});
        paths
    }

    pub(super) fn holds(&self, path: &Path) -> bool {
        self.fence.as_ref().is_none_or(|fence| is_inside(fence, path))
    }
}

/// Every file under `pillar_roots`, sorted.
pub(crate) fn of_pillar(config: &Config) -> BTreeSet<PathBuf> {
    let roots = config.pillar_roots.all_dirs().into_iter().map(|dir| Root::plain(dir, true));
    roots.flat_map(|root| root.files()).collect()
}

/// The directories of a file server environment, in the order in which they are searched.
pub(crate) fn roots_of(config: &Config, environment: &str) -> Result<Vec<Root>> {
    let mut roots = of_site(config, environment)?;
    // A minion syncs from the environments of its top file, which need not include `base`.
    if config.saltern.minion_extension && !roots.is_empty() {
        let base = if environment == "base" { Vec::new() } else { of_site(config, "base")? };
        let is_replaced =
            |path: &str| base.iter().any(|root| root.find(path).is_ok_and(|found| found.is_some()));
        let ours = extension::roots(&config.cachedir).filter(|(path, _)| !is_replaced(path));
        roots.extend(ours.map(|(_, dir)| Root::plain(dir, true)));
    }
    Ok(roots)
}

fn of_site(config: &Config, environment: &str) -> Result<Vec<Root>> {
    let mut roots = Vec::new();
    for backend in &config.fileserver_backend {
        if *backend == Backend::Roots {
            let dirs = config.file_roots.of(environment).unwrap_or_default();
            roots.extend(
                dirs.into_iter().map(|dir| Root::plain(dir, config.fileserver_followsymlinks)),
            );
            continue;
        }
        for remote in &config.git.files {
            let Some((revision, place)) = remote.for_files(environment) else { continue };
            // The branch that is `base` is not also an environment under its own name.
            let is_known =
                || anyhow::Ok(git_environments(config)?.iter().any(|known| known == environment));
            if remote.fallback.is_some()
                || environment.bytes().all(|byte| byte.is_ascii_hexdigit())
                || is_known()?
            {
                roots.extend(Root::of_revision(config, remote, &revision, &place)?);
            }
        }
    }
    Ok(roots)
}

pub(crate) fn environment_names(config: &Config) -> Result<Vec<String>> {
    let mut names = git_environments(config)?;
    if config.fileserver_backend.contains(&Backend::Roots) {
        names.extend(config.file_roots.environments().map(String::from));
    }
    names.sort_unstable();
    names.dedup();
    Ok(names)
}

fn git_environments(config: &Config) -> Result<Vec<String>> {
    let mut names = Vec::new();
    for remote in &config.git.files {
        let (_, refs) = mirror(config, remote)?;
        let kinds = [("branch", &refs.branches), ("tag", &refs.tags)]
            .into_iter()
            .filter(|(kind, _)| remote.ref_types.iter().any(|used| used == kind));
        names.extend(
            remote.environments(kinds.flat_map(|(_, commits)| commits.keys()).map(String::as_str)),
        );
    }
    Ok(names)
}

/// A remote that was never fetched is an error, so that the log says why its files are missing.
fn mirror<'a>(config: &Config, remote: &'a Remote) -> Result<(Mirror<'a>, Refs)> {
    let mirror = Mirror::new(&config.cachedir, &remote.source)?;
    let refs = mirror.refs()?.with_context(|| {
        format!("{} has not been fetched yet; a running master does that", remote.name())
    })?;
    Ok((mirror, refs))
}

/// The path in its plain form, if it can only lead downwards.
pub(crate) fn confine(path: &str) -> Option<String> {
    let steps: Vec<_> = path.split('/').filter(|step| !matches!(*step, "" | ".")).collect();
    let escapes = path.starts_with('/') || path.contains('\0') || steps.contains(&"..");
    (!escapes && !steps.is_empty()).then(|| steps.join("/"))
}

pub(crate) fn is_ignored(config: &Config, path: &str) -> bool {
    config.file_ignore_regex.iter().any(|regex| regex.may_match(path))
        || config.file_ignore_glob.iter().any(|pattern| glob::matches(pattern, path))
}

/// The first root that holds the file wins. `path` may end in `?saltenv=NAME`.
pub(crate) fn find_served(config: &Config, environment: &str, path: &str) -> Result<Option<Found>> {
    // A leading `|` says that a `?` belongs to the name.
    let (path, query) = path
        .strip_prefix('|')
        .map_or_else(|| path.split_once('?').unwrap_or((path, "")), |literal| (literal, ""));
    let environment =
        query.rsplit('&').find_map(|option| option.strip_prefix("saltenv=")).unwrap_or(environment);
    let Some(relative) = confine(path).filter(|relative| !is_ignored(config, relative)) else {
        return Ok(None);
    };
    let is_served =
        |found: &Found| found.is_git || !is_ignored(config, &found.path.to_string_lossy());
    // The extension's files are all under such directories, and its roots take some finding.
    let roots = if relative.starts_with('_') { roots_of } else { of_site };
    Ok(roots(config, environment)?
        .iter()
        .find_map(|root| root.find(&relative).ok()?.filter(is_served)))
}

/// Once all links are followed.
pub(super) fn is_inside(root: &Path, path: &Path) -> bool {
    matches!((fs::canonicalize(root), fs::canonicalize(path)), (Ok(root), Ok(path)) if path.starts_with(&root))
}
