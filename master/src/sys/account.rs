//! The account that the master runs under.

use std::ffi::CString;
use std::os::unix::fs::lchown;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use nix::unistd::{self, User};
use saltern_config::{Config, Loaded};
use saltern_store::disk::{self, At, SHARED_DIR};

use super::dirs::top_dirs;
use super::os;

/// The account to switch to, or `None` if the process already runs under the right one.
pub(crate) struct Account(Option<User>);

impl Account {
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
    pub(crate) fn create_dirs(&self, config: &Config) -> Result<()> {
        for (_, dir, mode) in top_dirs(config) {
            self.create(dir, mode)?;
        }
        // Only the `queue` runner needs this, and an ordinary user may not reach its default place.
        let _ = self.create(&config.sqlite_queue_dir, SHARED_DIR);
        Ok(())
    }

    fn create(&self, dir: &Path, mode: u32) -> disk::Result<()> {
        if dir.exists() {
            return Ok(());
        }
        disk::create_dir(dir.parent().unwrap_or(dir), SHARED_DIR)?;
        disk::create_dir(dir, mode)?;
        self.chown(dir)
    }

    fn chown(&self, path: &Path) -> disk::Result<()> {
        let Some(user) = &self.0 else { return Ok(()) };
        lchown(path, Some(user.uid.as_raw()), Some(user.gid.as_raw())).at(path)
    }

    /// Switches to the account. No other thread may be at work, since this changes the environment.
    pub(crate) fn assume(&self, loaded: &mut Loaded) -> Result<()> {
        let Some(user) = &self.0 else { return Ok(()) };
        let name = CString::new(user.name.as_str())?;
        unistd::initgroups(&name, user.gid)
            .and_then(|()| unistd::setgid(user.gid))
            .and_then(|()| unistd::setuid(user.uid))
            .with_context(|| format!("cannot become `{}`", user.name))?;
        // git, ssh, gpg and plug-ins find their files by these variables.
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
