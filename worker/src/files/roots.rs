//! From a path that a minion names to a file under `file_roots`, and to nothing else.

use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};

use saltern_common::glob;
use saltern_config::Config;

pub(super) struct Found {
    pub(super) path: PathBuf,
    pub(super) relative: String,
    pub(super) metadata: Metadata,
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

/// The first root that holds the file wins.
pub(super) fn find(config: &Config, environment: &str, path: &str) -> Option<Found> {
    let relative = confine(path).filter(|relative| !is_ignored(config, relative))?;
    config.file_roots.of(environment)?.iter().find_map(|root| {
        let path = root.join(&relative);
        let metadata = fs::metadata(&path).ok().filter(Metadata::is_file)?;
        let is_served = (config.fileserver_followsymlinks || is_inside(root, &path))
            && !is_ignored(config, &path.to_string_lossy());
        is_served.then(|| Found { path, relative: relative.clone(), metadata })
    })
}

/// Once all links are followed.
pub(super) fn is_inside(root: &Path, path: &Path) -> bool {
    matches!((fs::canonicalize(root), fs::canonicalize(path)), (Ok(root), Ok(path)) if path.starts_with(&root))
}
