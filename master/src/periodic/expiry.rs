//! Removes old jobs from the job cache.

use std::time::{Duration, Instant};

use anyhow::Result;
use saltern_config::Config;
use saltern_store::JobCache;

const LONGEST_INTERVAL: Duration = Duration::from_secs(600);

pub(crate) struct JobExpiry {
    swept: Instant,
}

impl JobExpiry {
    pub(crate) fn new() -> Self {
        Self { swept: Instant::now() }
    }

    pub(crate) fn run(&mut self, config: &Config) -> Result<()> {
        let Some(lifetime) = config.job_lifetime() else { return Ok(()) };
        if self.swept.elapsed() >= LONGEST_INTERVAL.min(lifetime / 2) {
            self.swept = Instant::now();
            let removed = JobCache::new(&config.cachedir, config.hash_type).expire(lifetime)?;
            log::debug!("{removed} jobs have expired");
        }
        Ok(())
    }
}
