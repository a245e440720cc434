//! Removes old jobs from the job cache.

use std::time::{Duration, Instant};

use anyhow::Result;
use saltern_config::Config;
use saltern_store::JobCache;

use crate::sys::dirs::is_full;

const LONGEST_INTERVAL: Duration = Duration::from_secs(600);
const INTERVAL_WHEN_FULL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct JobExpiry {
    /// When the last sweep ended, and the lifetime that it went by.
    last_sweep: Option<(Instant, Duration)>,
}

impl JobExpiry {
    pub(crate) fn run(&mut self, config: &Config) -> Result<()> {
        let Some(lifetime) = config.job_lifetime() else { return Ok(()) };
        if self.is_due(lifetime, config) {
            let removed = JobCache::new(&config.cachedir, config.hash_type).expire(lifetime);
            self.last_sweep = Some((Instant::now(), lifetime));
            log::debug!("{} jobs have expired", removed?);
        }
        Ok(())
    }

    /// A start and a shorter lifetime count at once, because either may be meant to free room.
    fn is_due(&self, lifetime: Duration, config: &Config) -> bool {
        let Some((swept, lifetime_then)) = self.last_sweep else { return true };
        lifetime < lifetime_then
            || swept.elapsed() >= LONGEST_INTERVAL.min(lifetime / 2)
            || (swept.elapsed() >= INTERVAL_WHEN_FULL && is_full(&config.cachedir.join("jobs")))
    }
}
