//! Removes the records of runners that died, and warns if the master's descriptors may not suffice.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::resource::{Resource, getrlimit};
use saltern_config::Config;
use saltern_store::{KeyState, KeyStore, disk};

const INTERVAL: Duration = Duration::from_secs(60);
/// A minion has two connections, and a third while it works.
const DESCRIPTORS_PER_MINION: u64 = 3;

#[derive(Default)]
pub(crate) struct Housekeeping {
    done: Option<Instant>,
    is_short_of_descriptors: bool,
}

impl Housekeeping {
    pub(crate) fn run(&mut self, config: &Config) -> Result<()> {
        if self.done.is_some_and(|done| done.elapsed() < INTERVAL) {
            return Ok(());
        }
        self.compare_descriptors(config)?;
        remove_dead_runs(&config.cachedir.join("proc"))?;
        self.done = Some(Instant::now());
        Ok(())
    }

    fn compare_descriptors(&mut self, config: &Config) -> Result<()> {
        let accepted = KeyStore::new(&config.pki_dir).dir(KeyState::Accepted);
        // A directory that cannot be listed is reported where keys are watched.
        let minions = disk::list(&accepted).unwrap_or_default().len() as u64;
        let (limit, _) = getrlimit(Resource::RLIMIT_NOFILE)?;
        let is_short = minions * DESCRIPTORS_PER_MINION > limit;
        if is_short && !self.is_short_of_descriptors {
            log::warn!(
                "{minions} accepted minions may need more than the {limit} descriptors that the \
                master has; raise `max_open_files` and the hard limit"
            );
        }
        self.is_short_of_descriptors = is_short;
        Ok(())
    }
}

/// A runner keeps a record in `dir` while it runs, and leaves it behind if it is killed.
fn remove_dead_runs(dir: &Path) -> disk::Result<()> {
    for name in disk::list(dir)? {
        let path = dir.join(name);
        // A record that names no process may be half written.
        let record = disk::read_value(&path).unwrap_or_default();
        let Some(pid) = record.field("pid").as_int::<u32>() else { continue };
        let command = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        if !String::from_utf8_lossy(&command).contains("salt") {
            disk::remove(&path)?;
        }
    }
    Ok(())
}
