//! The new binary's first moments. Until it commits, it touches no connection and closes nothing, so
//! the old binary can be given the same hand-over back.

use std::collections::HashMap;
use std::os::fd::{OwnedFd, RawFd};
use std::{env, fs, io, thread};

use anyhow::{Context, Result};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, alarm};

use super::{FAILURE, HAND_OVER, HandOver, exec, path_of};
use crate::os::{self, Parachute};

/// In seconds. A minion gives up on a return after about 15.
const DEADLINE: u32 = 8;

pub(crate) struct Arrival {
    pub(crate) hand_over: HandOver,
    /// Set if this is the old binary again.
    pub(crate) failure: Option<String>,
    packed: RawFd,
    old_binary: RawFd,
    descriptors: HashMap<RawFd, OwnedFd>,
    parachute: Option<Parachute>,
}

impl Arrival {
    /// `None` on an ordinary start. Must come before any file is opened.
    pub(crate) fn find() -> Result<Option<Self>> {
        let variable = env::var(HAND_OVER).unwrap_or_default();
        let Some(numbers) = variable.strip_prefix(&format!("{}:", std::process::id())) else {
            return Ok(None);
        };
        alarm::cancel();
        let (packed, old_binary) =
            numbers.split_once(':').context("the old binary was not handed over")?;
        let (packed, old_binary, failure) =
            (packed.parse()?, old_binary.parse()?, env::var(FAILURE).ok());
        let hand_over = HandOver::decode(&fs::read(path_of(packed))?);
        if let (Err(cause), None) = (&hand_over, &failure) {
            // Every descriptor is still as it came.
            exec(old_binary, [packed, old_binary], Vec::new(), Some(&format!("{cause:#}")))?.run();
        }
        let hand_over = hand_over?;
        let descriptors =
            os::handed_over(hand_over.descriptors().chain([packed, old_binary]).collect())?;
        let mut arrival =
            Self { hand_over, failure, packed, old_binary, descriptors, parachute: None };
        if arrival.failure.is_none() {
            arrival.parachute = Some(Parachute::new(
                arrival.way_back("the new binary crashed or hung as it took over")?,
            )?);
            alarm::set(DEADLINE);
        }
        // The kernel names a process after the path that it was run by.
        let _ = nix::sys::prctl::set_name(c"saltern");
        see_to_children();
        Ok(Some(arrival))
    }

    pub(crate) fn copy(&self, descriptor: RawFd) -> io::Result<OwnedFd> {
        self.descriptors.get(&descriptor).ok_or(io::ErrorKind::NotFound)?.try_clone()
    }

    /// Runs the old binary, if there is one to go back to.
    pub(crate) fn fall_back(&self, cause: &anyhow::Error) {
        if let (Some(_), Ok(exec)) = (&self.parachute, self.way_back(&format!("{cause:#}"))) {
            alarm::cancel();
            log::logger().flush();
            log::error!("cannot go back to the old binary: {}", exec.run());
        }
    }

    /// There is no way back after this.
    pub(crate) fn commit(self) -> (HandOver, Option<String>, HashMap<RawFd, OwnedFd>) {
        alarm::cancel();
        (self.hand_over, self.failure, self.descriptors)
    }

    fn way_back(&self, failure: &str) -> Result<os::Exec> {
        Ok(exec(
            self.old_binary,
            [self.packed, self.old_binary],
            self.hand_over.descriptors().collect(),
            Some(failure),
        )?)
    }
}

/// The old binary's workers are ended. Its plug-in hosts end when their calls do.
fn see_to_children() {
    let children = fs::read_to_string(format!("/proc/self/task/{}/children", std::process::id()))
        .unwrap_or_default();
    for child in children.split_whitespace().filter_map(|pid| pid.parse().ok()).map(Pid::from_raw) {
        if fs::read(format!("/proc/{child}/cmdline"))
            .is_ok_and(|line| line.starts_with(b"saltern\0"))
        {
            let _ = kill(child, Signal::SIGKILL);
        }
        let _ = thread::Builder::new().name("reaper".into()).spawn(move || waitpid(child, None));
    }
}
