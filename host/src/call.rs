//! One call, in a process of its own that the kernel kills when this end is dropped.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::errno::Errno;
use nix::sys::signal::{Signal, killpg};
use nix::sys::socket::{MsgFlags, recv};
use nix::unistd::Pid;
use saltern_common::ipc::Call;
use saltern_common::{Map, Value, map, msgpack, python};
use tempfile::TempDir;

use crate::process::Process;

/// For the fork, and for the rest of a message that has begun.
const STALL: Duration = Duration::from_secs(10);
const MAX_MESSAGE: usize = 64 << 20;

pub struct OpenCall {
    pub pid: u32,
    connection: UnixStream,
    _dir: Option<Arc<TempDir>>,
}

pub enum Heard {
    Nothing,
    Note(Value),
    Result(Value),
}

impl OpenCall {
    pub(crate) fn begin(process: &Process, dir: &Arc<TempDir>, call: &Call) -> Result<Self> {
        let mut connection = process.connect()?;
        connection.set_read_timeout(Some(STALL))?;
        connection.set_write_timeout(Some(STALL))?;
        let packed = msgpack::encode_map(&map! {
            "name" => &call.name,
            "arguments" => call.arguments()?,
            "log_level" => log::max_level().as_str(),
        });
        connection.write_all(&[&(packed.len() as u32).to_be_bytes()[..], &packed].concat())?;
        let pid = receive(&mut connection)?.and_then(|greeting| greeting.field("pid").as_int());
        Ok(Self {
            pid: pid.context("it did not take a call")?,
            connection,
            _dir: Some(Arc::clone(dir)),
        })
    }

    /// One that the binary before an upgrade began.
    pub fn carried_over(connection: OwnedFd) -> Self {
        Self { pid: 0, connection: connection.into(), _dir: None }
    }

    pub fn descriptor(&self) -> RawFd {
        self.connection.as_raw_fd()
    }

    /// An error ends the call.
    pub fn listen(&mut self, limit: Duration) -> Result<Heard> {
        self.connection.set_read_timeout(Some(limit.max(Duration::from_millis(1))))?;
        if let Err(Errno::EAGAIN | Errno::EINTR) =
            recv(self.descriptor(), &mut [0], MsgFlags::MSG_PEEK)
        {
            return Ok(Heard::Nothing);
        }
        self.connection.set_read_timeout(Some(STALL))?;
        let mut message = receive(&mut self.connection)?.context("its process died")?;
        if let Some(error) = message.get("error") {
            bail!("{}", python::str(error));
        }
        Ok(if message.contains_key("note") {
            Heard::Note(message.take("note"))
        } else {
            Heard::Result(message.take("result"))
        })
    }

    pub fn finish(&mut self, limit: Duration) -> Result<Value> {
        self.follow(limit, drop)
    }

    pub fn follow(&mut self, limit: Duration, mut on_note: impl FnMut(Value)) -> Result<Value> {
        let began = Instant::now();
        while let Some(left) = limit.checked_sub(began.elapsed()) {
            match self.listen(left)? {
                Heard::Nothing => {}
                Heard::Note(note) => on_note(note),
                Heard::Result(result) => return Ok(result),
            }
        }
        bail!("it took more than {} s, and was killed", limit.as_secs_f64())
    }

    /// Asks it to end, and kills it after `grace`.
    pub fn stop(mut self, grace: Duration) {
        if self.pid != 0 {
            let _ = killpg(Pid::from_raw(self.pid as i32), Signal::SIGTERM);
        }
        let _ = self.finish(grace);
    }
}

/// `None` if the other end has closed.
pub(crate) fn receive(stream: &mut UnixStream) -> Result<Option<Map>> {
    let mut length = [0; 4];
    match stream.read_exact(&mut length) {
        Err(error)
            if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) =>
        {
            return Ok(None);
        }
        read => read.context("it does not answer")?,
    }
    let length = u32::from_be_bytes(length) as usize;
    ensure!(length <= MAX_MESSAGE, "its answer is larger than {} MiB", MAX_MESSAGE >> 20);
    let mut packed = vec![0; length];
    stream.read_exact(&mut packed).context("its answer broke off")?;
    Ok(Some(msgpack::decode_map(&packed)?))
}
