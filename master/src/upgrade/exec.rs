//! Runs another binary in this process, and tells it where the hand-over is.

use std::env;
use std::ffi::{CString, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{self, PathBuf};

use rustix::fs::{MemfdFlags, memfd_create};

use super::hand_over;
use crate::format::v1::HandOver;
use crate::sys::os::Exec;

/// The value is `PID:HAND_OVER:OLD_BINARY`, where the last two are descriptors. The pid is there
/// because plug-ins inherit the environment.
pub(super) const HAND_OVER_VARIABLE: &str = "SALTERN_HAND_OVER";
/// The value says why the new binary has given way to the old one.
pub(super) const FAILURE_VARIABLE: &str = "SALTERN_UPGRADE_FAILURE";

/// The two descriptors that every binary of an upgrade is given.
#[derive(Clone, Copy)]
pub(super) struct UpgradeFds {
    pub(super) hand_over: RawFd,
    pub(super) old_binary: RawFd,
}

/// The binary by the name that the master was started under, so that a link which is moved counts.
pub(crate) fn binary_path() -> io::Result<PathBuf> {
    let name = PathBuf::from(env::args_os().next().unwrap_or_default());
    if name.components().count() > 1 {
        return path::absolute(name);
    }
    let on_path = env::var_os("PATH").and_then(|dirs| {
        env::split_paths(&dirs).map(|dir| dir.join(&name)).find(|path| path.is_file())
    });
    on_path.map_or_else(env::current_exe, path::absolute)
}

/// Runs `binary` on the hand-over. This returns only if that fails.
pub(crate) fn depart(binary: &File, old_binary: &File, hand_over: &HandOver) -> io::Error {
    let attempt = || {
        let packed = in_memory(&hand_over::encode(hand_over).map_err(io::Error::other)?)?;
        let fds = UpgradeFds { hand_over: packed.as_raw_fd(), old_binary: old_binary.as_raw_fd() };
        let exec = prepare(binary.as_raw_fd(), fds, hand_over::descriptors(hand_over), None)?;
        log::logger().flush();
        Ok(exec.run())
    };
    attempt().unwrap_or_else(|error| error)
}

/// Prepares this command line again, with `binary` as the program. `descriptors` stay open.
pub(super) fn prepare(
    binary: RawFd,
    fds: UpgradeFds,
    mut descriptors: Vec<RawFd>,
    failure: Option<&str>,
) -> io::Result<Exec> {
    let mut variables: Vec<(OsString, OsString)> = env::vars_os()
        .filter(|(name, _)| name != HAND_OVER_VARIABLE && name != FAILURE_VARIABLE)
        .collect();
    let place = format!("{}:{}:{}", std::process::id(), fds.hand_over, fds.old_binary);
    variables.push((HAND_OVER_VARIABLE.into(), place.into()));
    if let Some(failure) = failure {
        variables.push((FAILURE_VARIABLE.into(), failure.replace('\0', " ").into()));
    }

    let c_string = |text: OsString| CString::new(text.into_vec());
    let environment = variables
        .into_iter()
        .map(|(name, value)| c_string([name, value].join("=".as_ref())))
        .collect::<Result<_, _>>()?;
    let arguments = env::args_os().map(c_string).collect::<Result<_, _>>()?;
    descriptors.extend([fds.hand_over, fds.old_binary]);
    Ok(Exec::new(CString::new(path_of(binary))?, arguments, environment, descriptors))
}

pub(super) fn in_memory(content: &[u8]) -> io::Result<File> {
    let mut file = File::from(memfd_create(c"saltern-hand-over", MemfdFlags::CLOEXEC)?);
    file.write_all(content)?;
    Ok(file)
}

pub(super) fn path_of(descriptor: RawFd) -> String {
    format!("/proc/self/fd/{descriptor}")
}
