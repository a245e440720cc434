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
use saltern_config::Config;
use saltern_config::settings::LogTarget;
use saltern_store::disk::{self, At, PRIVATE_DIR, SHARED_DIR};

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
        let log_file =
            if let Some(LogTarget::File(path)) = &config.log_file { Some(path) } else { None };
        let dirs = [
            (&*config.pki_dir, PRIVATE_DIR),
            (&config.cachedir, SHARED_DIR),
            (&config.sock_dir, SHARED_DIR),
        ];
        for (dir, mode) in dirs
            .into_iter()
            .chain(log_file.and_then(|file| file.parent()).map(|dir| (dir, SHARED_DIR)))
        {
            if !dir.exists() {
                disk::create_dir(dir.parent().unwrap_or(dir), SHARED_DIR)
                    .and_then(|()| disk::create_dir(dir, mode))?;
                self.give(dir)?;
            }
        }
        Ok(())
    }

    fn give(&self, path: &Path) -> disk::Result<()> {
        self.0.as_ref().map_or(Ok(()), |user| {
            lchown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw())).at(path)
        })
    }

    pub(crate) fn assume(&self) -> Result<()> {
        let Some(user) = &self.0 else { return Ok(()) };
        let groups =
            CString::new(user.name.as_str()).map(|name| unistd::initgroups(&name, user.gid))?;
        groups
            .and_then(|()| unistd::setgid(user.gid))
            .and_then(|()| unistd::setuid(user.uid))
            .with_context(|| format!("cannot become `{}`", user.name))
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
