//! Takes possession of the master's directories, and sets the limits of its process.

use std::fs::{self, File, TryLockError};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use saltern_config::Config;
use saltern_protocol::EVENT_READER_SOCKET;
use saltern_store::disk::{self, At, Draft, PRIVATE_DIR, SHARED_DIR, SHARED_FILE};
use saltern_store::{KeyStore, extension};

use super::dirs::{CACHE_DIRS, hosts_dir, private_dir, set_mode};

/// Creates what the master needs inside `pki_dir`, `cachedir` and `sock_dir`.
pub(crate) fn create_dirs(config: &Config) -> disk::Result<()> {
    KeyStore::new(&config.pki_dir).create_dirs()?;
    let _ = fs::remove_dir_all(hosts_dir(config));
    // Earlier releases kept their plug-in hosts here.
    let _ = fs::remove_dir_all(private_dir(&config.cachedir).join("hosts"));
    for name in CACHE_DIRS {
        warn_if_full(
            disk::create_dir(&config.cachedir.join(name), SHARED_DIR),
            "a directory is missing",
        )?;
    }
    warn_if_full(extension::install(&config.cachedir), "minions keep the old extension")?;
    for dir in [private_dir(&config.cachedir), private_dir(&config.sock_dir)] {
        disk::create_dir(&dir, PRIVATE_DIR)?;
        set_mode(&dir, PRIVATE_DIR)?;
    }
    Ok(())
}

fn warn_if_full(result: disk::Result<()>, consequence: &str) -> disk::Result<()> {
    match result {
        Err(error) if error.is_full() => log::warn!("{consequence} until the next start: {error}"),
        other => other?,
    }
    Ok(())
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
    let bus = config.sock_dir.join(EVENT_READER_SOCKET);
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

pub(crate) fn raise_descriptor_limit(config: &Config) {
    if let Ok((soft, hard)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let wanted = config.max_open_files.count() as u64;
        let _ = setrlimit(Resource::RLIMIT_NOFILE, wanted.clamp(soft, hard), hard);
    }
}

/// saltern never reads the file, so callers only warn if it cannot be written.
pub(crate) fn write_pid_file(path: &Path) -> disk::Result<()> {
    Draft::new(path, std::process::id().to_string().as_bytes(), SHARED_FILE)?.replace()
}
