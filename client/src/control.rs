//! A client of the control socket.

use std::io::{BufRead, BufReader, ErrorKind, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};
use nix::unistd::{User, geteuid};
use saltern_config::{Files, Whereabouts};
use saltern_protocol::{Command, Site, VERSION, locator, socket_path};
use serde::de::DeserializeOwned;

/// Longer than the master's own deadlines, so that it is the one to say what is slow.
const PATIENCE: Duration = Duration::from_secs(330);

#[derive(Debug, thiserror::Error)]
#[error("no master is running for {}; start one, or name its directory with -c", .0.display())]
pub struct NoMaster(pub PathBuf);

#[derive(Debug, thiserror::Error)]
#[error("permission denied: only root and the master's own user may control it")]
struct Denied;

pub struct Control(BufReader<UnixStream>, PathBuf);

impl Control {
    /// Finds the master of `config_dir` even if its files are broken, or have moved `sock_dir`.
    pub fn connect(config_dir: &Path) -> Result<Self> {
        let whereabouts = Whereabouts::guess(&Files::read(config_dir));
        let stream = match Self::by_locator(config_dir, &whereabouts) {
            Some(stream) => stream,
            None => Self::by_path(config_dir, &whereabouts)?,
        };
        stream.set_read_timeout(Some(PATIENCE))?;
        Ok(Self(BufReader::new(stream), config_dir.into()))
    }

    /// Anyone can take an abstract address, so it counts only if the right user listens there.
    fn by_locator(config_dir: &Path, whereabouts: &Whereabouts) -> Option<UnixStream> {
        let stream = UnixStream::connect_addr(&locator(config_dir).ok()?).ok()?;
        let listener = getsockopt(&stream, PeerCredentials).ok()?.uid();
        let named = || User::from_name(whereabouts.user.as_ref()?).ok()?;
        ([0, geteuid().as_raw()].contains(&listener)
            || named().is_some_and(|user| user.uid.as_raw() == listener))
        .then_some(stream)
    }

    fn by_path(config_dir: &Path, whereabouts: &Whereabouts) -> Result<UnixStream> {
        match UnixStream::connect(socket_path(&whereabouts.sock_dir)) {
            Ok(stream) => Ok(stream),
            Err(error) if error.kind() == ErrorKind::PermissionDenied => Err(Denied.into()),
            Err(_) => Err(NoMaster(config_dir.into()).into()),
        }
    }

    /// Empty if the master has hung up.
    fn exchange(&mut self, request: &serde_json::Value) -> Result<String> {
        // A master that refuses us says why and hangs up, so there may be an answer even if this fails.
        let _ = self.0.get_mut().write_all(format!("{request}\n").as_bytes());
        let mut line = String::new();
        match self.0.read_line(&mut line) {
            Err(error) if error.kind() != ErrorKind::ConnectionReset => {
                Err(error).context("the master does not answer")
            }
            _ => Ok(line),
        }
    }

    /// The master holds this connection until it ends.
    pub fn wait_for_end(mut self) -> Result<()> {
        self.0.fill_buf().context("the master is still running").map(drop)
    }

    pub fn ask<Answer: DeserializeOwned>(&mut self, command: &Command) -> Result<Answer> {
        let mut request = serde_json::to_value(command)?;
        request["version"] = VERSION.into();
        let mut line = self.exchange(&request)?;
        if line.is_empty()
            && let Ok(again) = Self::connect(&self.1)
        {
            ensure!(
                command.is_repeatable(),
                "the master was upgraded or restarted before it answered; see whether this took effect"
            );
            *self = again;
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
}

/// As the running master has it, or else as the files do.
pub fn site(config_dir: &Path) -> Result<Site> {
    match Control::connect(config_dir).and_then(|mut control| control.ask(&Command::Site {})) {
        Err(error) if error.is::<NoMaster>() || error.is::<Denied>() => {
            Ok(Site::of(&saltern_host::compile(Files::read(config_dir), config_dir)?.config))
        }
        answer => answer,
    }
}
