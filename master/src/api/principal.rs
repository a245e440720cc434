//! Who is asking.

use nix::unistd::geteuid;
use saltern_store::Person;

use crate::shared::CommandError;

/// Someone whom a front has authenticated.
#[derive(Clone)]
pub(crate) enum Principal {
    /// A process on this machine, as the kernel names it.
    Local { uid: u32, pid: Option<i32> },
}

impl Principal {
    pub(crate) fn authorize(&self) -> Result<(), CommandError> {
        let Self::Local { uid, .. } = *self;
        if uid == 0 || uid == geteuid().as_raw() {
            return Ok(());
        }
        Err(CommandError::Denied(
            "permission denied: only root and the master's own user may control it".into(),
        ))
    }

    /// Returns the user, with the person behind it: `root (alice)` after sudo. This may block.
    pub(super) fn name(&self) -> String {
        let Self::Local { uid, pid } = *self;
        Person::behind(uid, pid).name()
    }

    /// Returns what is known without looking anything up.
    pub(super) fn number(&self) -> String {
        let Self::Local { uid, .. } = self;
        uid.to_string()
    }
}
