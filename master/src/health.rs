//! The files in `cachedir/health`, at which the probes of a container look.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use saltern_config::Config;
use saltern_store::disk::{self, Draft, SHARED_FILE};
use tokio::sync::oneshot;

use crate::hub::Input;
use crate::shared::Shared;

const STARTUP: &str = "startup";
const READY: &str = "ready";
const ALIVE: &str = "alive";
const INTERVAL: Duration = Duration::from_secs(5);

fn path(config: &Config, name: &str) -> PathBuf {
    config.cachedir.join("health").join(name)
}

/// So that the files of a master that has gone pass no probe.
pub(crate) fn clear(config: &Config) {
    for name in [STARTUP, READY, ALIVE] {
        if let Err(error) = disk::remove(&path(config, name)) {
            log::warn!("cannot remove {error}");
        }
    }
}

/// Runs only once the master serves.
#[derive(Default)]
pub(crate) struct Heartbeat {
    written: Option<Instant>,
}

impl Heartbeat {
    pub(crate) fn run(&mut self, shared: &Shared) -> Result<()> {
        if self.written.is_some_and(|written| written.elapsed() < INTERVAL) {
            return Ok(());
        }
        // A hub that hangs keeps this waiting, and so lets `alive` grow old.
        let (ask, answer) = oneshot::channel();
        let has_answered = shared.hub.blocking_send(Input::Describe(ask)).is_ok()
            && answer.blocking_recv().is_ok();
        if !has_answered || shared.is_stopping() {
            return Ok(());
        }
        let running = shared.running();
        let now = Timestamp::now().as_second().to_string();
        for name in [STARTUP, READY] {
            let path = path(running.config(), name);
            if !path.exists() {
                Draft::new(&path, now.as_bytes(), SHARED_FILE)?.replace()?;
            }
        }
        Draft::new(&path(running.config(), ALIVE), b"", SHARED_FILE)?.replace()?;
        self.written = Some(Instant::now());
        Ok(())
    }
}
