//! The signal thread.
//!
//! Signals are blocked in every thread and taken here with `sigwait`, so there is no handler, and one
//! that comes early just waits. Workers inherit the block, and so survive a signal to the whole group.

use std::sync::{Mutex, MutexGuard};
use std::{io, thread};

use crossbeam_channel::{Receiver, Sender};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::unistd::getpid;
use saltern_common::lock;
use tokio::sync::watch;

use crate::upgrade;

static GATE: Mutex<()> = Mutex::new(());

/// Each channel holds one: a signal that finds it full is served by the one that is waiting.
pub struct Signals {
    pub(crate) reload: Receiver<()>,
    pub(crate) reopen_log: Receiver<()>,
    pub(crate) upgrade: Receiver<upgrade::Asker>,
    pub(crate) ask_upgrade: Sender<upgrade::Asker>,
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
    let (ask_upgrade, upgrade) = crossbeam_channel::bounded(1);
    let by_signal = ask_upgrade.clone();
    thread::Builder::new().name("signals".into()).spawn(move || {
        while let Ok(signal) = handled().wait() {
            let Ok(_open) = GATE.try_lock() else {
                raise(signal);
                drop(lock(&GATE));
                continue;
            };
            match signal {
                Signal::SIGHUP => _ = ask_reload.try_send(()),
                Signal::SIGUSR1 => _ = ask_reopen.try_send(()),
                Signal::SIGUSR2 => _ = by_signal.try_send(upgrade::Asker::default()),
                _ => _ = ask_stop.send(true),
            }
        }
    })?;
    Ok(Signals { reload, reopen_log, upgrade, ask_upgrade, stop })
}

/// While this is held, signals stay with the kernel, which keeps them across `exec`.
pub(crate) fn hold_back() -> MutexGuard<'static, ()> {
    lock(&GATE)
}

pub(crate) fn raise(signal: Signal) {
    let _ = kill(getpid(), signal);
}
