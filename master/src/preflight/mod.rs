//! Finds what would stop a start, or the first highstate, without starting. Nothing here leaves a
//! trace or disturbs a running master.

mod content;
mod network;
mod places;

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::unistd::{AccessFlags, User, access, geteuid};
use saltern_config::{Loaded, Problem, Report};

use crate::cluster::join;
use crate::keys::identity;
use crate::sys::account::Account;

/// The rights to list a directory and to reach what is in it.
const READ_DIR: AccessFlags = AccessFlags::R_OK.union(AccessFlags::X_OK);
/// The rights to create files in a directory as well.
const WRITE_DIR: AccessFlags = READ_DIR.union(AccessFlags::W_OK);

/// Goes through the steps of a start. Like a start, it switches this process to `user` for good, so
/// whatever is checked afterwards is seen as the master would see it.
pub fn rehearse_start(loaded: &mut Loaded, config_dir: &Path) -> Report {
    let mut before_switch = Findings::new(loaded, config_dir);
    let account = before_switch.account();
    network::inspect_addresses(&mut before_switch);
    places::inspect_creation(&mut before_switch);
    let mut report = before_switch.report;

    if let Some(account) = account
        && let Err(error) = account.assume(loaded)
    {
        report.errors.push(loaded.files.problem(&["user".into()], format!("{error:#}")));
    }

    let mut findings = Findings { report, ..Findings::new(loaded, config_dir) };
    let is_key_readable = places::inspect_access(&mut findings);
    if is_key_readable {
        inspect_keys(&mut findings);
    }
    places::inspect_accepted_keys(&mut findings);
    inspect_cluster(&mut findings);
    content::inspect(&mut findings);
    network::inspect_remotes(&mut findings);
    findings.report
}

fn inspect_keys(findings: &mut Findings<'_>) {
    match identity::inspect(findings.loaded, findings.config_dir) {
        Ok(None) => {}
        Ok(Some(warning)) => findings.warn("pki_dir", warning),
        Err(error) => findings.fail("pki_dir", format!("{error:#}")),
    }
    if let Err(error) = identity::inspect_signing(&findings.loaded.config) {
        findings.fail("master_sign_pubkey", format!("{error:#}"));
    }
}

fn inspect_cluster(findings: &mut Findings<'_>) {
    let Some(cluster) = &findings.loaded.config.saltern.cluster else { return };
    let secret = &cluster.secret_file;
    if let Err(error) = join::check_files(cluster) {
        findings.fail_if_certain("saltern.cluster", format!("{error:#}"));
    } else if secret.metadata().is_ok_and(|file| file.mode() & 0o007 != 0) {
        let message = format!("every user can read {}; `chmod o-rwx` it", secret.display());
        findings.warn("saltern.cluster.secret_file", message);
    }
}

/// The problems that have been found so far, and what is needed to find more.
struct Findings<'a> {
    loaded: &'a Loaded,
    config_dir: &'a Path,
    report: Report,
    /// The name of the account that this process runs as.
    user: String,
    /// Whether the master would have the rights of this process.
    has_masters_rights: bool,
}

impl<'a> Findings<'a> {
    fn new(loaded: &'a Loaded, config_dir: &'a Path) -> Self {
        let own = User::from_uid(geteuid()).ok().flatten();
        let user = own.map_or_else(|| geteuid().to_string(), |user| user.name);
        let has_masters_rights = geteuid().is_root() || loaded.config.user.as_ref() == Some(&user);
        Self { loaded, config_dir, report: Report::default(), user, has_masters_rights }
    }

    /// Returns the account to switch to, if it exists and this process may switch.
    fn account(&mut self) -> Option<Account> {
        let config = &self.loaded.config;
        let exists = |name: &String| User::from_name(name).is_ok_and(|user| user.is_some());
        // Anyone may check the files. Only root can do so as another user.
        if !self.has_masters_rights && config.user.iter().all(exists) {
            return None;
        }
        match Account::of(config) {
            Ok(account) => Some(account),
            Err(error) => {
                let problem = self.loaded.files.problem(&["user".into()], format!("{error:#}"));
                self.report.errors.push(problem);
                None
            }
        }
    }

    fn count(&self) -> usize {
        self.report.errors.len() + self.report.warnings.len()
    }

    fn fail(&mut self, setting: &str, message: impl AsRef<str>) {
        let problem = self.problem(setting, message.as_ref());
        self.report.errors.push(problem);
    }

    fn warn(&mut self, setting: &str, message: impl AsRef<str>) {
        let problem = self.problem(setting, message.as_ref());
        self.report.warnings.push(problem);
    }

    /// Records an error, or only a warning if the master may have rights that this process lacks.
    fn fail_if_certain(&mut self, setting: &str, message: impl AsRef<str>) {
        if self.has_masters_rights {
            self.fail(setting, message);
        } else {
            let message = message.as_ref();
            self.warn(setting, format!("{message} (or run this as root, to check as the master)"));
        }
    }

    /// Says why this process lacks these rights to `path`, if it does.
    fn access_error(&self, path: &Path, rights: AccessFlags) -> Option<String> {
        let cause = access(path, rights).err()?;
        let verb = if rights.contains(AccessFlags::W_OK) { "write to" } else { "read" };
        Some(format!(
            "`{}` cannot {verb} {}: {}; change its owner or mode, or those of a directory \
            above it",
            self.user,
            path.display(),
            cause.desc()
        ))
    }

    /// Returns whether this process has these rights to `path`, and records a problem if not.
    fn require_access(&mut self, setting: &str, path: &Path, rights: AccessFlags) -> bool {
        let Some(error) = self.access_error(path, rights) else { return true };
        self.fail_if_certain(setting, error);
        false
    }

    fn problem(&self, setting: &str, message: &str) -> Problem {
        let path: Vec<_> = setting.split('.').map(String::from).collect();
        self.loaded.files.problem(&path, format!("`{setting}`: {message}"))
    }
}

/// Whether `path` certainly does not exist. A path that cannot be examined is not missing.
fn is_missing(path: &Path) -> bool {
    path.try_exists().is_ok_and(|exists| !exists)
}

fn is_installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    std::env::split_paths(&path).any(|dir| access(&dir.join(program), AccessFlags::X_OK).is_ok())
}
