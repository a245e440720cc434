//! Who is asking.

use nix::unistd::{Uid, User, geteuid};

use crate::shared::CommandError;

/// The kernel gives this as the login of a process that has none.
const NO_LOGIN: u32 = u32::MAX;

/// Someone whom a front has authenticated.
#[derive(Clone, Copy)]
pub(crate) enum Principal {
    /// A process on this machine, as the kernel names it.
    Local { uid: u32, pid: Option<i32> },
    /// Another master of the cluster, which has authenticated its own user.
    OtherMaster,
}

impl Principal {
    pub(crate) fn authorize(self) -> Result<(), CommandError> {
        let Self::Local { uid, .. } = self else { return Ok(()) };
        if uid == 0 || uid == geteuid().as_raw() {
            return Ok(());
        }
        Err(CommandError::Denied(
            "permission denied: only root and the master's own user may control it".into(),
        ))
    }

    /// Returns the user, with the login behind it where the kernel knows one: `root (alice)` after
    /// sudo. This may block, because accounts can be kept on a server.
    pub(super) fn name(self) -> String {
        let Self::Local { uid, pid } = self else { return "another master".into() };
        match pid.and_then(login_of) {
            Some(login) if login != uid && login != NO_LOGIN => {
                format!("{} ({})", user_name(uid), user_name(login))
            }
            _ => user_name(uid),
        }
    }
}

fn login_of(pid: i32) -> Option<u32> {
    std::fs::read_to_string(format!("/proc/{pid}/loginuid")).ok()?.parse().ok()
}

fn user_name(uid: u32) -> String {
    match User::from_uid(Uid::from_raw(uid)) {
        Ok(Some(user)) => user.name,
        _ => uid.to_string(),
    }
}
