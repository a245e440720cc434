//! The harness of the end-to-end tests and the benchmarks. It runs real masters in scratch
//! folders, on loopback.

#![expect(clippy::unwrap_used, reason = "a panic is how a test fails")]

mod cluster;
mod dice;
mod git;
mod gpg;
mod hosts;
mod master;
mod peers;
mod postgres;
mod process;
mod redis;
mod release;
mod site;
mod stock;
mod systemd;

use std::io::Write;
use std::time::{Duration, Instant};

pub use cluster::{Cluster, from_manual};
pub use dice::Dice;
pub use git::Repository;
pub use gpg::Keyring;
pub use hosts::Hosts;
pub use master::Master;
pub use peers::{Events, FakeMinion, block_on, identity, send_alone, send_over_slow_link};
pub use postgres::Postgres;
pub use process::{
    Daemon, Ran, allow_many_descriptors, bytes_written, children_of, descendants_of,
    descriptors_of, is_alive, resident_bytes, run, signal,
};
pub use redis::{REDIS, start_redis};
pub use release::{Release, installed_command};
pub use site::{Site, binary, repository};
pub use stock::Stock;
pub use systemd::Systemd;

/// The limit of every wait. It is far longer than needed, so that a busy machine fails no test.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `found` gives a value, and fails the test after [`PATIENCE`].
#[track_caller]
pub fn wait_for<T>(what: &str, mut found: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = found() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(10).max(began.elapsed() / 20));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Returns whether this machine has what a test needs: `root`, or a program. If it has not, this
/// prints `NOT RUN`, or fails the test under `SALTERN_TEST_STRICT`.
pub fn has(needs: &[&str]) -> bool {
    let is_there = |need: &str| match need {
        "root" => nix::unistd::geteuid().is_root(),
        program => locate(program).is_some(),
    };
    let missing: Vec<_> = needs.iter().copied().filter(|need| !is_there(need)).collect();
    if !missing.is_empty() {
        let thread = std::thread::current();
        let test = thread.name().unwrap_or("a test");
        let complaint = format!("{test} needs {}", missing.join(", "));
        assert!(std::env::var_os("SALTERN_TEST_STRICT").is_none(), "{complaint}");
        // The test runner would capture the output of `eprintln!`.
        let _ = writeln!(std::io::stderr(), "\nNOT RUN: {complaint}");
    }
    missing.is_empty()
}

/// Finds a program on `PATH`, or among the system's administrative programs.
pub fn locate(program: &str) -> Option<std::path::PathBuf> {
    let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
    std::env::split_paths(&path).map(|dir| dir.join(program)).find(|path| path.exists())
}
