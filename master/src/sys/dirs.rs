//! Where the master keeps its own files.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use nix::sys::statvfs::statvfs;
use nix::unistd::geteuid;
use saltern_config::Config;
use saltern_config::settings::LogTarget;
use saltern_store::disk::{self, At, PRIVATE_DIR, SHARED_DIR};

/// The directories under `cachedir` that Salt's commands expect to find.
pub(crate) const CACHE_DIRS: [&str; 4] = ["jobs", "proc", "syndics", "tokens"];

/// The directory of saltern's own files, under `cachedir` or under `sock_dir`.
pub(crate) fn private_dir(parent: &Path) -> PathBuf {
    parent.join("saltern")
}

/// The directory in which each plug-in host has its code and settings. It is not under `cachedir`,
/// so that a full cache disk keeps no host from starting.
pub(crate) fn hosts_dir(config: &Config) -> PathBuf {
    private_dir(&config.sock_dir).join("hosts")
}

/// The directories that are created before the switch to `user`, each with its setting and mode.
pub(crate) fn top_dirs(config: &Config) -> Vec<(&'static str, &Path, u32)> {
    let mut dirs = vec![
        ("pki_dir", &*config.pki_dir, PRIVATE_DIR),
        ("cachedir", &config.cachedir, SHARED_DIR),
        ("sock_dir", &config.sock_dir, SHARED_DIR),
    ];
    if let Some(LogTarget::File(path)) = &config.log_file
        && let Some(dir) = path.parent()
    {
        dirs.push(("log_file", dir, SHARED_DIR));
    }
    dirs
}

pub(crate) fn set_mode(path: &Path, mode: u32) -> disk::Result<()> {
    fs::set_permissions(path, fs::Permissions::from_mode(mode)).at(path)
}

/// Returns how much this process may still write on the file system of `dir`.
pub(crate) fn free_bytes(dir: &Path) -> Option<u64> {
    let disk = statvfs(dir).ok()?;
    // Some file systems have no fixed size, and report none.
    if disk.blocks() == 0 {
        return None;
    }
    if disk.files() > 0 && disk.files_free() == 0 {
        return Some(0);
    }
    let blocks = if geteuid().is_root() { disk.blocks_free() } else { disk.blocks_available() };
    Some(blocks.saturating_mul(disk.fragment_size()))
}

pub(crate) fn is_full(dir: &Path) -> bool {
    const ROOM_FOR_A_RETURN: u64 = 64 << 10;
    free_bytes(dir).is_some_and(|free| free < ROOM_FOR_A_RETURN)
}
