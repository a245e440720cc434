//! From `main` to serving, and back. The order of the steps is the point of this file.

mod cluster;
mod resources;
mod wiring;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, anyhow};
use saltern_common::Map;
use saltern_config::Config;
use saltern_store::disk;
use tokio::sync::mpsc;
use tokio::task::{LocalSet, spawn_local};
use tokio::time::timeout;

use resources::Resources;
use wiring::Master;

use crate::events::sockets;
use crate::keys::identity;
use crate::metrics::Metrics;
use crate::net::{Dial, Listeners};
use crate::periodic::health;
use crate::shared::{ConfigSource, LiveConfig};
use crate::sys::dirs::hosts_dir;
use crate::sys::signals::{self, Signals};
use crate::sys::{logging, os, turns};
use crate::upgrade::{self, Arrival};
use crate::{control, reload};

/// A stop waits this long for the tasks and threads that are in the middle of a step.
const TASKS_DEADLINE: Duration = Duration::from_secs(1);

/// What the command line says.
pub struct Options {
    /// The directory of the configuration, as an absolute path.
    pub config_dir: PathBuf,
    /// Settings from the command line, which win over the files.
    pub overrides: Map,
    /// Whether to start on the last generation that was applied, if the files are broken.
    pub last_good: bool,
}

/// Runs the master until it is told to stop. [`signals::block`] must have been called.
pub fn run(options: Options) -> Result<()> {
    run_with_dials(options, mpsc::channel(1).1)
}

/// Runs the master, which also serves the connections in memory that `dials` brings.
pub fn run_with_dials(options: Options, dials: mpsc::Receiver<Dial>) -> Result<()> {
    let signals = signals::spawn_thread()?;
    let mut arrival = Arrival::find()?;
    let from_systemd = if arrival.is_some() { Vec::new() } else { os::inherited_sockets()? };
    let source = ConfigSource { dir: options.config_dir, overrides: options.overrides };

    // A panic before an upgrade is committed must also lead back to the old binary.
    let attempt = catch_unwind(AssertUnwindSafe(|| {
        logging::spawn_thread()?;
        let (first, resources) = match &arrival {
            Some(arrival) => resources::take_over(&source, arrival)?,
            None => {
                resources::acquire(&source, options.last_good, &Listeners::inherit(from_systemd)?)?
            }
        };
        run_hub_thread(source, first, resources, signals, dials, &mut arrival)
    }));
    let result = attempt.unwrap_or_else(|_| Err(anyhow!("the master panicked")));
    if let (Some(arrival), Err(error)) = (&arrival, &result) {
        log::error!("this binary cannot take over: {error:#}");
        arrival.fall_back(error);
    }
    log::logger().flush();
    result
}

fn run_hub_thread(
    source: ConfigSource,
    first: reload::FirstGeneration,
    resources: Resources,
    signals: Signals,
    dials: mpsc::Receiver<Dial>,
    arrival: &mut Option<Arrival>,
) -> Result<()> {
    let live = LiveConfig::new(first.running);
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(4)
        .build()?;
    let metrics = Metrics::new();
    let tasks = LocalSet::new();
    let everything = tasks.run_until(async {
        let stop = signals.stop.clone();
        let master =
            Master::assemble(source, live.clone(), metrics.clone(), stop, resources).await?;
        serve(master, signals, dials, reload::LastReload::new(first.report), &first.seen, arrival)
            .await
    });
    let served = runtime.block_on(turns::timed(everything, |turn| metrics.turn_ended(&turn)));
    drop(tasks);
    runtime.shutdown_background();
    // If the old binary is about to run again, it still needs the files.
    if arrival.is_none() {
        remove_runtime_files(live.running().config());
    }
    served
}

/// `arrival` is taken at the moment after which there is no way back to the old binary.
async fn serve(
    mut master: Master,
    signals: Signals,
    dials: mpsc::Receiver<Dial>,
    last_reload: reload::LastReload,
    seen: &reload::FilesSeen,
    arrival: &mut Option<Arrival>,
) -> Result<()> {
    let binary = upgrade::binary_path()?;
    let is_upgrade = arrival.is_some();
    if is_upgrade {
        master.hub.start_first_worker().await?;
    } else {
        master.hub.start_workers().await?;
    }
    if let Some(arrival) = arrival.take() {
        let (report, requester) = master.hub.take_over(arrival.commit());
        if let Some(connection) = requester {
            spawn_local(control::answer_upgrade(connection, report));
        }
        identity::add_name_after_upgrade(master.parts.live.running(), master.source.dir.clone())?;
    } else {
        master.load_records()?;
    }

    master.start_tasks()?;
    let duties = master.start_duties()?;
    let cluster = master.cluster.clone();
    if !is_upgrade {
        if let Some(cluster) = &cluster {
            master.hub.wait_for_cluster(|| cluster.is_ready()).await;
        }
        master.hub.wait_for_engines().await;
    }
    master.hub.enqueue_leftovers();
    spawn_local(master.parts.network.clone().accept_in_memory(dials));
    let tasks = master.tasks.clone();
    let mut hub = master.open(signals, binary, last_reload, seen)?;

    hub.serve().await;
    let _ = tokio::join!(
        hub.stop(),
        timeout(TASKS_DEADLINE, duties.stop()),
        timeout(TASKS_DEADLINE, tasks.stop()),
    );
    if let Some(cluster) = cluster {
        cluster.say_goodbye().await;
    }
    Ok(())
}

fn remove_runtime_files(config: &Config) {
    health::clear(config);
    sockets::remove(&config.sock_dir);
    let _ = std::fs::remove_dir_all(hosts_dir(config));
    let _ = disk::remove(&control::socket_path(&config.sock_dir));
    let _ = disk::remove(&config.pidfile);
    log::info!("stopped");
}
