//! The person behind a process on this machine.

use std::fs;

use nix::unistd::{Uid, User, geteuid};

/// The kernel gives this as the login of a process that has none.
const NO_LOGIN: u32 = u32::MAX;

#[derive(Clone, Debug)]
pub struct Person {
    uid: u32,
    /// The account that logged in, which neither sudo nor su changes.
    login: Option<u32>,
    sudo_user: Option<String>,
}

impl Person {
    /// This reads `/proc`, so it must be called while the process runs.
    pub fn behind(uid: u32, pid: Option<i32>) -> Self {
        let read = |pid: i32, name| fs::read(format!("/proc/{pid}/{name}")).ok();
        let login = pid.and_then(|pid| str::from_utf8(&read(pid, "loginuid")?).ok()?.parse().ok());
        let sudo_user_of = |pid| {
            let environment = read(pid, "environ")?;
            let mut variables = environment.split(|byte| *byte == 0);
            let name = variables.find_map(|variable| variable.strip_prefix(b"SUDO_USER="))?;
            Some(String::from_utf8_lossy(name).into())
        };
        // Anyone can set that variable, so it counts only where sudo has done its work. Salt's
        // commands overwrite their environment with their titles, so the shell's counts too.
        let sudo_user = pid
            .filter(|_| uid == 0)
            .and_then(|pid| sudo_user_of(pid).or_else(|| sudo_user_of(Self::parent_of(pid)?)));
        Self { uid, login: login.filter(|login| ![uid, NO_LOGIN].contains(login)), sudo_user }
    }

    pub fn parent_of(pid: i32) -> Option<i32> {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        status.lines().find_map(|line| line.strip_prefix("PPid:"))?.trim().parse().ok()
    }

    pub fn behind_this_process() -> Self {
        Self::behind(geteuid().as_raw(), i32::try_from(std::process::id()).ok())
    }

    /// Returns the account, and the person if that is someone else: `root (alice)`. This may
    /// block, because accounts can be kept on a server.
    pub fn name(&self) -> String {
        let account = account_name(self.uid);
        match self.real_name().filter(|person| *person != account) {
            Some(person) => format!("{account} ({person})"),
            None => account,
        }
    }

    pub fn real_name(&self) -> Option<String> {
        self.login.map(account_name).or_else(|| self.sudo_user.clone())
    }
}

fn account_name(uid: u32) -> String {
    match User::from_uid(Uid::from_raw(uid)) {
        Ok(Some(user)) => user.name,
        _ => uid.to_string(),
    }
}
