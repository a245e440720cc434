//! The directories and files that the master writes.

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::SocketAddr;
use std::path::Path;

use nix::unistd::{AccessFlags, geteuid};
use saltern_config::settings::LogTarget;
use saltern_protocol::EVENT_WRITER_SOCKET;
use saltern_store::{KeyState, KeyStore, master_key};

use super::{Findings, READ_DIR, WRITE_DIR, is_missing};
use crate::keys;
use crate::state::Store;
use crate::sys::dirs::{self, private_dir};

/// Checks the directories that a start creates before it switches to `user`.
pub(super) fn inspect_creation(findings: &mut Findings<'_>) {
    let config = &findings.loaded.config;
    for (setting, dir, _) in dirs::top_dirs(config) {
        let Some(nearest) = dir.ancestors().find(|ancestor| ancestor.exists()) else { continue };
        if !nearest.is_dir() {
            findings.fail(setting, format!("{} is not a directory", nearest.display()));
        } else if is_missing(dir) {
            findings.require_access(setting, nearest, WRITE_DIR);
        }
    }

    // Of the sockets, this one has the longest name.
    if SocketAddr::from_pathname(config.sock_dir.join(EVENT_WRITER_SOCKET)).is_err() {
        let dir = config.sock_dir.display();
        findings.fail("sock_dir", format!("{dir} is too long a path for a socket; shorten it"));
    }
}

/// Checks what the master uses as `user`. Returns false if that keeps it from reading its key.
pub(super) fn inspect_access(findings: &mut Findings<'_>) -> bool {
    let loaded = findings.loaded;
    let config = &loaded.config;
    if inspect_dir(findings, "cachedir", &config.cachedir, WRITE_DIR) {
        for name in dirs::CACHE_DIRS {
            inspect_dir(findings, "cachedir", &config.cachedir.join(name), WRITE_DIR);
        }
        require_owner(findings, "cachedir", &private_dir(&config.cachedir));

        let own_name = findings.user.clone();
        for user in [&own_name, config.user.as_deref().unwrap_or("root")] {
            let key = config.cachedir.join(format!(".{user}_key"));
            if key.exists() && !findings.require_access("cachedir", &key, AccessFlags::R_OK) {
                break;
            }
        }
    }
    if inspect_dir(findings, "sock_dir", &config.sock_dir, WRITE_DIR) {
        require_owner(findings, "sock_dir", &private_dir(&config.sock_dir));
    }
    inspect_log(findings);

    let mut sources = loaded.files.sources.iter();
    if let Some(error) =
        sources.find_map(|source| findings.access_error(&source.path, AccessFlags::R_OK))
    {
        findings.warn("user", format!("every reload would be rejected, because {error}"));
    }

    is_missing(&config.pki_dir)
        || (inspect_dir(findings, "pki_dir", &config.pki_dir, READ_DIR) && inspect_pki(findings))
}

/// Returns whether `dir` exists and can be used, and records a problem if it lacks the rights.
///
/// A missing directory will be created and given to `user`. It is a problem only if `user` could
/// not then reach it.
fn inspect_dir(
    findings: &mut Findings<'_>,
    setting: &str,
    dir: &Path,
    rights: AccessFlags,
) -> bool {
    let is_misplaced = dir.ancestors().any(Path::is_file);
    !is_missing(dir) && !is_misplaced && findings.require_access(setting, dir, rights)
}

/// The master sets the mode of its own directories, which only their owner can.
fn require_owner(findings: &mut Findings<'_>, setting: &str, dir: &Path) {
    let own = geteuid();
    if !own.is_root() && dir.metadata().is_ok_and(|found| found.uid() != own.as_raw()) {
        let user = &findings.user;
        findings.fail_if_certain(
            setting,
            format!("{} is not `{user}`'s; change its owner", dir.display()),
        );
    }
}

/// Returns false if the master's key exists and cannot be read.
///
/// A complete `pki_dir` may be read-only, but then no new minion can be accepted.
fn inspect_pki(findings: &mut Findings<'_>) -> bool {
    let pki_dir = &findings.loaded.config.pki_dir;
    let keys = KeyStore::new(pki_dir);
    let dirs = KeyState::ALL.map(|state| keys.dir(state));
    let [private, public] = master_key::paths(pki_dir, "master");
    let others = [keys.autosign_dir(), private.clone(), public];
    if dirs.iter().chain(&others).any(|path| is_missing(path)) {
        findings.require_access("pki_dir", pki_dir, WRITE_DIR);
    }

    for dir in &dirs {
        if inspect_dir(findings, "pki_dir", dir, READ_DIR)
            && let Some(error) = findings.access_error(dir, WRITE_DIR)
        {
            findings.warn("pki_dir", format!("no key can be put there, because {error}"));
        }
    }

    is_missing(&private) || findings.require_access("pki_dir", &private, AccessFlags::R_OK)
}

/// Warns if the directory of accepted keys has gone. A start would create an empty one, which is
/// right only for a master that has never run.
pub(super) fn inspect_accepted_keys(findings: &mut Findings<'_>) {
    let config = &findings.loaded.config;
    let keys = KeyStore::new(&config.pki_dir);
    let accepted = keys.dir(KeyState::Accepted);
    if !is_missing(&accepted) {
        return;
    }

    let [private, _] = master_key::paths(&config.pki_dir, "master");
    let has_other_dirs = KeyState::ALL.iter().any(|state| keys.dir(*state).is_dir());
    let has_run_before =
        (private.exists() && has_other_dirs) || keys::has_holders(&Store::new(config));
    if has_run_before {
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
            findings.fail("log_file", format!("{} is a directory", path.display()));
        }
        Some(LogTarget::File(path)) if path.exists() => {
            findings.require_access("log_file", path, AccessFlags::W_OK);
        }
        Some(LogTarget::File(path)) => {
            inspect_dir(findings, "log_file", path.parent().unwrap_or(path), WRITE_DIR);
        }
        Some(LogTarget::Syslog { socket, .. }) if !socket.exists() => {
            findings.fail("log_file", format!("there is no socket {}", socket.display()));
        }
        _ => {}
    }
}
