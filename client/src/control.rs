//! A client of the control socket.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::{Uid, User, geteuid};
use saltern_config::{Files, SalvagedPaths};
use saltern_protocol::{ClientSettings, Command, VERSION, locator, socket_path};
use serde::de::DeserializeOwned;

/// This is longer than the master's own deadlines, so that the master gets to say what is slow.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(330);

/// The error for a configuration directory whose master is not running.
#[derive(Debug, thiserror::Error)]
#[error("no master is running for {}; start one, or name its directory with -c", .0.display())]
pub struct NoMaster(pub PathBuf);

#[derive(Debug, thiserror::Error)]
#[error("permission denied: only root and the master's own user may control it")]
struct Denied;

/// A connection to the control socket.
pub struct Control {
    stream: BufReader<UnixStream>,
    config_dir: PathBuf,
    timeout: Duration,
}

impl Control {
    /// Finds the master of `config_dir`, even if its files are broken or name another `sock_dir`.
    pub fn connect(config_dir: &Path) -> Result<Self> {
        let salvaged = SalvagedPaths::guess(&Files::read(config_dir));
        let stream = match connect_by_locator(config_dir, salvaged.user.as_deref()) {
            Some(stream) => stream,
            None => connect_by_path(config_dir, &salvaged.sock_dir)?,
        };
        stream.set_read_timeout(Some(ANSWER_TIMEOUT))?;
        Ok(Self {
            stream: BufReader::new(stream),
            config_dir: config_dir.into(),
            timeout: ANSWER_TIMEOUT,
        })
    }

    /// Waits this long for each answer from now on.
    pub fn set_timeout(&mut self, timeout: Duration) -> Result<()> {
        self.timeout = timeout;
        Ok(self.stream.get_ref().set_read_timeout(Some(timeout))?)
    }

    /// Sends a command and waits for its answer. If an upgrade closes the connection first, a
    /// command that is safe to repeat is sent once more.
    pub fn ask<Answer: DeserializeOwned>(&mut self, command: &Command) -> Result<Answer> {
        let mut request = serde_json::to_value(command)?;
        request["version"] = VERSION.into();

        let mut line = self.exchange(&request)?;
        if line.is_empty()
            && let Ok(reconnected) = Self::connect(&self.config_dir)
        {
            ensure!(
                command.is_repeatable(),
                "the master was upgraded or restarted before it answered; \
                 see whether this took effect"
            );
            self.stream = reconnected.stream;
            self.set_timeout(self.timeout)?;
            line = self.exchange(&request)?;
        }
        ensure!(!line.is_empty(), "the master stopped before it answered");

        let answer: serde_json::Value = serde_json::from_str(&line)?;
        match answer["error"].as_str() {
            Some(_) if answer["denied"] == true => Err(Denied.into()),
            Some(error) => bail!("{error}"),
            None => Ok(serde_json::from_value(answer)?),
        }
    }

    /// Waits for a stopping master to exit. The master keeps the connection open until then.
    pub fn wait_for_end(mut self) -> Result<()> {
        self.stream.fill_buf().context("the master is still running")?;
        Ok(())
    }

    /// Sends a request and returns the answer's line, which is empty if the master has hung up.
    fn exchange(&mut self, request: &serde_json::Value) -> Result<String> {
        // A master that refuses a client says why and hangs up, so there may be an answer to read
        // even if the write fails.
        let _ = self.stream.get_mut().write_all(format!("{request}\n").as_bytes());

        let mut line = String::new();
        match self.stream.read_line(&mut line) {
            Err(error) if error.kind() != ErrorKind::ConnectionReset => {
                Err(error).context("the master does not answer")
            }
            _ => Ok(line),
        }
    }
}

/// Anyone can bind an abstract address, so the listener must be root, this user or `master_user`.
fn connect_by_locator(config_dir: &Path, master_user: Option<&str>) -> Option<UnixStream> {
    let address = locator(config_dir).ok()?;
    let stream = UnixStream::connect_addr(&address).ok()?;
    let listener = Uid::from_raw(getsockopt(&stream, PeerCredentials).ok()?.uid());
    let is_trusted = listener.is_root()
        || listener == geteuid()
        || master_user.and_then(uid_of) == Some(listener);
    is_trusted.then_some(stream)
}

fn uid_of(name: &str) -> Option<Uid> {
    let user = User::from_name(name).ok()??;
    Some(user.uid)
}

fn connect_by_path(config_dir: &Path, sock_dir: &Path) -> Result<UnixStream> {
    match UnixStream::connect(socket_path(sock_dir)) {
        Ok(stream) => Ok(stream),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(Denied.into()),
        Err(_) => Err(NoMaster(config_dir.into()).into()),
    }
}

/// Whether anything answers on the event bus. If saltern does not run, that is salt-master.
#[doc(hidden)]
pub fn has_event_bus(config_dir: &Path) -> bool {
    let sock_dir = SalvagedPaths::guess(&Files::read(config_dir)).sock_dir;
    UnixStream::connect(sock_dir.join(saltern_protocol::EVENT_READER_SOCKET)).is_ok()
}

/// Asks the running master for its settings, or reads them from the files if no master is running
/// or this user may not ask it.
pub fn client_settings(config_dir: &Path) -> Result<ClientSettings> {
    match Control::connect(config_dir).and_then(|mut control| control.ask(&Command::Site {})) {
        Err(error) if error.is::<NoMaster>() || error.is::<Denied>() => {
            let loaded = saltern_host::compile(Files::read(config_dir), config_dir)?;
            Ok(ClientSettings::of(&loaded.config))
        }
        answer => answer,
    }
}

// Released programs use this name.
#[doc(hidden)]
pub use client_settings as site;
