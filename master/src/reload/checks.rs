//! What a reload checks beyond the settings themselves, and the words for what it finds.

use std::path::Path;

use nix::unistd::{AccessFlags, access};
use saltern_common::ipc::Generation;
use saltern_config::diff::Change;
use saltern_config::settings::LogTarget;
use saltern_config::{Config, Files, Loaded, Problem};

use crate::shared::Running;
use crate::sys::logging::Outputs;

const RESTORE_IT: &str = "restore it, or create an empty one if that is meant";

pub(super) fn has_main_file(files: &Files, config_dir: &Path) -> bool {
    let main = config_dir.join("master");
    files.sources.iter().any(|source| source.path == main)
}

/// A missing file or directory reads as empty, and would drop its settings without a word.
pub(super) fn nothing_has_vanished(
    files: &Files,
    running: &Running,
    config_dir: &Path,
    had_main: bool,
) -> Result<(), Problem> {
    if had_main && !has_main_file(files, config_dir) && files.errors.is_empty() {
        let main = config_dir.join("master");
        return Err(Problem::at(&main, None, format!("the file is gone; {RESTORE_IT}")));
    }
    let is_included =
        |dir: &Path| files.patterns.iter().any(|pattern| pattern.parent() == Some(dir));
    let mut dirs = running.loaded.files.sources.iter().filter_map(|source| source.path.parent());
    match dirs.find(|dir| is_included(dir) && !dir.is_dir()) {
        Some(dir) => Err(Problem::at(dir, None, format!("the directory is gone; {RESTORE_IT}"))),
        None => Ok(()),
    }
}

/// Returns an error for each change that only a restart can make. A path that has only followed
/// `root_dir` or `cachedir` is not named beside it.
pub(crate) fn needing_restart(loaded: &Loaded, changes: &[Change]) -> Vec<Problem> {
    let moves = |name: &str| changes.iter().any(|change| change.setting == name);
    let is_cause = |change: &&Change| match change.setting.as_str() {
        "sock_dir" if moves("cachedir") => false,
        "pki_dir" | "cachedir" | "sock_dir" => !moves("root_dir"),
        _ => change.needs_restart(),
    };
    let problem = |change: &Change| {
        let name = if change.setting == "saltern" { &change.path } else { &change.setting };
        let message = format!(
            "`{name}` cannot change while the master runs; change it back, or restart the master"
        );
        loaded.files.problem(&Vec::from_iter(name.split('.').map(String::from)), message)
    };
    changes.iter().filter(is_cause).map(problem).collect()
}

/// Checks the files with which a cluster's master would connect to etcd from now on.
pub(super) fn could_reach_etcd(loaded: &Loaded, changes: &[Change]) -> Result<(), Problem> {
    let is_changed = changes.iter().any(|change| change.path.starts_with("saltern.cluster.tls"));
    let Some(cluster) = loaded.config.saltern.cluster.as_ref().filter(|_| is_changed) else {
        return Ok(());
    };
    saltern_cluster::check_tls(&cluster.etcd.tls).map_err(|error| {
        let setting = ["saltern", "cluster", "tls"].map(String::from);
        loaded.files.problem(&setting, format!("`saltern.cluster.tls`: {error:#}"))
    })
}

pub(super) fn open_log(loaded: &Loaded) -> Result<Outputs, Problem> {
    Outputs::open(&loaded.config).map_err(|error| {
        loaded.files.problem(&["log_file".into()], format!("`log_file`: cannot open {error}"))
    })
}

/// Checks that the log could be opened, without creating it.
pub(super) fn could_open_log(loaded: &Loaded) -> Result<(), Problem> {
    let Some(LogTarget::File(path)) = &loaded.config.log_file else {
        return open_log(loaded).map(drop);
    };
    let nearest = path.ancestors().find(|ancestor| ancestor.exists()).unwrap_or(path);
    let is_right_kind = if nearest == path { !nearest.is_dir() } else { nearest.is_dir() };
    if is_right_kind && access(nearest, AccessFlags::W_OK).is_ok() {
        return Ok(());
    }
    Err(loaded.files.problem(
        &["log_file".into()],
        format!("`log_file`: cannot open {} for writing", path.display()),
    ))
}

pub(super) fn watch_problem(loaded: &Loaded, error: &notify::Error) -> Problem {
    let setting = ["saltern".into(), "watch".into()];
    loaded.files.problem(&setting, format!("cannot watch files: {error}"))
}

pub(super) fn rollback_warning(restored: Generation, config: &Config) -> Problem {
    let until = if config.saltern.watch { "the next reload or edit" } else { "the next reload" };
    Problem::new(format!(
        "the settings of generation {restored} hold until {until}; the files are as they were"
    ))
}
