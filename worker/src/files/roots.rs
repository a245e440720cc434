//! From a path that a minion names to a file in a served directory, and to nothing else.

use std::collections::BTreeSet;
use std::fs::{self, Metadata};
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result};
use saltern_config::Config;
use saltern_config::git::{Mount, Remote};
use saltern_config::settings::Backend;
use saltern_store::extension;

use super::git::{self, Fetched};
use super::history::RootHistory;
use super::walk::{Entry, Links, Walk, is_absence};

/// A directory that is served.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Root {
    pub(crate) dir: PathBuf,
    /// The prefix of the paths under which its files are served. It is empty, or ends in a slash.
    pub(crate) mountpoint: String,
    /// The directory out of which no link may lead.
    pub(super) link_boundary: Option<PathBuf>,
    pub(super) is_git: bool,
}

/// A file in a [`Root`].
pub(crate) struct FoundFile {
    pub(crate) path: PathBuf,
    pub(crate) relative: String,
    pub(crate) metadata: Metadata,
    pub(super) is_git: bool,
}

impl Root {
    /// Returns a root whose links may lead anywhere.
    pub(crate) fn plain(dir: PathBuf) -> Self {
        Self { dir, mountpoint: String::new(), link_boundary: None, is_git: false }
    }

    /// Returns a root whose links must stay inside it.
    fn confined(dir: PathBuf) -> Self {
        Self { link_boundary: Some(dir.clone()), ..Self::plain(dir) }
    }

    /// Returns `None` if the remote has neither that revision nor its fallback.
    pub(crate) fn of_revision(
        config: &Config,
        remote: &Remote,
        revision: &str,
        mount: &Mount,
    ) -> Result<Option<Self>> {
        Fetched::read(config, remote)?.fetch_if_unknown(config, revision)?.root(revision, mount)
    }

    pub(super) fn in_checkout(checkout: PathBuf, mount: &Mount) -> Self {
        let mountpoint = if mount.mountpoint.is_empty() {
            String::new()
        } else {
            format!("{}/", mount.mountpoint)
        };
        // Whoever can push must not be able to read the master's files through a link.
        Self {
            dir: checkout.join(&mount.root),
            mountpoint,
            link_boundary: Some(checkout),
            is_git: true,
        }
    }

    /// `relative` has been through [`confine`].
    pub(crate) fn find(&self, relative: &str) -> io::Result<Option<FoundFile>> {
        let Some(path) =
            relative.strip_prefix(&self.mountpoint).map(|inside| self.dir.join(inside))
        else {
            return Ok(None);
        };
        match fs::metadata(&path) {
            Ok(metadata) if metadata.is_file() && self.contains(&path)? => Ok(Some(FoundFile {
                path,
                relative: relative.into(),
                metadata,
                is_git: self.is_git,
            })),
            Err(error) if !is_absence(&error) => Err(error),
            _ => Ok(None),
        }
    }

    /// Returns the files that can be listed. Services look each second, so a failure is not logged.
    fn files(&self) -> Vec<PathBuf> {
        let mut paths = Vec::new();
        let mut visit = |entry: &Entry<'_>| {
            if !entry.is_dir {
                paths.push(entry.path.into());
            }
            // A checkout's own files are no pillar.
            !entry.path.ends_with(".git")
        };
        let _ = Walk::new(self.links()).run(&self.dir, &mut visit);
        paths
    }

    /// Returns what a walk of this root does with links.
    pub(super) fn links(&self) -> Links {
        if self.link_boundary.is_none() { Links::Follow } else { Links::Skip }
    }

    /// Whether `path` is inside the link boundary, once all links are followed.
    pub(super) fn contains(&self, path: &Path) -> io::Result<bool> {
        let Some(boundary) = &self.link_boundary else { return Ok(true) };
        let boundary = fs::canonicalize(boundary)?;
        match fs::canonicalize(path) {
            Err(error) if is_absence(&error) => Ok(false),
            real => Ok(real?.starts_with(boundary)),
        }
    }
}

/// Returns every file under `pillar_roots`.
pub(crate) fn pillar_files(config: &Config) -> BTreeSet<PathBuf> {
    let roots = config.pillar_roots.all_dirs().into_iter().map(Root::plain);
    roots.flat_map(|root| root.files()).collect()
}

pub(crate) fn pillar_sls_files(config: &Config) -> BTreeSet<PathBuf> {
    let mut paths = pillar_files(config);
    paths.retain(|path| path.extension().is_some_and(|suffix| suffix == "sls"));
    paths
}

