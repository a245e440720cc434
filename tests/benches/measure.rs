//! The instruments.

use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use saltern::client::minion::Minion;
use saltern_common::Map;
use saltern_tests::{PATIENCE, descendants_of, identity};

use crate::contender::file_request;

const PAUSE: Duration = Duration::from_millis(1);

fn tree(pid: i32) -> impl Iterator<Item = i32> {
    descendants_of(pid).into_iter().chain([pid])
}

pub fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

pub fn timed<T>(work: impl FnOnce() -> T) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

/// What `pid` and all under it use while `work` is done.
pub fn cpu_of<T>(pid: i32, work: impl FnOnce() -> T) -> (Duration, T) {
    let of_one =
        |pid| Some(Duration::from(clock_getcpuclockid(Pid::from_raw(pid)).ok()?.now().ok()?));
    let used = || tree(pid).filter_map(of_one).sum::<Duration>();
    let (before, result) = (used(), work());
    (used().saturating_sub(before), result)
}

/// PSS in MiB, of `pid` and all under it.
pub fn memory_of(pid: i32) -> f64 {
    let of_one = |pid| {
        let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
        text.lines()
            .find_map(|line| line.strip_prefix("Pss:"))?
            .trim()
            .trim_end_matches(" kB")
            .parse::<f64>()
            .ok()
    };
    tree(pid).filter_map(of_one).sum::<f64>() / 1024.0
}

pub struct Sorted(Vec<Duration>);

impl Sorted {
    pub fn of(times: impl Iterator<Item = Duration>) -> Self {
        let mut times: Vec<_> = times.collect();
        times.sort();
        Self(times)
    }

    /// In milliseconds.
    pub fn at(&self, percentile: usize) -> f64 {
        milliseconds(self.0[(self.0.len() - 1) * percentile / 100])
    }
}

/// One minion that asks for a file's hash again and again, and signs in anew when it must.
pub struct Latencies {
    is_over: Arc<AtomicBool>,
    thread: JoinHandle<Vec<(Duration, Duration)>>,
}

impl Latencies {
    pub fn watch(address: SocketAddr) -> Self {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        let mut minion = None;
        let mut ask = move || {
            let began = Instant::now();
            while runtime.block_on(try_request(address, &mut minion)).is_none() {
                assert!(began.elapsed() < PATIENCE, "the master does not serve");
                thread::sleep(PAUSE * 10);
            }
        };
        ask();
        let (is_over, began) = (Arc::<AtomicBool>::default(), Instant::now());
        let flag = Arc::clone(&is_over);
        let next = move || {
            thread::sleep(PAUSE);
            (!flag.load(Ordering::Relaxed)).then(|| (began.elapsed(), timed(&mut ask)))
        };
        Self { is_over, thread: thread::spawn(|| std::iter::from_fn(next).collect()) }
    }

    /// When each request began, and how long it took.
    pub fn finish(self) -> Vec<(Duration, Duration)> {
        self.is_over.store(true, Ordering::Relaxed);
        self.thread.join().unwrap()
    }
}

async fn try_request(address: SocketAddr, kept: &mut Option<Minion>) -> Option<()> {
    let mut minion = match kept.take() {
        Some(minion) => minion,
        None => {
            let mut minion = Minion::connect(address, "watcher", identity(0)).await.ok()?;
            minion.sign_in(Map::new()).await.ok().map(|_| minion)?
        }
    };
    minion.request("_file_hash", file_request()).await.ok()?;
    *kept = Some(minion);
    Some(())
}
