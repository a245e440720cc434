//! Gets all that the master needs before it can serve: afresh, or from the binary before it.

use anyhow::{Context, Result};
use nix::sys::stat::{Mode, umask};
use saltern_store::extension;

use crate::cluster::join::{self, Joined, Joining};
use crate::control;
use crate::events::sockets;
use crate::format::v1;
use crate::git::Remotes;
use crate::keys::{KeyRotator, identity};
use crate::net::Listeners;
use crate::periodic::health;
use crate::reload::{self, FirstGeneration, FirstReading};
use crate::shared::ConfigSource;
use crate::state::Store;
use crate::sys::account::Account;
use crate::sys::inherited_fds::InheritedFds;
use crate::sys::logging::Outputs;
use crate::sys::setup;
use crate::upgrade::Arrival;

pub(super) struct Resources {
    pub(super) listeners: Listeners,
    pub(super) fds: InheritedFds,
    pub(super) store: Store,
    pub(super) rotator: KeyRotator,
    pub(super) remotes: Remotes,
    pub(super) joined: Option<Joined>,
}

pub(super) fn acquire(
    source: &ConfigSource,
    last_good: bool,
    from_systemd: &Listeners,
) -> Result<(FirstGeneration, Resources)> {
    let mut reading = FirstReading::read(source, last_good)?;
    let mut fds = InheritedFds::default();

    // These steps may need root. Nothing of another master's is touched before the lock is held.
    let config = &reading.loaded.config;
    let account = Account::of(config)?;
    umask(Mode::from_bits_truncate(0o022));
    account.create_dirs(config)?;
    for (index, lock) in setup::lock(config)?.into_iter().enumerate() {
        fds.keep(format!("lock {index}"), lock);
    }
    let listeners = from_systemd.for_config(&reading.loaded)?;
    join::bind(&mut fds, config)?;
    let locator = control::bind_locator(&mut fds, &source.dir);
    setup::raise_descriptor_limit(config);
    let pid_file = setup::write_pid_file(&config.pidfile);
    account.assume(&mut reading.loaded)?;
    umask(Mode::from_bits_truncate(0o027));

    // The log is opened under the master's own account, so the warnings had to wait until now.
    let config = &reading.loaded.config;
    Outputs::open(config)?.switch_to();
    if let Err(error) = pid_file {
        log::warn!("cannot write the pid file: {error}");
    }
    if let Err(error) = locator {
        log::warn!("commands will not find this master while its files are broken: {error}");
    }
    for address in listeners.unused() {
        log::warn!("systemd passed a socket on {address}, which no setting calls for");
    }

    health::clear(config);
    setup::protect_keys(config);
    setup::create_dirs(config)?;
    let store = Store::new(config);
    let mut joining = Joining::begin(config)?;
    if let Some(joining) = &mut joining {
        identity::inspect(&reading.loaded, &source.dir)?;
        joining.agree_on_identity(config, &store)?;
    } else {
        join::note_running_alone(&store);
    }
    let master_key = identity::load_or_create(&reading.loaded, &source.dir)?;
    let mut rotator = KeyRotator::open(config, &store, master_key.pem(None)?)?;
    let joined =
        joining.map(|joining| joining.finish(config, &store, &fds, &mut rotator)).transpose()?;
    let remotes = Remotes::default();
    remotes.prepare(&reading.loaded, config)?;

    let first = reading.adopt(&source.dir)?;
    sockets::bind(&mut fds, first.running.config())?;
    control::bind(&mut fds, &first.running.config().sock_dir)?;
    Ok((first, Resources { listeners, fds, store, rotator, remotes, joined }))
}

/// Every minion waits for this, and the disk may be full. So it reads little, and need not write.
pub(super) fn take_over(
    source: &ConfigSource,
    arrival: &Arrival,
) -> Result<(FirstGeneration, Resources)> {
    let hand_over = &arrival.hand_over;
    let first = reload::resume(&hand_over.settings, source)?;
    let config = first.running.config();
    Outputs::open(config)?.switch_to();
    if let Err(error) = extension::install(&config.cachedir) {
        log::error!("minions keep the old extension: {error}");
    }
    if let Err(error) = sockets::update_mode(config) {
        log::warn!("{error}");
    }

    let mut fds = InheritedFds::default();
    for (name, descriptor) in &hand_over.inherited_fds {
        fds.keep(name, arrival.duplicate(*descriptor)?);
    }
    let mut listeners = Listeners::default();
    for listener @ v1::net::Listener(descriptor, ..) in &hand_over.listeners {
        listeners.unpack(listener, arrival.duplicate(*descriptor)?)?;
    }
    let store = Store::new(config);
    let keys = hand_over.keys.clone().context("the hand-over has no keys")?;
    let rotator = KeyRotator::unpack(config, &store, keys, hand_over.serial);
    let resume = |packed| Joining::resume(config, &fds, &rotator, packed);
    let joined = hand_over.cluster.as_ref().map(resume).transpose()?;
    Ok((first, Resources { listeners, fds, store, rotator, remotes: Remotes::default(), joined }))
}
