//! From `main` to serving, and back. The order of the steps is the point of this file.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow};
use arc_swap::ArcSwap;
use nix::sys::stat::{Mode, umask};
use saltern_common::Map;
use saltern_common::crypto::PrivateKey;
use saltern_config::Config;
use saltern_store::disk::{self, PRIVATE_DIR, SHARED_DIR};
use saltern_store::{KeyStore, extension};
use tokio::sync::mpsc;
use tokio::task::LocalSet;

use crate::bus::{self, Bus};
use crate::control::protocol::ReloadReport;
use crate::estate::Estate;
use crate::hub::{self, Hub};
use crate::keeper::Keeper;
use crate::metrics::Metrics;
use crate::net::Listeners;
use crate::plugins::{self, Plugins};
use crate::premises::{self, Account, private_dir};
use crate::reload::{self, FirstReading, Reloader, Seen};
use crate::remotes::Remotes;
use crate::shared::{Running, Shared, Unfinished};
use crate::signals::{self, Signals};
use crate::upgrade::{self, Arrival, HandOver};
use crate::{batches, chores, control, health, identity, logging, os};

pub struct Options {
    /// Absolute.
    pub config_dir: PathBuf,
    /// Settings from the command line, which win over the files.
    pub overrides: Map,
    /// If the files are broken, start on the last generation that was applied.
    pub last_good: bool,
}

/// All that the master needs before it can serve, whether it has started afresh or by an upgrade.
struct Footing {
    running: Running,
    last_reload: ReloadReport,
    seen: Seen,
    listeners: Listeners,
    estate: Estate,
    master_key: PrivateKey,
    keeper: Keeper,
    serial: u64,
    remotes: Remotes,
}

/// Runs the master until it is told to stop. [`signals::block`] must have been called.
pub fn run(options: Options) -> Result<()> {
    let signals = signals::spawn_thread()?;
    let mut arrival = Arrival::find()?;
    let from_systemd = if arrival.is_some() { Vec::new() } else { os::inherited_sockets()? };
    let attempt = catch_unwind(AssertUnwindSafe(|| {
        logging::spawn_thread()?;
        let footing = match &arrival {
            Some(arrival) => take_over(&options, arrival)?,
            None => start_afresh(&options, &Listeners::inherit(from_systemd)?)?,
        };
        serve(options, signals, footing, &mut arrival)
    }));
    let result = attempt.unwrap_or_else(|_| Err(anyhow!("the master panicked")));
    if let (Some(arrival), Err(error)) = (&arrival, &result) {
        log::error!("this binary cannot take over: {error:#}");
        arrival.fall_back(error);
    }
    log::logger().flush();
    result
}

fn start_afresh(options: &Options, from_systemd: &Listeners) -> Result<Footing> {
    let mut reading = FirstReading::take(options)?;
    let (config, mut estate) = (&reading.loaded.config, Estate::default());

    // What may need root. Nothing of another master's is touched before the lock is ours.
    let account = Account::of(config)?;
    umask(Mode::from_bits_truncate(0o022));
    account.furnish(config)?;
    premises::lock(config)?
        .into_iter()
        .enumerate()
        .for_each(|(index, lock)| estate.keep(format!("lock {index}"), lock));
    let listeners = from_systemd.for_config(&reading.loaded)?;
    let locator = control::bind_locator(&mut estate, &options.config_dir);
    premises::raise_descriptor_limit(config);
    let pid_file = premises::write_pid_file(&config.pidfile);
    account.assume(&mut reading.loaded)?;
    let config = &reading.loaded.config;
    umask(Mode::from_bits_truncate(0o027));

    logging::Outputs::open(config)?.switch_to();
    pid_file.unwrap_or_else(|error| log::warn!("cannot write the pid file: {error}"));
    locator.unwrap_or_else(|error| {
        log::warn!("commands will not find this master while its files are broken: {error}")
    });
    listeners.unused().for_each(|address| {
        log::warn!("systemd passed a socket on {address}, which no setting calls for")
    });
    health::clear(config);
    premises::protect_keys(config);
    create_dirs(config)?;
    let master_key = identity::load_or_create(&reading.loaded, &options.config_dir)?;
    let (keeper, serial) = Keeper::open(config, master_key.pem(None)?)?;
    let remotes = Remotes::default();
    remotes.prepare(&reading.loaded, config)?;
    let (running, last_reload, seen) = reading.adopt(&options.config_dir)?;
    Bus::bind(&mut estate, running.config())?;
    control::bind(&mut estate, &running.config().sock_dir)?;
    Ok(Footing {
        running,
        last_reload,
        seen,
        listeners,
        estate,
        master_key,
        keeper,
        serial,
        remotes,
    })
}

