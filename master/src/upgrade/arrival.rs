//! The new binary's first moments.
//!
//! Until it commits, it touches no connection and closes nothing. So the old binary can be given
//! the same hand-over back.

use std::collections::HashMap;
use std::os::fd::{OwnedFd, RawFd};
use std::{env, fs, io, thread};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, alarm};

use super::exec::{self, FAILURE_VARIABLE, HAND_OVER_VARIABLE, UpgradeFds};
use super::{UpgradeOutcome, hand_over};
use crate::format::v1::HandOver;
use crate::sys::os::{self, Exec, ExecOnCrash};

/// A minion gives up on a return after about 15 s.
const DEADLINE_SECONDS: u32 = 8;

pub(crate) struct Arrival {
    pub(crate) hand_over: HandOver,
    /// Why the new binary gave up, if this is the old binary again.
    failure: Option<String>,
    fds: UpgradeFds,
    descriptors: HashMap<RawFd, OwnedFd>,
    /// This runs the old binary if the new one crashes or hangs.
    exec_on_crash: Option<ExecOnCrash>,
}

/// What an [`Arrival`] gives up once there is no way back.
pub(crate) struct Arrived {
    pub(crate) hand_over: HandOver,
    pub(crate) outcome: UpgradeOutcome,
    /// The descriptors that the hand-over names, by their numbers.
    pub(crate) descriptors: HashMap<RawFd, OwnedFd>,
}

impl Arrival {
    /// Returns `None` on an ordinary start. This must come before any file is opened.
    pub(crate) fn find() -> Result<Option<Self>> {
        let variable = env::var(HAND_OVER_VARIABLE).unwrap_or_default();
        let Some(numbers) = variable.strip_prefix(&format!("{}:", std::process::id())) else {
            return Ok(None);
        };
        alarm::cancel();
        let (packed, old_binary) =
            numbers.split_once(':').context("the old binary was not handed over")?;
        let fds = UpgradeFds { hand_over: packed.parse()?, old_binary: old_binary.parse()? };
        let failure = env::var(FAILURE_VARIABLE).ok();

        let decoded = hand_over::decode(&fs::read(exec::path_of(fds.hand_over))?);
        if let (Err(cause), None) = (&decoded, &failure) {
            // Every descriptor is still as it came, so none has to be named.
            exec::prepare(fds.old_binary, fds, Vec::new(), Some(&format!("{cause:#}")))?.run();
        }
        let hand_over = decoded?;
        let numbers = hand_over::descriptors(&hand_over);
        let descriptors =
            os::handed_over(numbers.into_iter().chain([fds.hand_over, fds.old_binary]).collect())?;

        let mut arrival = Self { hand_over, failure, fds, descriptors, exec_on_crash: None };
        if arrival.failure.is_none() {
            let way_back = arrival.way_back("the new binary crashed or hung as it took over")?;
            arrival.exec_on_crash = Some(ExecOnCrash::new(way_back)?);
            alarm::set(DEADLINE_SECONDS);
        }
        // The kernel names a process after the path that it was run by.
        let _ = nix::sys::prctl::set_name(c"saltern");
        reap_old_children();
        Ok(Some(arrival))
    }

    pub(crate) fn duplicate(&self, descriptor: RawFd) -> io::Result<OwnedFd> {
        self.descriptors.get(&descriptor).ok_or(io::ErrorKind::NotFound)?.try_clone()
    }

    /// Runs the old binary, if there is one to go back to.
    pub(crate) fn fall_back(&self, cause: &anyhow::Error) {
        if self.exec_on_crash.is_some()
            && let Ok(exec) = self.way_back(&format!("{cause:#}"))
        {
            alarm::cancel();
            log::logger().flush();
            log::error!("cannot go back to the old binary: {}", exec.run());
        }
    }

    /// There is no way back after this.
    pub(crate) fn commit(self) -> Arrived {
        alarm::cancel();
        Arrived {
            hand_over: self.hand_over,
            outcome: self.failure.map_or(UpgradeOutcome::Upgraded, UpgradeOutcome::FellBack),
            descriptors: self.descriptors,
        }
    }

    fn way_back(&self, failure: &str) -> io::Result<Exec> {
        let descriptors = hand_over::descriptors(&self.hand_over);
        exec::prepare(self.fds.old_binary, self.fds, descriptors, Some(failure))
    }
}

/// Kills the old binary's workers. Its plug-in hosts are left to end when their calls do.
fn reap_old_children() {
    let list = format!("/proc/self/task/{}/children", std::process::id());
    let children = fs::read_to_string(list).unwrap_or_default();
    for child in children.split_whitespace().filter_map(|pid| pid.parse().ok()).map(Pid::from_raw) {
        let command_line = fs::read(format!("/proc/{child}/cmdline")).unwrap_or_default();
        if command_line.starts_with(b"saltern\0") {
            let _ = kill(child, Signal::SIGKILL);
        }
        let _ = thread::Builder::new().name("reaper".into()).spawn(move || waitpid(child, None));
    }
}
