//! What would stop a start, or the first highstate, found without starting. Nothing here leaves a trace
//! or disturbs a running master.

mod content;
mod network;
mod places;

use std::path::Path;

use nix::unistd::{AccessFlags, User, access, geteuid};
use saltern_config::{Loaded, Problem, Report};

use crate::identity;
use crate::premises::Account;

const ENTER: AccessFlags = AccessFlags::R_OK.union(AccessFlags::X_OK);
const WRITE: AccessFlags = ENTER.union(AccessFlags::W_OK);

/// Goes through the steps of a start. Like a start, it switches this process to `user` for good, so whatever
/// is checked afterwards is seen as the master would see it.
pub fn rehearse_start(loaded: &mut Loaded, config_dir: &Path) -> Report {
    let mut early = Findings::new(loaded, config_dir);
    let account = early.account();
    network::inspect_addresses(&mut early);
    places::inspect_creation(&mut early);
    let mut report = early.report;
    if let Some(Err(error)) = account.map(|account| account.assume(loaded)) {
        report.errors.push(loaded.files.problem(&["user".into()], format!("{error:#}")));
    }

    let mut findings = Findings { report, ..Findings::new(loaded, config_dir) };
    if places::inspect_access(&mut findings) {
        inspect_keys(&mut findings);
    }
    places::inspect_accepted_keys(&mut findings);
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

struct Findings<'a> {
    loaded: &'a Loaded,
    config_dir: &'a Path,
    report: Report,
    /// The account of this process.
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

    fn account(&mut self) -> Option<Account> {
        let config = &self.loaded.config;
        let exists = |name: &String| User::from_name(name).is_ok_and(|user| user.is_some());
        // Anyone may check the files. Only root can do so as another user.
        if !self.has_masters_rights && config.user.iter().all(exists) {
            return None;
        }
        let refuse = |error: anyhow::Error| {
            let problem = self.loaded.files.problem(&["user".into()], format!("{error:#}"));
            self.report.errors.push(problem);
        };
        Account::of(config).map_err(refuse).ok()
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

    /// An error, unless the master may have rights that this process lacks.
    fn deny(&mut self, setting: &str, message: impl AsRef<str>) {
        if self.has_masters_rights {
            self.fail(setting, message);
        } else {
            let message = message.as_ref();
            self.warn(setting, format!("{message} (or run this as root, to check as the master)"));
        }
    }

    /// Why this process cannot use `path` in that way.
    fn obstacle(&self, path: &Path, rights: AccessFlags) -> Option<String> {
        let cause = access(path, rights).err()?;
        let verb = if rights.contains(AccessFlags::W_OK) { "write to" } else { "read" };
        Some(format!(
            "`{}` cannot {verb} {}: {}; change its owner or mode, or those of a directory above it",
            self.user,
            path.display(),
            cause.desc()
        ))
    }

    /// Whether this process can use `path` in that way.
    fn require(&mut self, setting: &str, path: &Path, rights: AccessFlags) -> bool {
        let Some(obstacle) = self.obstacle(path, rights) else { return true };
        self.deny(setting, obstacle);
        false
    }

    fn problem(&self, setting: &str, message: &str) -> Problem {
        let path: Vec<_> = setting.split('.').map(String::from).collect();
        self.loaded.files.problem(&path, format!("`{setting}`: {message}"))
    }
}

/// What cannot be examined does not count as missing.
fn is_missing(path: &Path) -> bool {
    path.try_exists().is_ok_and(|exists| !exists)
}

fn is_installed(program: &str) -> bool {
    let path = std::env::var_os("PATH").unwrap_or_else(|| "/usr/bin:/bin".into());
    std::env::split_paths(&path).any(|dir| access(&dir.join(program), AccessFlags::X_OK).is_ok())
}
