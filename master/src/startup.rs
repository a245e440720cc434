//! From `main` to serving, and back. The order of the steps is the point of this file.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use arc_swap::ArcSwap;
use nix::sys::stat::{Mode, umask};
use saltern_common::Map;
use saltern_config::Config;
use saltern_store::disk::{self, PRIVATE_DIR, SHARED_DIR};
use saltern_store::{KeyStore, master_key};
use tokio::sync::mpsc;
use tokio::task::LocalSet;

use crate::hub::{self, Hub};
use crate::keeper::Keeper;
use crate::metrics::Metrics;
use crate::net::Listeners;
use crate::plugins::{self, Plugins};
use crate::premises::{self, Account, private_dir};
use crate::reload::{FirstReading, Reloader};
use crate::remotes::Remotes;
use crate::shared::Shared;
use crate::{bus, control, logging, os, signals};

pub struct Options {
    /// Absolute.
    pub config_dir: PathBuf,
    /// Settings from the command line, which win over the files.
    pub overrides: Map,
    /// If the files are broken, start on the last generation that was applied.
    pub last_good: bool,
}

/// Runs the master until it is told to stop. [`signals::block`] must have been called.
pub fn run(options: Options) -> Result<()> {
    let signals = signals::spawn_thread()?;
    let inherited = Listeners::inherit(os::inherited_sockets()?)?;
    logging::spawn_thread()?;
    let result = start_and_serve(options, signals, &inherited);
    log::logger().flush();
    result
}

fn start_and_serve(
    options: Options,
    signals: signals::Signals,
    inherited: &Listeners,
) -> Result<()> {
    let reading = FirstReading::take(&options)?;
    let config = &reading.loaded.config;

    // What may need root. Nothing of another master's is touched before the lock is ours.
    let account = Account::of(config)?;
    umask(Mode::from_bits_truncate(0o022));
    account.furnish(config)?;
    let _locks = premises::lock(config)?;
    let listeners = inherited.for_config(&reading.loaded)?;
    let locator = control::bind_locator(&options.config_dir);
    premises::raise_descriptor_limit(config);
    let pid_file = premises::write_pid_file(&config.pidfile);
    account.assume()?;
    umask(Mode::from_bits_truncate(0o027));

    logging::Outputs::open(config)?.switch_to();
    pid_file.unwrap_or_else(|error| log::warn!("cannot write the pid file: {error}"));
    listeners.unused().for_each(|address| {
        log::warn!("systemd passed a socket on {address}, which no setting calls for")
    });
    create_dirs(config)?;
    let master_key = master_key::load_or_create(
        &config.pki_dir,
        "master",
        config.key_pass.as_ref(),
        config.keysize.count() as u32,
    )?;
    let (keeper, serial) = Keeper::open(config, master_key.pem(None)?)?;
    let remotes = Remotes::default();
    remotes.prepare(&reading.loaded, config)?;
    let (running, report, seen) = reading.adopt(&options.config_dir)?;

    let (to_hub, inbox) = mpsc::channel(hub::INBOX);
    let shared = Arc::new(Shared {
        config_dir: options.config_dir,
        overrides: options.overrides,
        running: ArcSwap::from_pointee(running),
        last_reload: ArcSwap::from_pointee(report),
        serial: serial.into(),
        metrics: Metrics::new(),
        remotes,
        plugins: Plugins::default(),
        hub: to_hub,
        stop: signals.stop.clone(),
    });
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .max_blocking_threads(4)
        .build()?;
    let served = LocalSet::new().block_on(&runtime, async {
        let mut hub =
            Hub::new(&shared, inbox, master_key, keeper.keys(), keeper.accepted()).await?;
        hub.start(&listeners).await?;
        let control_sockets = control::listen(&shared, locator)?;
        // This says READY. A reload that was asked for before now has been waiting in its channel.
        let orders = Reloader::spawn(&shared, signals, listeners, seen)?;
        control::serve(&shared, &hub, orders, control_sockets);
        keeper.spawn_threads(&shared)?;
        hub.serve().await;
        hub.stop().await;
        Ok(())
    });
    runtime.shutdown_background();
    tidy(shared.running().config());
    served
}

fn create_dirs(config: &Config) -> disk::Result<()> {
    KeyStore::new(&config.pki_dir).create_dirs()?;
    let _ = std::fs::remove_dir_all(plugins::hosts_dir(config));
    for name in ["jobs", "proc", "tokens"] {
        disk::create_dir(&config.cachedir.join(name), SHARED_DIR)?;
    }
    saltern_store::extension::install(&config.cachedir)?;
    for dir in [private_dir(&config.cachedir), private_dir(&config.sock_dir)] {
        disk::create_dir(&dir, PRIVATE_DIR).and_then(|()| premises::set_mode(&dir, PRIVATE_DIR))?;
    }
    Ok(())
}

fn tidy(config: &Config) {
    bus::remove_sockets(&config.sock_dir);
    let _ = std::fs::remove_dir_all(plugins::hosts_dir(config));
    for path in [&control::socket_path(&config.sock_dir), &config.pidfile] {
        let _ = disk::remove(path);
    }
    log::info!("stopped");
}
