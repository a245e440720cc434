//! The plug-in host: a Python process that has loaded Salt with one generation's settings, and
//! forks for each call. Every function of this crate blocks.

pub mod git_copies;

mod call;
mod checks;
mod process;
mod secrets;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use saltern_common::ipc::Call;
use saltern_common::{Map, Value, lock};
use saltern_config::{Loaded, yaml};
use tempfile::TempDir;

pub use call::{CallUpdate, OpenCall};
pub use checks::{Fault, PluginCheck};
use process::Process;
pub use secrets::compile;

/// After a start has failed, calls fail at once for this long.
const RETRY_DELAY: Duration = Duration::from_secs(5);

macro_rules! sources {
    ($($path:literal),*) => { &[$(($path, include_str!(concat!("../../python/", $path)))),*] };
}

/// The path and the text of each Python file. The first is the script that starts the host.
const SOURCES: &[(&str, &str)] = sources![
    "salt_plugin_host.py",
    "saltern_host/__init__.py",
    "saltern_host/background.py",
    "saltern_host/blank.py",
    "saltern_host/caches.py",
    "saltern_host/checks.py",
    "saltern_host/compilers.py",
    "saltern_host/data.py",
    "saltern_host/files.py",
    "saltern_host/framed.py",
    "saltern_host/git.py",
    "saltern_host/journal.py",
    "saltern_host/leftovers.py",
    "saltern_host/libraries.py",
    "saltern_host/logins.py",
    "saltern_host/logs.py",
    "saltern_host/pieces.py",
    "saltern_host/pillar.py",
    "saltern_host/reactions.py",
    "saltern_host/returners.py",
    "saltern_host/runners.py",
    "saltern_host/server.py",
    "saltern_host/site.py",
    "saltern_host/spares.py"
];

/// A handle on the plug-in host. The process starts with the first call, and again after it has
/// died. When the handle is dropped, the process stays only until its open calls have ended.
pub struct Host {
    python: PathBuf,
    settings: Map,
    parent_dir: PathBuf,
    state: Mutex<State>,
    /// The id of the process, or zero while none runs.
    pid: Arc<AtomicU32>,
    last_check: Mutex<Option<PluginCheck>>,
}

enum State {
    Idle,
    /// Salt reads `conf_file` again whenever it likes, so each call keeps the directory too.
    Running(Process, Arc<TempDir>),
    Failed {
        at: Instant,
        cause: String,
    },
}

impl Host {
    /// Returns the host for these settings, or `None` if there is no Python. The host will make its
    /// own directory in `parent_dir`.
    pub fn of(loaded: &Loaded, config_dir: &Path, parent_dir: &Path) -> Option<Self> {
        let python = loaded.config.saltern.python.clone()?;
        Some(Self::new(python, loaded.pinned.clone(), config_dir, parent_dir))
    }

    fn new(python: PathBuf, mut settings: Map, config_dir: &Path, parent_dir: &Path) -> Self {
        // The host has its own copy of the settings, which takes the place of this file.
        settings.take("conf_file");
        // Salt looks for GPG keys, rosters and cloud profiles in `config_dir`.
        if !settings.contains_key("config_dir") {
            settings.set("config_dir", &*config_dir.to_string_lossy());
        }
        Self {
            python,
            settings,
            parent_dir: parent_dir.into(),
            state: Mutex::new(State::Idle),
            pid: Arc::default(),
            last_check: Mutex::default(),
        }
    }

    pub fn pid(&self) -> Option<u32> {
        Some(self.pid.load(Ordering::Relaxed)).filter(|pid| *pid != 0)
    }

    /// Makes a call, and waits up to `limit` for its result.
    pub fn call(&self, call: &Call, limit: Duration) -> Result<Value> {
        self.open(call)?.finish(limit)
    }

    /// Begins a call, and returns once the call has its own process.
    pub fn open(&self, call: &Call) -> Result<OpenCall> {
        let mut state = lock(&self.state);
        if let State::Running(process, dir) = &*state {
            match OpenCall::begin(process, dir, call) {
                Ok(open) => return Ok(open),
                // A call does nothing before its greeting, so trying again repeats nothing.
                Err(error) => log::error!("plug-in host {} is replaced: {error:#}", process.pid),
            }
            process.kill();
        }

        if let State::Failed { at, cause } = &*state
            && at.elapsed() < RETRY_DELAY
        {
            return Err(anyhow!("{cause}"));
        }

        let (process, dir) = self.start().map_err(|error| {
            let cause = format!("cannot start Salt with {}: {error:#}", self.python.display());
            *state = State::Failed { at: Instant::now(), cause: cause.clone() };
            anyhow!(cause)
        })?;
        let open = OpenCall::begin(&process, &dir, call);
        *state = State::Running(process, dir);
        open
    }

    fn start(&self) -> Result<(Process, Arc<TempDir>)> {
        fs::create_dir_all(&self.parent_dir)?;
        let dir = tempfile::Builder::new()
            .prefix("saltern-host-")
            .permissions(PermissionsExt::from_mode(0o700))
            .tempdir_in(&self.parent_dir)?;

        fs::create_dir(dir.path().join("saltern_host"))?;
        let settings = yaml::emit(&self.settings.clone().into());
        for (path, text) in SOURCES.iter().copied().chain([("master", settings.as_str())]) {
            fs::write(dir.path().join(path), text).context("cannot write its files")?;
        }

        let (script, _) = SOURCES[0];
        let process = Process::start(&self.python, &dir.path().join(script), &self.pid)?;
        Ok((process, Arc::new(dir)))
    }
}

// The old name stays for programs that use it.
#[doc(hidden)]
pub use call::CallUpdate as Heard;