/// Every minion waits for this, and the disk may be full, so it reads little and need write nothing.
fn take_over(options: &Options, arrival: &Arrival) -> Result<Footing> {
    let HandOver { settings, serial, .. } = &arrival.hand_over;
    let (running, seen) = reload::resume(settings, options)?;
    let (config, mut estate, mut listeners) =
        (running.config(), Estate::default(), Listeners::default());
    logging::Outputs::open(config)?.switch_to();
    extension::install(&config.cachedir)
        .unwrap_or_else(|error| log::error!("minions keep the old extension: {error}"));
    bus::update_mode(config).unwrap_or_else(|error| log::warn!("{error}"));
    for (name, descriptor) in &arrival.hand_over.estate {
        estate.keep(name, arrival.copy(*descriptor)?);
    }
    for (descriptor, role, is_systemds) in &arrival.hand_over.listeners {
        listeners.add(arrival.copy(*descriptor)?, *role, *is_systemds)?;
    }
    let keys = arrival.hand_over.keys.clone().context("the hand-over has no keys")?;
    let master_key = PrivateKey::parse(keys.1.expose().as_bytes(), None)?;
    let (keeper, last_reload) = (Keeper::resume(config, keys), settings.last_reload.clone());
    Ok(Footing {
        running,
        last_reload,
        seen,
        listeners,
        estate,
        master_key,
        keeper,
        serial: *serial,
        remotes: Remotes::default(),
    })
}

/// `arrival` is taken at the moment after which there is no going back.
fn serve(
    options: Options,
    signals: Signals,
    footing: Footing,
    arrival: &mut Option<Arrival>,
) -> Result<()> {
    let Footing {
        running,
        last_reload,
        seen,
        listeners,
        estate,
        master_key,
        keeper,
        serial,
        remotes,
    } = footing;
    let (keys, accepted) = (keeper.keys(), keeper.accepted().clone());
    let (to_hub, inbox) = mpsc::channel(hub::INBOX);
    let shared = Arc::new(Shared {
        config_dir: options.config_dir,
        binary: upgrade::binary_path()?,
        unfinished: Unfinished::default(),
        overrides: options.overrides,
        running: ArcSwap::from_pointee(running),
        last_reload: ArcSwap::from_pointee(last_reload),
        serial: serial.into(),
        metrics: Metrics::new(),
        keeper: keeper.into(),
        remotes,
        plugins: Plugins::default(),
        batches: batches::Inbox::default(),
        hub: to_hub,
        stop: signals.stop.clone(),
    });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(4)
        .build()?;
    let served = LocalSet::new().block_on(&runtime, async {
        let mut hub = Hub::new(&shared, inbox, master_key, keys, estate).await?;
        let is_upgrade = arrival.is_some();
        hub.start_workers(is_upgrade).await?;
        match arrival.take() {
            Some(arrival) => {
                hub.take_over(arrival.commit());
                identity::add_name_after_upgrade(&shared)?;
            }
            None => hub.members.load(&accepted).and_then(|()| hub.rollouts.load())?,
        }
        hub.begin()?;
        chores::spawn_threads(&shared)?;
        if !is_upgrade {
            hub.wait_for_engines().await;
        }
        hub.listen(&listeners);
        let upgrades = signals.ask_upgrade.clone();
        // This says READY. A reload that was asked for before now has been waiting in its channel.
        let orders = Reloader::spawn(&shared, signals, listeners, seen)?;
        control::serve(&shared, &hub, orders, upgrades)?;
        batches::spawn_thread(&shared)?;
        hub.serve().await;
        hub.stop().await;
        Ok(())
    });
    runtime.shutdown_background();
    if arrival.is_none() {
        tidy(shared.running().config());
    }
    served
}

fn create_dirs(config: &Config) -> disk::Result<()> {
    KeyStore::new(&config.pki_dir).create_dirs()?;
    let _ = std::fs::remove_dir_all(plugins::hosts_dir(config));
    for name in premises::CACHE_DIRS {
        disk::create_dir(&config.cachedir.join(name), SHARED_DIR)?;
    }
    extension::install(&config.cachedir)?;
    for dir in [private_dir(&config.cachedir), private_dir(&config.sock_dir)] {
        disk::create_dir(&dir, PRIVATE_DIR).and_then(|()| premises::set_mode(&dir, PRIVATE_DIR))?;
    }
    Ok(())
}

fn tidy(config: &Config) {
    health::clear(config);
    bus::remove_sockets(&config.sock_dir);
    let _ = std::fs::remove_dir_all(plugins::hosts_dir(config));
    for path in [&control::socket_path(&config.sock_dir), &config.pidfile] {
        let _ = disk::remove(path);
    }
    log::info!("stopped");
}
