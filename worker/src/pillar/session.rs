//! The connection to the process of the plug-in host that does the pieces of one pillar.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::getsockopt;
use nix::sys::socket::sockopt::PeerCredentials;
use nix::unistd::geteuid;
use saltern_common::crypto::{base64, sha256};
use saltern_common::{Map, Value, framed, msgpack};

/// The process ends when this is dropped.
pub(super) struct Session {
    stream: UnixStream,
    began: Instant,
    limit: Duration,
}

/// Returns a text that tells the arguments of one session from those of another.
pub(super) fn digest(arguments: &Map) -> String {
    base64(&sha256(&msgpack::encode_map(arguments)))
}

impl Session {
    /// `limit` is the time for all its pieces together.
    pub(super) fn connect(address: &Value, limit: Duration) -> Result<Self> {
        let name = address.as_bytes().context("Python gave no address")?;
        let stream = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
        // Any user could have taken the name of a process that has ended.
        let owner = getsockopt(&stream, PeerCredentials)?.uid();
        ensure!(owner == geteuid().as_raw(), "the address of Python belongs to another user");
        stream.set_write_timeout(Some(limit))?;
        Ok(Self { stream, began: Instant::now(), limit })
    }

    pub(super) fn ask(&self, message: &Map) -> Result<Map> {
        let left = self.limit.saturating_sub(self.began.elapsed());
        self.stream.set_read_timeout(Some(left.max(Duration::from_millis(1))))?;
        let answer =
            framed::send(&self.stream, message).and_then(|()| framed::receive(&self.stream));
        match answer {
            Ok(Some(answer)) => Ok(answer),
            // The master's clock for the process has started a moment before this one.
            _ if self.began.elapsed() >= self.limit.mul_f32(0.95) => {
                let seconds = self.limit.as_secs_f64();
                bail!("it took more than {seconds} s, and was killed; see `saltern.python_timeout`")
            }
            Ok(None) => bail!("its process died"),
            Err(error) => Err(error.into()),
        }
    }
}
