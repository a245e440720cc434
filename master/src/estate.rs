//! The local sockets and the locks that the master holds for its whole life, upgrades included.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;

use anyhow::{Context, Result};
use saltern_store::disk::{self, At};

use crate::premises::set_mode;

#[derive(Default)]
pub(crate) struct Estate(pub(crate) BTreeMap<String, OwnedFd>);

impl Estate {
    pub(crate) fn keep(&mut self, name: impl Into<String>, descriptor: impl Into<OwnedFd>) {
        self.0.insert(name.into(), descriptor.into());
    }

    /// Under the lock, whatever is at `path` was left by a master that is gone.
    pub(crate) fn listen(&mut self, name: &str, path: &Path, mode: u32) -> Result<()> {
        disk::remove(path)?;
        let listener = UnixListener::bind(path)
            .at(path)
            .context("cannot listen; if the path is too long, shorten `sock_dir` or `root_dir`")?;
        set_mode(path, mode)?;
        self.keep(name, listener);
        Ok(())
    }

    pub(crate) fn listener(&self, name: &str) -> Result<tokio::net::UnixListener> {
        let listener = UnixListener::from(
            self.0.get(name).with_context(|| format!("there is no socket {name}"))?.try_clone()?,
        );
        listener.set_nonblocking(true)?;
        Ok(listener.try_into()?)
    }
}
