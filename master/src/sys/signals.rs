//! The signal thread.
//!
//! Signals are blocked in every thread and taken here with `sigwait`. So there is no handler, and a
//! signal that comes early just waits. Workers inherit the block, and so survive a signal to the
//! whole process group.

use std::sync::{Mutex, MutexGuard};
use std::{io, thread};

use crossbeam_channel::Receiver;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::getpid;
use saltern_common::lock;
use tokio_util::sync::CancellationToken;

static GATE: Mutex<()> = Mutex::new(());

/// The signals that have arrived.
///
/// Each channel holds one. A signal that finds its channel full is served with the one that waits.
pub struct Signals {
    pub(crate) reload: Receiver<()>,
    pub(crate) reopen_log: Receiver<()>,
    pub(crate) upgrade: Receiver<()>,
    pub(crate) stop: CancellationToken,
}

fn handled() -> SigSet {
    [Signal::SIGHUP, Signal::SIGTERM, Signal::SIGINT, Signal::SIGUSR1, Signal::SIGUSR2]
        .into_iter()
        .collect()
}

/// Blocks the master's signals. `main` must call this first, because until then SIGHUP kills.
pub fn block() {
    let _ = handled().thread_block();
}

/// Lets a command end on a signal like any other program.
pub fn unblock() {
    let _ = handled().thread_unblock();
}

pub(crate) fn spawn_thread() -> io::Result<Signals> {
    let (ask_reload, reload) = crossbeam_channel::bounded(1);
    let (ask_reopen, reopen_log) = crossbeam_channel::bounded(1);
    let (ask_upgrade, upgrade) = crossbeam_channel::bounded(1);
    let stop = CancellationToken::new();
    let signals = Signals { reload, reopen_log, upgrade, stop: stop.clone() };
    thread::Builder::new().name("signals".into()).spawn(move || {
        while let Ok(signal) = handled().wait() {
            let Ok(_open) = GATE.try_lock() else {
                // An upgrade is under way, so the signal goes back to the kernel.
                raise(signal);
                drop(lock(&GATE));
                continue;
            };
            let channel = match signal {
                Signal::SIGHUP => &ask_reload,
                Signal::SIGUSR1 => &ask_reopen,
                Signal::SIGUSR2 => &ask_upgrade,
                _ => {
                    stop.cancel();
                    continue;
                }
            };
            let _ = channel.try_send(());
        }
    })?;
    Ok(signals)
}

/// While the guard is held, signals stay with the kernel, which keeps them across `exec`.
pub(crate) fn hold_back() -> MutexGuard<'static, ()> {
    lock(&GATE)
}

pub(crate) fn raise(signal: Signal) {
    let _ = kill(getpid(), signal);
}
