//! The host's main process, which forks for each call.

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
use saltern_common::framed;

const START_DEADLINE: Duration = Duration::from_secs(60);

pub(crate) struct Process {
    pub(crate) pid: u32,
    control: UnixStream,
    /// The value is `pid` until the process has ended, and then zero or the id of its replacement.
    running_pid: Arc<AtomicU32>,
}

impl Process {
    pub(crate) fn start(
        python: &Path,
        script: &Path,
        running_pid: &Arc<AtomicU32>,
    ) -> Result<Self> {
        let (control, theirs) = UnixStream::pair()?;
        let mut child = Command::new(python)
            .arg(script)
            .env_remove("NOTIFY_SOCKET")
            .process_group(0)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            .stderr(Stdio::piped())
            .spawn()?;
        let pid = child.id();
        running_pid.store(pid, Ordering::SeqCst);

        let new_thread = || thread::Builder::new().name("plug-in host".into());
        let stderr = child.stderr.take();
        let relay = new_thread().spawn(move || stderr.map(relay_log).unwrap_or_default())?;
        let pid_to_clear = Arc::clone(running_pid);
        new_thread().spawn(move || {
            let _ = child.wait();
            let _ = pid_to_clear.compare_exchange(pid, 0, Ordering::SeqCst, Ordering::SeqCst);
        })?;

        control.set_read_timeout(Some(START_DEADLINE))?;
        let greeting = framed::receive(&control);
        let process = Self { pid, control, running_pid: Arc::clone(running_pid) };
        match greeting {
            Ok(Some(greeting)) => match greeting.text("error") {
                Some(error) => Err(anyhow!("{error}")),
                None => Ok(process),
            },
            // The last line of its log gives the cause, such as that there is no module `salt`.
            Ok(None) => Err(anyhow!("it ended: {}", relay.join().unwrap_or_default())),
            Err(error) => {
                process.kill();
                Err(error.into())
            }
        }
    }

    /// Opens a connection, for which the process will fork. If it `prepares`, it first reads the
    /// call, and builds what that needs and later calls can share.
    pub(crate) fn connect(&self, prepares: bool) -> Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let descriptors = [theirs.as_raw_fd()];
        let flags = MsgFlags::MSG_NOSIGNAL | MsgFlags::MSG_DONTWAIT;
        let rights = [ControlMessage::ScmRights(&descriptors)];
        let order = if prepares { b"p" } else { b"c" };
        sendmsg::<()>(self.control.as_raw_fd(), &[IoSlice::new(order)], &rights, flags, None)?;
        Ok(ours)
    }

    /// Kills the main process. Its open calls go on.
    pub(crate) fn kill(&self) {
        if self.running_pid.load(Ordering::SeqCst) == self.pid {
            let _ = kill(Pid::from_raw(self.pid as i32), Signal::SIGKILL);
        }
    }
}

/// Copies the host's log into ours until it ends, and returns its last line. A line with no level
/// in front is something that a plug-in printed.
fn relay_log(stream: ChildStderr) -> String {
    let mut stream = BufReader::new(stream);
    let mut line = Vec::new();
    let mut last = String::new();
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
