//! The directories and files that the master writes.

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::SocketAddr;
use std::path::Path;

use nix::unistd::{AccessFlags, geteuid};
use saltern_config::settings::LogTarget;
use saltern_store::{KeyState, KeyStore, master_key};

use super::{ENTER, Findings, WRITE, is_missing};
use crate::bus;
use crate::keyring::Keyring;
use crate::premises::{self, private_dir};

/// What is done before the switch to `user`.
pub(super) fn inspect_creation(findings: &mut Findings<'_>) {
    let config = &findings.loaded.config;
    for (setting, dir, _) in premises::top_dirs(config) {
        let Some(nearest) = dir.ancestors().find(|ancestor| ancestor.exists()) else { continue };
        if !nearest.is_dir() {
            findings.fail(setting, format!("{} is not a directory", nearest.display()));
        } else if is_missing(dir) {
            findings.require(setting, nearest, WRITE);
        }
    }
    // Of the sockets, this one has the longest name.
    if SocketAddr::from_pathname(config.sock_dir.join(bus::WRITERS)).is_err() {
        let dir = config.sock_dir.display();
        findings.fail("sock_dir", format!("{dir} is too long a path for a socket; shorten it"));
    }
}

/// What is done as `user`. Says whether the master's key can be read, if there is one.
pub(super) fn inspect_access(findings: &mut Findings<'_>) -> bool {
    let loaded = findings.loaded;
    let config = &loaded.config;
    if is_usable(findings, "cachedir", &config.cachedir, WRITE) {
        for name in premises::CACHE_DIRS {
            is_usable(findings, "cachedir", &config.cachedir.join(name), WRITE);
        }
        require_owner(findings, "cachedir", &private_dir(&config.cachedir));
        let own_name = findings.user.clone();
        for user in [&own_name, config.user.as_deref().unwrap_or("root")] {
            let key = config.cachedir.join(format!(".{user}_key"));
            if key.exists() && !findings.require("cachedir", &key, AccessFlags::R_OK) {
                break;
            }
        }
    }
    if is_usable(findings, "sock_dir", &config.sock_dir, WRITE) {
        require_owner(findings, "sock_dir", &private_dir(&config.sock_dir));
    }
    inspect_log(findings);
    let mut sources = loaded.files.sources.iter();
    if let Some(obstacle) =
        sources.find_map(|source| findings.obstacle(&source.path, AccessFlags::R_OK))
    {
        findings.warn("user", format!("every reload would be rejected, because {obstacle}"));
    }
    is_missing(&config.pki_dir)
        || (is_usable(findings, "pki_dir", &config.pki_dir, ENTER) && inspect_pki(findings))
}

/// Whether `dir` is there, and can be used. One that is missing will be created and given to `user`, who must
/// then be able to reach it.
fn is_usable(findings: &mut Findings<'_>, setting: &str, dir: &Path, rights: AccessFlags) -> bool {
    let is_misplaced = dir.ancestors().any(Path::is_file);
    !is_missing(dir) && !is_misplaced && findings.require(setting, dir, rights)
}

/// The master sets the mode of its own directories, which only their owner can.
fn require_owner(findings: &mut Findings<'_>, setting: &str, dir: &Path) {
    let own = geteuid();
    if !own.is_root() && dir.metadata().is_ok_and(|found| found.uid() != own.as_raw()) {
        let user = &findings.user;
        findings.deny(setting, format!("{} is not `{user}`'s; change its owner", dir.display()));
    }
}

/// A `pki_dir` that is whole serves even if it is read-only, but takes no new minion.
fn inspect_pki(findings: &mut Findings<'_>) -> bool {
    let pki_dir = &findings.loaded.config.pki_dir;
    let keys = KeyStore::new(pki_dir);
    let dirs = KeyState::ALL.map(|state| keys.dir(state));
    let [private, public] = master_key::paths(pki_dir, "master");
    let others = [keys.autosign_dir(), private.clone(), public];
    if dirs.iter().chain(&others).any(|path| is_missing(path)) {
        findings.require("pki_dir", pki_dir, WRITE);
    }
    for dir in &dirs {
        if is_usable(findings, "pki_dir", dir, ENTER)
            && let Some(obstacle) = findings.obstacle(dir, WRITE)
        {
            findings.warn("pki_dir", format!("no key can be put there, because {obstacle}"));
        }
    }
    is_missing(&private) || findings.require("pki_dir", &private, AccessFlags::R_OK)
}

/// A start makes the directory of accepted keys anew, which is right only for a master that never ran.
pub(super) fn inspect_accepted_keys(findings: &mut Findings<'_>) {
    let config = &findings.loaded.config;
    let keys = KeyStore::new(&config.pki_dir);
    let accepted = keys.dir(KeyState::Accepted);
    if !is_missing(&accepted) {
        return;
    }
    let [private, _] = master_key::paths(&config.pki_dir, "master");
    let has_other_dirs = KeyState::ALL.iter().any(|state| keys.dir(*state).is_dir());
    if (private.exists() && has_other_dirs) || Keyring::has_holders(&private_dir(&config.cachedir))
    {
        let message = format!(
            "there is no directory {}, though a master has run here, so no minion's key is \
            accepted; restore it, or create an empty one if that is meant",
            accepted.display()
        );
        findings.warn("pki_dir", message);
    }
}

fn inspect_log(findings: &mut Findings<'_>) {
    match &findings.loaded.config.log_file {
        Some(LogTarget::File(path)) if path.is_dir() => {
            findings.fail("log_file", format!("{} is a directory", path.display()))
        }
        Some(LogTarget::File(path)) if path.exists() => {
            findings.require("log_file", path, AccessFlags::W_OK);
        }
        Some(LogTarget::File(path)) => {
            is_usable(findings, "log_file", path.parent().unwrap_or(path), WRITE);
        }
        Some(LogTarget::Syslog { socket, .. }) if !socket.exists() => {
            findings.fail("log_file", format!("there is no socket {}", socket.display()))
        }
        _ => {}
    }
}
