//! The files in `cachedir/health`, at which the probes of a container look.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use saltern_config::Config;
use saltern_store::disk::{self, Draft, SHARED_FILE};
use tokio_util::sync::CancellationToken;

use crate::hub::HubHandle;

const STARTUP: &str = "startup";
const READY: &str = "ready";
const ALIVE: &str = "alive";
const INTERVAL: Duration = Duration::from_secs(5);

fn path(config: &Config, name: &str) -> PathBuf {
    config.cachedir.join("health").join(name)
}

/// Removes the files, so that a master that has gone passes no probe.
pub(crate) fn clear(config: &Config) {
    for name in [STARTUP, READY, ALIVE] {
        if let Err(error) = disk::remove(&path(config, name)) {
            log::warn!("cannot remove {error}");
        }
    }
}

/// Keeps the files fresh while the master serves.
pub(crate) struct Heartbeat {
    hub: HubHandle,
    stop: CancellationToken,
    written: Option<Instant>,
}

impl Heartbeat {
    pub(crate) fn new(hub: HubHandle, stop: CancellationToken) -> Self {
        Self { hub, stop, written: None }
    }

    pub(crate) fn run(&mut self, config: &Config) -> Result<()> {
        if self.written.is_some_and(|written| written.elapsed() < INTERVAL) {
            return Ok(());
        }
        // A hub that hangs keeps this waiting, and so lets `alive` grow old.
        if !self.hub.is_alive() || self.stop.is_cancelled() {
            return Ok(());
        }
        let now = Timestamp::now().as_second().to_string();
        for name in [STARTUP, READY] {
            let path = path(config, name);
            if !path.exists() {
                let draft = match Draft::new(&path, now.as_bytes(), SHARED_FILE) {
                    // A master serves on a full disk, where an empty file still fits.
                    Err(error) if error.is_full() => Draft::new(&path, b"", SHARED_FILE),
                    draft => draft,
                };
                draft?.replace()?;
            }
        }
        Draft::new(&path(config, ALIVE), b"", SHARED_FILE)?.replace()?;
        self.written = Some(Instant::now());
        Ok(())
    }
}
