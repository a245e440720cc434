//! Notifications to systemd. Without systemd, these functions do nothing.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::time::{Duration, Instant};
use std::{env, io};

use sd_notify::NotifyState;

pub(crate) fn ready(status: &str) {
    notify(&[NotifyState::Ready, NotifyState::Status(status)]);
}

/// [`ready`] must follow whatever the outcome, or the next `systemctl reload` hangs.
pub(crate) fn reloading() {
    let mut states = vec![NotifyState::Reloading];
    states.extend(NotifyState::monotonic_usec_now());
    notify(&states);
}

pub(crate) fn stopping() {
    notify(&[NotifyState::Stopping, NotifyState::Status("Finishing the requests in flight")]);
}

fn notify(states: &[NotifyState<'_>]) {
    // `saltern master -d` listens only until the master is ready.
    if let Err(error) = send(states)
        && error.kind() != io::ErrorKind::NotFound
    {
        log::warn!("cannot notify systemd: {error}");
    }
}

/// `sd_notify` takes every address for a path, but one that begins with `@` is abstract.
fn send(states: &[NotifyState<'_>]) -> io::Result<()> {
    let address = env::var_os("NOTIFY_SOCKET").unwrap_or_default();
    let Some(name) = address.as_bytes().strip_prefix(b"@") else {
        return sd_notify::notify(states);
    };
    let message: String = states.iter().map(|state| format!("{state}\n")).collect();
    let address = SocketAddr::from_abstract_name(name)?;
    UnixDatagram::unbound()?.send_to_addr(message.as_bytes(), &address).map(drop)
}

/// Only the hub feeds the watchdog, so that systemd restarts a master whose hub is stuck.
pub(crate) struct Watchdog {
    interval: Option<Duration>,
    fed: Instant,
}

impl Watchdog {
    pub(crate) fn new() -> Self {
        Self { interval: sd_notify::watchdog_enabled().map(|limit| limit / 3), fed: Instant::now() }
    }

    pub(crate) fn feed(&mut self, now: Instant) {
        if self.interval.is_some_and(|interval| now >= self.fed + interval) {
            self.fed = now;
            notify(&[NotifyState::Watchdog]);
        }
    }
}
