//! Starts plug-in hosts, and finds the plug-ins that do not load.
//!
//! Each call loads what it needs afresh, and fails if it cannot. So all that is decided here is
//! whether a configuration is accepted, and what the operator is told.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::Result;
use saltern_common::Map;
use saltern_common::ipc::Call;
use saltern_config::{Loaded, Problem, Report};
use saltern_host::{Fault, Host};
use saltern_store::disk;

use crate::shared::Running;
use crate::sys::dirs::hosts_dir;

const LOOK_INTERVAL: Duration = Duration::from_secs(2);
/// A plug-in may have lacked a library, whose arrival changes none of the files that are watched.
const RETRY_INTERVAL: Duration = Duration::from_secs(60);
const TIDY_INTERVAL: Duration = Duration::from_secs(3600);

/// Makes the host for a start. A site's own plug-ins are synced through a running master, so a
/// plug-in that does not load is only a warning.
pub(crate) fn first_host(
    loaded: &Loaded,
    config_dir: &Path,
    warnings: &mut Vec<Problem>,
) -> Result<Option<Arc<Host>>, Problem> {
    let (host, faults) = new_host(loaded, config_dir, false)?;
    warnings.extend(faults.iter().map(|fault| fault.problem(loaded)));
    Ok(host)
}

/// Makes the host for a reload. A plug-in that does not load rejects the reload, unless it does not
/// load under the running settings either.
pub(crate) fn next_host(
    loaded: &Loaded,
    running: &Running,
    config_dir: &Path,
    warnings: &mut Vec<Problem>,
) -> Result<Option<Arc<Host>>, Report> {
    let is_in_use = running.host.as_ref().is_some_and(|host| host.pid().is_some());
    let (host, faults) = new_host(loaded, config_dir, is_in_use)?;
    let before = match &running.host {
        Some(old) if !faults.is_empty() && Host::is_needed(&running.loaded) => {
            old.check_plugins(&running.loaded).unwrap_or_default().faults
        }
        _ => Vec::new(),
    };
    let mut rejection = Report::default();
    for fault in faults {
        let is_known = before.iter().any(|known| known.is_same_plugin(&fault));
        let list = if is_known { &mut *warnings } else { &mut rejection.errors };
        list.push(fault.problem(loaded));
    }
    if rejection.errors.is_empty() { Ok(host) } else { Err(rejection) }
}

/// The host is warmed if the settings need it, or if the host that it replaces `is_in_use`.
fn new_host(
    loaded: &Loaded,
    config_dir: &Path,
    is_in_use: bool,
) -> Result<(Option<Arc<Host>>, Vec<Fault>), Problem> {
    let host = Host::of(loaded, config_dir, &hosts_dir(&loaded.config));
    let faults = match &host {
        Some(host) if is_in_use || Host::is_needed(loaded) => host.check_plugins(loaded)?.faults,
        _ => Vec::new(),
    };
    Ok((host.map(Arc::new), faults))
}

/// The plug-ins that did not load at the latest try.
pub(super) fn not_loaded(running: &Running) -> Vec<Problem> {
    let check = running.host.as_ref().and_then(|host| host.last_check()).unwrap_or_default();
    check.faults.iter().map(|fault| fault.problem(&running.loaded)).collect()
}

/// Tries the plug-ins again when their files change, so that `status` and the log stay true.
pub(crate) struct PluginWatch {
    looked: Instant,
    tried: Instant,
    files: Option<BTreeMap<PathBuf, SystemTime>>,
}

impl PluginWatch {
    pub(crate) fn new() -> Self {
        Self { looked: Instant::now(), tried: Instant::now(), files: None }
    }

    pub(crate) fn run(&mut self, running: &Running) -> Result<()> {
        if self.looked.elapsed() < LOOK_INTERVAL {
            return Ok(());
        }
        self.looked = Instant::now();
        let Some(host) = running.host.as_ref().filter(|_| Host::is_needed(&running.loaded)) else {
            return Ok(());
        };
        // After an upgrade there has been no check yet.
        let before = match host.last_check() {
            Some(check) => check,
            None => host.check_plugins(&running.loaded)?,
        };
        let files = before.extension_modules.as_deref().map(modification_times).unwrap_or_default();
        let has_changed = match &self.files {
            Some(known) => *known != files,
            // A sync may have come before the first look.
            None => !before.faults.is_empty(),
        };
        self.files = Some(files);
        let is_retry_due = !before.faults.is_empty() && self.tried.elapsed() >= RETRY_INTERVAL;
        if has_changed || is_retry_due {
            self.tried = Instant::now();
            log_changes(
                &running.loaded,
                &before.faults,
                &host.check_plugins(&running.loaded)?.faults,
            );
        }
        Ok(())
    }
}

/// Replaces a host that has died, and has the host tidy its caches now and then.
pub(crate) struct HostKeepAlive {
    tidied: Instant,
}

impl HostKeepAlive {
    pub(crate) fn new() -> Self {
        Self { tidied: Instant::now() }
    }

    pub(crate) fn run(&mut self, running: &Running) -> Result<()> {
        let config = running.config();
        let Some(host) = &running.host else { return Ok(()) };
        let is_due = host.pid().is_none() || self.tidied.elapsed() >= TIDY_INTERVAL;
        if is_due && !config.plugins.needed_by.is_empty() {
            // Any call replaces a host that has died.
            self.tidied = Instant::now();
            host.call(&Call::new("tidy", &Map::new()), config.saltern.python_timeout)?;
        }
        Ok(())
    }
}

fn log_changes(loaded: &Loaded, before: &[Fault], after: &[Fault]) {
    let is_in =
        |list: &[Fault], fault: &Fault| list.iter().any(|other| other.is_same_plugin(fault));
    for fault in after.iter().filter(|fault| !is_in(before, fault)) {
        log::error!("{}", fault.problem(loaded));
    }
    for Fault { setting, function, .. } in before.iter().filter(|fault| !is_in(after, fault)) {
        log::warn!("`{setting}`: `{function}` has loaded");
    }
}

/// When each of a site's own modules was last modified.
fn modification_times(extension_modules: &Path) -> BTreeMap<PathBuf, SystemTime> {
    let inside = |dir: PathBuf| {
        disk::list(&dir).unwrap_or_default().into_iter().map(move |name| dir.join(name))
    };
    (inside(extension_modules.into()).flat_map(inside))
        .filter(|path| !path.ends_with("__pycache__"))
        .filter_map(|path| Some((path.clone(), path.metadata().ok()?.modified().ok()?)))
        .collect()
}
