//! Has Salt make its own empty copies of the git remotes. Only Salt knows which of its git
//! libraries will read them, and whether any can.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use saltern_common::ipc::Call;
use saltern_common::{Map, Value, map, python};
use saltern_config::secrets::mask_url;
use saltern_config::{Loaded, Problem, Report};

use crate::Host;

const DEADLINE: Duration = Duration::from_secs(60);

/// Returns all the settings on which Salt's copies depend.
pub fn settings(loaded: &Loaded) -> Map {
    let matters = |key: &str| {
        key.starts_with("gitfs_")
            || key.starts_with("git_pillar_")
            || matches!(key, "cachedir" | "hash_type" | "ext_pillar")
    };
    let chosen = loaded.resolved.iter().filter(|(key, _)| key.as_str().is_some_and(matters));
    let mut settings: Map = chosen.map(|(key, value)| (key.clone(), value.clone())).collect();
    if loaded.config.git.files.is_empty() {
        settings.take("gitfs_remotes");
    }
    settings
}

/// Makes the copies, and returns the reasons for which Salt cannot read a remote. It uses a host of
/// its own, under `parent_dir`, so that a site that otherwise needs no Python keeps none running.
pub fn make(loaded: &Loaded, parent_dir: &Path) -> Vec<Problem> {
    ask_salt(loaded, settings(loaded), parent_dir)
}

/// Warns of what [`make`] would, without touching the cache.
pub fn inspect(loaded: &Loaded) -> Report {
    // Salt writes each URL into its copy, with any password that is in it.
    let private = PermissionsExt::from_mode(0o700);
    let warnings = match tempfile::Builder::new().permissions(private).tempdir() {
        Ok(scratch) => {
            let mut settings = settings(loaded);
            settings.set("cachedir", &*scratch.path().to_string_lossy());
            ask_salt(loaded, settings, scratch.path())
        }
        Err(error) => vec![Problem::new(format!("cannot try whether Salt can read git: {error}"))],
    };
    Report { errors: Vec::new(), warnings }
}

fn ask_salt(loaded: &Loaded, mut settings: Map, parent_dir: &Path) -> Vec<Problem> {
    let config = &loaded.config;
    let (Some(python), Some(first)) = (&config.saltern.python, config.git.all().next()) else {
        return Vec::new();
    };
    let problem = |setting: &str, cause: &Value| {
        let message = format!(
            "`{setting}`: minions are served, but `salt-run` and orchestrations cannot read \
             git: {}",
            python::str(&mask_url(cause))
        );
        loaded.files.problem(&[setting.into()], message)
    };

    // Without an id, Salt would look up the machine's name.
    settings.set("id", "master");
    let host = Host::new(python.clone(), settings, parent_dir, parent_dir);
    match host.call(&Call::new("make_git_copies", &map! {}), DEADLINE) {
        Ok(faults) => {
            let faults = faults.as_list().unwrap_or_default().iter();
            faults
                .map(|fault| problem(&python::str(fault.field("setting")), fault.field("cause")))
                .collect()
        }
        Err(error) => vec![problem(first.setting(), &format!("{error:#}").into())],
    }
}
