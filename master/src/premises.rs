//! Taking possession of the master's directories, and of the account that it runs under.

use std::ffi::CString;
use std::fs::{self, File, TryLockError};
use std::os::unix::fs::{MetadataExt, lchown};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::unistd::{self, User};
use saltern_config::settings::LogTarget;
use saltern_config::{Config, Loaded};
use saltern_store::disk::{self, At, PRIVATE_DIR, SHARED_DIR};

use crate::os;

/// Those of Salt's directories under `cachedir` that its commands expect to find.
pub(crate) const CACHE_DIRS: [&str; 4] = ["jobs", "proc", "syndics", "tokens"];

/// Our own files under `cachedir` and under `sock_dir`.
pub(crate) fn private_dir(parent: &Path) -> PathBuf {
    parent.join("saltern")
}

pub(crate) struct Account(Option<User>);

impl Account {
    /// The account to switch to, if that is another than the present one.
    pub(crate) fn of(config: &Config) -> Result<Self> {
        let Some(name) = &config.user else { return Ok(Self(None)) };
        let user = User::from_name(name)?.with_context(|| {
            format!("`user`: there is no account `{name}`; create it, or change the setting")
        })?;
        let is_other = user.uid != unistd::geteuid();
        ensure!(
            !is_other || unistd::geteuid().is_root(),
            "`user`: only root can switch to `{name}`; start as root or as that user"
        );
        Ok(Self(is_other.then_some(user)))
    }

    /// Creates what the account could not create for itself. What exists keeps its owner.
    pub(crate) fn furnish(&self, config: &Config) -> Result<()> {
        for (_, dir, mode) in top_dirs(config) {
            self.create(dir, mode)?;
        }
        // Only the `queue` runner needs it, and its default place may be out of an ordinary user's reach.
        let _ = self.create(&config.sqlite_queue_dir, SHARED_DIR);
        Ok(())
    }

    fn create(&self, dir: &Path, mode: u32) -> disk::Result<()> {
        if dir.exists() {
            return Ok(());
        }
        disk::create_dir(dir.parent().unwrap_or(dir), SHARED_DIR)?;
        disk::create_dir(dir, mode)?;
        self.give(dir)
    }

    fn give(&self, path: &Path) -> disk::Result<()> {
        self.0.as_ref().map_or(Ok(()), |user| {
            lchown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw())).at(path)
        })
    }

    /// No other thread may be at work, since this changes the environment.
    pub(crate) fn assume(&self, loaded: &mut Loaded) -> Result<()> {
        let Some(user) = &self.0 else { return Ok(()) };
        let groups =
            CString::new(user.name.as_str()).map(|name| unistd::initgroups(&name, user.gid))?;
        groups
            .and_then(|()| unistd::setgid(user.gid))
            .and_then(|()| unistd::setuid(user.uid))
            .with_context(|| format!("cannot become `{}`", user.name))?;
        // By these, git, ssh, gpg and plug-ins find their files.
        os::set_environment(&[
            ("HOME", user.dir.as_os_str()),
            ("SHELL", user.shell.as_os_str()),
            ("USER", user.name.as_ref()),
            ("LOGNAME", user.name.as_ref()),
        ]);
        // A `~` in a setting stands for the new home.
        loaded.config = Config::from_resolved(&loaded.resolved)?;
        Ok(())
    }
}

/// The directories that are created before the switch to `user`, each with its setting and its mode.
pub(crate) fn top_dirs(config: &Config) -> Vec<(&'static str, &Path, u32)> {
    let mut dirs = vec![
        ("pki_dir", &*config.pki_dir, PRIVATE_DIR),
        ("cachedir", &config.cachedir, SHARED_DIR),
        ("sock_dir", &config.sock_dir, SHARED_DIR),
    ];
    if let Some(LogTarget::File(path)) = &config.log_file {
        dirs.extend(path.parent().map(|dir| ("log_file", dir, SHARED_DIR)));
    }
    dirs
}

/// Keeps other users out of `pki_dir`. Its group may be let in to read.
pub(crate) fn protect_keys(config: &Config) {
    const WITH_GROUP: u32 = 0o750;
    let is_open = |found: fs::Metadata| found.mode() & 0o777 & !WITH_GROUP != 0;
    if config.verify_env
        && config.pki_dir.metadata().is_ok_and(is_open)
        && let Err(error) = set_mode(&config.pki_dir, PRIVATE_DIR)
    {
        log::warn!("other users can look into `pki_dir`, whose mode cannot be changed: {error}");
    }
}

/// Keeps a second master out until this process ends, however it ends.
pub(crate) fn lock(config: &Config) -> Result<Vec<File>> {
    let mut locks: Vec<File> = Vec::new();
    for dir in [&config.cachedir, &config.sock_dir] {
        let file = File::open(dir).at(dir)?;
        let identity = |file: &File| file.metadata().map(|found| (found.dev(), found.ino())).ok();
        if locks.iter().all(|held| identity(held) != identity(&file)) {
            wait_for_lock(&file, dir)?;
            locks.push(file);
        }
    }
    let bus = config.sock_dir.join(crate::bus::READERS);
    ensure!(
        UnixStream::connect(&bus).is_err(),
        "another master is already running, and answers on {}; stop it first",
        bus.display()
    );
    Ok(locks)
}

/// A master that was killed a moment ago may not have finished dying.
fn wait_for_lock(file: &File, dir: &Path) -> Result<()> {
    for _ in 0..50 {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => std::thread::sleep(Duration::from_millis(10)),
            Err(TryLockError::Error(error)) => return Ok(Err(error).at(dir)?),
            Ok(()) => return Ok(()),
        }
    }
    bail!(
        "another master is already running on {}; stop it, or give this one its own directories",
        dir.display()
    )
}

pub(crate) fn set_mode(path: &Path, mode: u32) -> disk::Result<()> {
    fs::set_permissions(path, std::os::unix::fs::PermissionsExt::from_mode(mode)).at(path)
}

pub(crate) fn raise_descriptor_limit(config: &Config) {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(
            Resource::RLIMIT_NOFILE,
            (config.max_open_files.count() as u64).clamp(soft, hard),
            hard,
        );
    }
}

/// Nothing of ours reads the file, so callers only warn if it cannot be written.
pub(crate) fn write_pid_file(path: &Path) -> disk::Result<()> {
    disk::Draft::new(path, std::process::id().to_string().as_bytes(), disk::SHARED_FILE)?.replace()
}
