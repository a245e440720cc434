//! One call to the plug-in host. It runs in a process of its own, which the kernel kills when this
//! end is dropped.

use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::errno::Errno;
use nix::sys::signal::{Signal, killpg};
use nix::sys::socket::{MsgFlags, recv};
use nix::unistd::Pid;
use saltern_common::ipc::{Call, PIECES_CALL};
use saltern_common::{Value, framed, map, python};
use tempfile::TempDir;

use crate::process::Process;

/// The longest wait for the fork, and for the rest of a message that has begun.
const STALL_LIMIT: Duration = Duration::from_secs(10);

/// A call that has begun. Dropping it kills the call's process.
pub struct OpenCall {
    /// The call's process, or zero for a call that is inherited.
    pub pid: u32,
    connection: UnixStream,
    /// Keeps the host's files on disk while the call runs.
    _dir: Option<Arc<TempDir>>,
}

/// What a call has sent during one wait.
pub enum CallUpdate {
    /// The wait has ended without a message.
    Nothing,
    /// The call has sent an interim message, and goes on.
    Note(Value),
    /// The call has returned this value.
    Result(Value),
}

impl OpenCall {
    pub(crate) fn begin(process: &Process, dir: &Arc<TempDir>, call: &Call) -> Result<Self> {
        let connection = process.connect(call.name == PIECES_CALL)?;
        connection.set_read_timeout(Some(STALL_LIMIT))?;
        connection.set_write_timeout(Some(STALL_LIMIT))?;

        let message = map! {
            "name" => &call.name,
            "arguments" => call.arguments()?,
            "log_level" => log::max_level().as_str(),
        };
        framed::send(&connection, &message)?;

        let greeting = framed::receive(&connection)?;
        let pid = greeting.and_then(|greeting| greeting.field("pid").as_int());
        let pid = pid.context("it did not take a call")?;
        Ok(Self { pid, connection, _dir: Some(Arc::clone(dir)) })
    }

    /// Takes over a call that the previous binary began before an upgrade.
    pub fn inherited(connection: OwnedFd) -> Self {
        Self { pid: 0, connection: connection.into(), _dir: None }
    }

    /// Returns the socket of the call, for an upgrade to hand over.
    pub fn descriptor(&self) -> RawFd {
        self.connection.as_raw_fd()
    }

    /// Waits up to `limit` for the next message. After an error the call is over.
    pub fn listen(&mut self, limit: Duration) -> Result<CallUpdate> {
        self.connection.set_read_timeout(Some(limit.max(Duration::from_millis(1))))?;
        let peeked = recv(self.descriptor(), &mut [0], MsgFlags::MSG_PEEK);
        if matches!(peeked, Err(Errno::EAGAIN | Errno::EINTR)) {
            return Ok(CallUpdate::Nothing);
        }
        self.connection.set_read_timeout(Some(STALL_LIMIT))?;
        let mut message = framed::receive(&self.connection)?.context("its process died")?;
        if let Some(error) = message.get("error") {
            bail!("{}", python::str(error));
        }
        Ok(if message.contains_key("note") {
            CallUpdate::Note(message.take("note"))
        } else {
            CallUpdate::Result(message.take("result"))
        })
    }

    /// Waits up to `limit` for the result, and ignores any notes.
    pub fn finish(&mut self, limit: Duration) -> Result<Value> {
        self.follow(limit, drop)
    }

    /// Waits up to `limit` for the result, and passes each note to `on_note`.
    pub fn follow(&mut self, limit: Duration, mut on_note: impl FnMut(Value)) -> Result<Value> {
        let began = Instant::now();
        while let Some(left) = limit.checked_sub(began.elapsed()) {
            match self.listen(left)? {
                CallUpdate::Nothing => {}
                CallUpdate::Note(note) => on_note(note),
                CallUpdate::Result(result) => return Ok(result),
            }
        }
        bail!("it took more than {} s, and was killed", limit.as_secs_f64())
    }

    /// Asks the call to end, and kills it after `grace`.
    pub fn stop(mut self, grace: Duration) {
        if self.pid != 0 {
            let _ = killpg(Pid::from_raw(self.pid as i32), Signal::SIGTERM);
        }
        let _ = self.finish(grace);
    }
}

// The old name stays for programs that use it.
impl OpenCall {
    #[doc(hidden)]
    pub fn carried_over(connection: OwnedFd) -> Self {
        Self::inherited(connection)
    }
}
