//! What is done by the clock. Each chore may block, so each has a thread, and delays no other.

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, thread};

use anyhow::Result;
use saltern_common::lock;
use saltern_store::JobCache;

use crate::health::Heartbeat;
use crate::housekeeping::Housekeeping;
use crate::plugins::{self, PluginWatch, Services};
use crate::remotes::Remotes;
use crate::root_events::RootEvents;
use crate::shared::Shared;
use crate::throttle::Outage;

const TICK: Duration = Duration::from_millis(500);
const EXPIRY_INTERVAL: Duration = Duration::from_secs(600);

pub(crate) fn spawn_threads(shared: &Arc<Shared>) -> io::Result<()> {
    let mut services = Services::new();
    let mut plugin_watch = PluginWatch::new();
    let mut heartbeat = Heartbeat::default();
    let mut housekeeping = Housekeeping::default();
    let mut root_events = RootEvents::default();
    let mut swept = Instant::now();
    every_tick("health", shared, move |shared| heartbeat.run(shared))?;
    every_tick("housekeeping", shared, move |shared| housekeeping.run(shared))?;
    every_tick("plug-in watch", shared, move |shared| plugin_watch.run(shared))?;
    every_tick("keeper", shared, |shared| lock(&shared.keeper).tend(shared))?;
    every_tick("remotes", shared, Remotes::fetch_due)?;
    every_tick("git copies", shared, Remotes::keep_copies)?;
    every_tick("root events", shared, move |shared| root_events.fire_if_due(shared))?;
    every_tick("plug-ins", shared, move |shared| {
        plugins::start_waiting_calls(shared);
        services.tend(shared)
    })?;
    every_tick("expiry", shared, move |shared| expire_jobs(shared, &mut swept))
}

fn expire_jobs(shared: &Shared, swept: &mut Instant) -> Result<()> {
    let running = shared.running();
    let config = running.config();
    let is_due = |lifetime: &Duration| swept.elapsed() >= EXPIRY_INTERVAL.min(*lifetime / 2);
    if let Some(lifetime) = config.job_lifetime().filter(is_due) {
        *swept = Instant::now();
        let removed = JobCache::new(&config.cachedir, config.hash_type).expire(lifetime)?;
        log::debug!("{removed} jobs have expired");
    }
    Ok(())
}

fn every_tick(
    name: &'static str,
    shared: &Arc<Shared>,
    mut chore: impl FnMut(&Arc<Shared>) -> Result<()> + Send + 'static,
) -> io::Result<()> {
    let shared = Arc::clone(shared);
    thread::Builder::new().name(name.into()).spawn(move || {
        let mut outage = Outage::default();
        while !shared.is_stopping() {
            if let Some(error) = outage.begins(chore(&shared)) {
                log::error!("{name}: {error:#}; it will keep trying");
            }
            thread::sleep(TICK);
        }
    })?;
    Ok(())
}
