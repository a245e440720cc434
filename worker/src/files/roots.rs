//! From a path that a minion names to a file in a served directory, and to nothing else.

use std::collections::BTreeSet;
use std::path::PathBuf;

use anyhow::{Context as _, Result};
use saltern_config::Config;
use saltern_config::settings::Backend;
use saltern_store::extension;

use super::git;
use super::history::RootHistory;
use super::root::{FoundFile, Root};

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
pub(crate) fn split_query(path: &str) -> (&str, &str) {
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
