//! What systemd is told. Without it, all of this does nothing.

use std::time::{Duration, Instant};

use sd_notify::NotifyState;

pub(crate) fn ready(status: &str) {
    notify(&[NotifyState::Ready, NotifyState::Status(status)]);
}

/// Must be followed by [`ready`] whatever the outcome, or the next `systemctl reload` hangs.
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
    if let Err(error) = sd_notify::notify(states)
        && error.kind() != std::io::ErrorKind::NotFound
    {
        log::warn!("cannot notify systemd: {error}");
    }
}

/// Fed from the I/O loop and from nowhere else, so that a stuck loop is restarted.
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
