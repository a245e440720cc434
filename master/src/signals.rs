//! The signal thread.
//!
//! Signals are blocked in every thread and taken here with `sigwait`, so there is no handler, and one
//! that comes early just waits. Workers inherit the block, and so survive a signal to the whole group.

use std::{io, thread};

use crossbeam_channel::Receiver;
use nix::sys::signal::{SigSet, Signal};
use tokio::sync::watch;

/// Each channel holds one: a signal that finds it full is served by the one that is waiting.
pub struct Signals {
    pub(crate) reload: Receiver<()>,
    pub(crate) reopen_log: Receiver<()>,
    pub(crate) stop: watch::Receiver<bool>,
}

fn handled() -> SigSet {
    [Signal::SIGHUP, Signal::SIGTERM, Signal::SIGINT, Signal::SIGUSR1, Signal::SIGUSR2]
        .into_iter()
        .collect()
}

/// Must be the first thing that `main` does: until then, SIGHUP kills.
pub fn block() {
    let _ = handled().thread_block();
}

/// For the commands that should end on a signal like any other program.
pub fn unblock() {
    let _ = handled().thread_unblock();
}

pub(crate) fn spawn_thread() -> io::Result<Signals> {
    let (ask_reload, reload) = crossbeam_channel::bounded(1);
    let (ask_reopen, reopen_log) = crossbeam_channel::bounded(1);
    let (ask_stop, stop) = watch::channel(false);
    thread::Builder::new().name("signals".into()).spawn(move || {
        while let Ok(signal) = handled().wait() {
            match signal {
                Signal::SIGHUP => _ = ask_reload.try_send(()),
                Signal::SIGUSR1 => _ = ask_reopen.try_send(()),
                Signal::SIGTERM | Signal::SIGINT => _ = ask_stop.send(true),
                _ => log::warn!("ignored {signal}"),
            }
        }
    })?;
    Ok(Signals { reload, reopen_log, stop })
}