/// Returns the directories of a file server environment, in the order in which they are searched.
pub(crate) fn roots_of(config: &Config, environment: &str) -> Result<Vec<Root>> {
    let mut roots = site_roots(config, environment)?;
    // A minion syncs from the environments of its top file, which need not include `base`.
    let is_hosted = environment == "base" && !config.plugins.file_backends.is_empty();
    if config.saltern.minion_extension && (!roots.is_empty() || is_hosted) {
        let base = if environment == "base" { Vec::new() } else { site_roots(config, "base")? };
        let is_replaced =
            |path: &str| base.iter().any(|root| root.find(path).is_ok_and(|found| found.is_some()));
        let ours = extension::roots(&config.cachedir).filter(|(path, _)| !is_replaced(path));
        roots.extend(ours.map(|(_, dir)| Root::plain(dir)));
    }
    Ok(roots)
}

/// Does as [`roots_of`], without the roots of the minion extension.
fn site_roots(config: &Config, environment: &str) -> Result<Vec<Root>> {
    let mut roots = Vec::new();
    for backend in &config.fileserver_backend {
        match backend {
            Backend::Roots => roots.extend(file_roots(config, environment)),
            Backend::Git => roots.extend(git::roots(config, environment)?),
            Backend::Hosted => {}
        }
    }
    Ok(roots)
}

fn file_roots(config: &Config, environment: &str) -> Vec<Root> {
    let dirs = config.file_roots.of(environment).unwrap_or_default();
    let to_root = if config.fileserver_followsymlinks { Root::plain } else { Root::confined };
    dirs.into_iter().map(to_root).collect()
}

pub(crate) fn environment_names(config: &Config) -> Result<Vec<String>> {
    let mut names = git::environments(config)?;
    if config.fileserver_backend.contains(&Backend::Roots) {
        names.extend(config.file_roots.environments().map(String::from));
    }
    names.sort_unstable();
    names.dedup();
    Ok(names)
}

/// Returns the path in its plain form, if it can only lead downwards.
pub(crate) fn confine(path: &str) -> Option<String> {
    let steps: Vec<_> = path.split('/').filter(|step| !matches!(*step, "" | ".")).collect();
    let escapes = path.starts_with('/') || path.contains('\0') || steps.contains(&"..");
    (!escapes && !steps.is_empty()).then(|| steps.join("/"))
}

/// A leading `|` says that a `?` belongs to the name.
pub(super) fn split_query(path: &str) -> (&str, &str) {
    match path.strip_prefix('|') {
        Some(literal) => (literal, ""),
        None => path.split_once('?').unwrap_or((path, "")),
    }
}

/// The first root that holds the file wins. `path` may end in `?saltenv=NAME`.
pub(crate) fn find_served(
    config: &Config,
    environment: &str,
    path: &str,
) -> Result<Option<FoundFile>> {
    let (path, query) = split_query(path);
    let environment =
        query.rsplit('&').find_map(|option| option.strip_prefix("saltenv=")).unwrap_or(environment);
    let Some(relative) = confine(path).filter(|relative| !config.ignores_file(relative)) else {
        return Ok(None);
    };

    // Finding the extension's roots takes time, and all its paths begin with an underscore.
    let roots = if relative.starts_with('_') {
        roots_of(config, environment)
    } else {
        site_roots(config, environment)
    };
    match roots {
        Ok(roots) => find_among(config, &roots, &relative),
        // What comes before git wins, whatever git has.
        Err(error) if config.fileserver_backend.first() == Some(&Backend::Roots) => {
            let found = find_among(config, &file_roots(config, environment), &relative)?;
            found.ok_or(error).map(Some)
        }
        Err(error) => Err(error),
    }
}

fn find_among(config: &Config, roots: &[Root], relative: &str) -> Result<Option<FoundFile>> {
    let is_served =
        |found: &FoundFile| found.is_git || !config.ignores_file(&found.path.to_string_lossy());
    // A later root may have another file of this name, which must not stand in during a fault.
    for (index, root) in roots.iter().enumerate() {
        match root.find(relative) {
            Ok(Some(found)) if is_served(&found) => {
                for earlier in roots[..index].iter().filter(|root| !root.is_git) {
                    RootHistory::of(config, &earlier.dir).ensure_not_away()?;
                }
                return Ok(Some(found));
            }
            Err(error) if root.is_git || RootHistory::of(config, &root.dir).was_listed() => {
                return Err(error)
                    .with_context(|| format!("cannot look in {}", root.dir.display()));
            }
            _ => {}
        }
    }
    Ok(None)
}
