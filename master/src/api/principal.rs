//! Who is asking.

use nix::unistd::geteuid;
use saltern_store::Person;

use crate::shared::CommandError;

/// Someone whom a front has authenticated.
#[derive(Clone)]
pub(crate) enum Principal {
    /// A process on this machine, as the kernel names it.
    Local { uid: u32, pid: Option<i32> },
    /// A token or a login, by its name in the audit log. Its front has checked its rights.
    Remote(String),
}

impl Principal {
    pub(crate) fn authorize(&self) -> Result<(), CommandError> {
        let Self::Local { uid, .. } = *self else { return Ok(()) };
        if uid == 0 || uid == geteuid().as_raw() {
            return Ok(());
        }
        Err(CommandError::Denied(
            "permission denied: only root and the master's own user may control it".into(),
        ))
    }

    /// Returns the user, with the person behind it: `root (alice)` after sudo. This may block.
    pub(super) fn name(&self) -> String {
        match self {
            Self::Local { uid, pid } => Person::behind(*uid, *pid).name(),
            Self::Remote(name) => name.clone(),
        }
    }

    /// Returns what is known without looking anything up.
    pub(super) fn number(&self) -> String {
        match self {
            Self::Local { uid, .. } => uid.to_string(),
            Self::Remote(name) => name.clone(),
        }
    }
}
