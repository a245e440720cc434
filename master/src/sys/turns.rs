//! Keeps the turns of the hub's thread short, and times them.
//!
//! A turn is all that the thread does between two looks at its sockets. Work that grows with the
//! fleet is either cut into slices of [`SLICE`] minions, or done [`aside`].

use std::future::poll_fn;
use std::panic::resume_unwind;
use std::pin::pin;
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};

/// The most minions that one piece of work deals with in one turn.
pub(crate) const SLICE: usize = 500;

/// One turn of the thread.
pub(crate) struct Turn {
    pub(crate) began: Instant,
    pub(crate) length: Duration,
    /// Unlike the length, this leaves out the time for which other processes had the core.
    pub(crate) cpu: Duration,
}

/// Removes and returns the last `most` items, or all if there are fewer.
pub(crate) fn take_last<T>(items: &mut Vec<T>, most: usize) -> Vec<T> {
    items.split_off(items.len().saturating_sub(most))
}

/// Does work that needs no disk on another thread.
pub(crate) async fn aside<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    match tokio::task::spawn_blocking(work).await {
        Ok(result) => result,
        Err(error) if error.is_panic() => resume_unwind(error.into_panic()),
        // The master is exiting.
        Err(_) => std::future::pending().await,
    }
}

/// Does work on that many minions here if they are few, and otherwise [`aside`].
pub(crate) async fn aside_if_large<T: Send + 'static>(
    minions: usize,
    work: impl FnOnce() -> T + Send + 'static,
) -> T {
    if minions > SLICE { aside(work).await } else { work() }
}

/// Runs `future`, which must be all that the thread runs, and reports each of its turns.
pub(crate) async fn timed<T>(future: impl Future<Output = T>, report: impl Fn(Turn)) -> T {
    let mut future = pin!(future);
    // Reading this clock takes a system call, so the end of one turn stands for the next's start.
    let mut cpu_before = thread_cpu();
    poll_fn(|context| {
        let began = Instant::now();
        let polled = future.as_mut().poll(context);
        let length = began.elapsed();
        let cpu_now = thread_cpu();
        report(Turn { began, length, cpu: cpu_now.saturating_sub(cpu_before).min(length) });
        cpu_before = cpu_now;
        polled
    })
    .await
}

fn thread_cpu() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Into::into).unwrap_or_default()
}
