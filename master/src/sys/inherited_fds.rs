//! The local sockets and the locks that the master holds for its whole life, upgrades included.

use std::collections::BTreeMap;
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixListener;
use std::path::Path;

use anyhow::{Context, Result};
use saltern_store::disk::{self, At};

use super::dirs::set_mode;

/// The next binary finds each descriptor by its name, so the names are part of the hand-over.
#[derive(Default)]
pub(crate) struct InheritedFds(BTreeMap<String, OwnedFd>);

impl InheritedFds {
    pub(crate) fn keep(&mut self, name: impl Into<String>, descriptor: impl Into<OwnedFd>) {
        self.0.insert(name.into(), descriptor.into());
    }

    /// The caller holds the lock, so whatever is at `path` was left by a master that is gone.
    pub(crate) fn listen(&mut self, name: &str, path: &Path, mode: u32) -> Result<()> {
        disk::remove(path)?;
        let listener = UnixListener::bind(path)
            .at(path)
            .context("cannot listen; if the path is too long, shorten `sock_dir` or `root_dir`")?;
        set_mode(path, mode)?;
        self.keep(name, listener);
        Ok(())
    }

    pub(crate) fn duplicate(&self, name: &str) -> Result<OwnedFd> {
        Ok(self.0.get(name).with_context(|| format!("there is no socket {name}"))?.try_clone()?)
    }

    pub(crate) fn listener(&self, name: &str) -> Result<tokio::net::UnixListener> {
        let listener = UnixListener::from(self.duplicate(name)?);
        listener.set_nonblocking(true)?;
        Ok(listener.try_into()?)
    }

    pub(crate) fn numbers(&self) -> BTreeMap<String, RawFd> {
        self.0.iter().map(|(name, descriptor)| (name.clone(), descriptor.as_raw_fd())).collect()
    }
}
