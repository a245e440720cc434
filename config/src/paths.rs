//! Paths and globs in settings, as Salt reads them.

use std::path::{Component, Path, PathBuf};
use std::{env, fs};

use saltern_common::glob::{self, has_wildcards};

/// Returns the paths that match `pattern`, sorted. As in Python, a wildcard skips names that begin
/// with a dot.
pub fn expand_glob(dir: &Path, pattern: &str) -> Result<Vec<PathBuf>, String> {
    let mut found = vec![dir.to_owned()];
    for step in Path::new(pattern) {
        let step = step.to_string_lossy();
        if !has_wildcards(&step) {
            for path in &mut found {
                path.push(&*step);
            }
            continue;
        }
        let mut matching = Vec::new();
        for dir in found {
            let names =
                list(&dir).map_err(|error| format!("cannot list {}: {error}", dir.display()))?;
            for name in names {
                let is_hidden = name.starts_with('.') && !step.starts_with('.');
                if !is_hidden && glob::matches(&step, &name) {
                    matching.push(dir.join(name));
                }
            }
        }
        found = matching;
    }

    // A path that cannot be examined stays in, so that reading it reports why.
    found.retain(|path| !path.symlink_metadata().is_err_and(|error| is_absent(&error)));
    found.sort_by(|a, b| a.as_os_str().cmp(b.as_os_str()));
    Ok(found)
}

fn list(dir: &Path) -> std::io::Result<Vec<String>> {
    match fs::read_dir(dir) {
        Ok(entries) => {
            entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
        }
        Err(error) if is_absent(&error) => Ok(Vec::new()),
        Err(error) => Err(error),
    }
}

fn is_absent(error: &std::io::Error) -> bool {
    matches!(error.kind(), std::io::ErrorKind::NotFound | std::io::ErrorKind::NotADirectory)
}

pub(crate) fn expand_home(path: &str) -> String {
    match (path.strip_prefix("~/"), env::home_dir()) {
        (Some(rest), Some(home)) => text(&home.join(rest)),
        _ => path.into(),
    }
}

/// Puts `root_dir` in front of `path`, unless it is there already.
pub(crate) fn under_root(root_dir: &Path, path: &str) -> String {
    let relative =
        Path::new(path).strip_prefix(root_dir).unwrap_or(Path::new(path.trim_start_matches('/')));
    absolute(&text(&root_dir.join(relative)))
}

/// Makes `path` absolute and removes `.` and `..`, without following links.
pub(crate) fn absolute(path: &str) -> String {
    let mut clean = PathBuf::new();
    for step in std::path::absolute(path).unwrap_or_else(|_| path.into()).components() {
        match step {
            Component::ParentDir => _ = clean.pop(),
            _ => clean.push(step),
        }
    }
    text(&clean)
}

pub(crate) fn text(path: &Path) -> String {
    path.to_string_lossy().into()
}
