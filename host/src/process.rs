//! The process that forks.

use std::io::{BufRead, BufReader, IoSlice, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{ChildStderr, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow};
use nix::sys::signal::{Signal, kill};
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use nix::unistd::Pid;
use saltern_common::child_log::{ChildLog, MAX_LINE};

use crate::call::receive;

const START_DEADLINE: Duration = Duration::from_secs(60);

pub(crate) struct Process {
    pub(crate) pid: u32,
    control: UnixStream,
    /// Holds `pid` until the process has ended.
    living: Arc<AtomicU32>,
}

impl Process {
    pub(crate) fn start(python: &Path, script: &Path, living: &Arc<AtomicU32>) -> Result<Self> {
        let (mut control, theirs) = UnixStream::pair()?;
        let mut child = Command::new(python)
            .arg(script)
            .env_remove("NOTIFY_SOCKET")
            .process_group(0)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        let (pid, until_ended, lines) = (child.id(), Arc::clone(living), child.stderr.take());
        living.store(pid, Ordering::SeqCst);
        let named = || thread::Builder::new().name("plug-in host".into());
        let relay = named().spawn(move || lines.map(relay_log).unwrap_or_default())?;
        named().spawn(move || {
            let _ = child.wait();
            let _ = until_ended.compare_exchange(pid, 0, Ordering::SeqCst, Ordering::SeqCst);
        })?;
        control.set_read_timeout(Some(START_DEADLINE))?;
        let greeting = receive(&mut control);
        let process = Self { pid, control, living: Arc::clone(living) };
        match greeting {
            Ok(Some(greeting)) => {
                greeting.text("error").map_or(Ok(process), |error| Err(anyhow!("{error}")))
            }
            // Its last words say why, such as that there is no module `salt`.
            Ok(None) => Err(anyhow!("it ended: {}", relay.join().unwrap_or_default())),
            Err(error) => {
                process.kill();
                Err(error)
            }
        }
    }

    /// A connection for which the process will fork.
    pub(crate) fn connect(&self) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let (descriptors, flags) =
            ([theirs.as_raw_fd()], MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT);
        let rights = [ControlMessage::ScmRights(&descriptors)];
        sendmsg::<()>(self.control.as_raw_fd(), &[IoSlice::new(b"c")], &rights, flags, None)?;
        Ok(ours)
    }

    /// Its open calls go on.
    pub(crate) fn kill(&self) {
        if self.living.load(Ordering::SeqCst) == self.pid {
            let _ = kill(Pid::from_raw(self.pid as i32), Signal::SIGKILL);
        }
    }
}

/// Gives the last line. One with no level in front is something that a plug-in printed.
fn relay_log(stream: ChildStderr) -> String {
    let (mut stream, mut line, mut last) = (BufReader::new(stream), Vec::new(), String::new());
    let mut child = ChildLog::default();
    while let Ok(1..) = (&mut stream).take(MAX_LINE as u64).read_until(b'\n', &mut line) {
        if let Some((level, message)) = child.read(&line, log::Level::Info) {
            log::log!(level, "Salt: {message}");
            last = message;
        }
        line.clear();
    }
    last
}
