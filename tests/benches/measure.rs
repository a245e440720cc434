//! Measures of time, CPU, memory and request latency.

use std::fs;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_getcpuclockid};
use nix::unistd::Pid;
use saltern::client::minion::Minion;
use saltern_common::Map;
use saltern_tests::{PATIENCE, descendants_of, identity};

use crate::contender::file_request;

const PAUSE: Duration = Duration::from_millis(1);
const SAMPLE_INTERVAL: Duration = Duration::from_millis(200);

fn process_tree(pid: i32) -> impl Iterator<Item = i32> {
    descendants_of(pid).into_iter().chain([pid])
}

pub(crate) fn milliseconds(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

pub(crate) fn timed<T>(work: impl FnOnce() -> T) -> Duration {
    let began = Instant::now();
    work();
    began.elapsed()
}

/// Returns the CPU time that `pid` and its descendants use during `work`, and its result.
pub(crate) fn cpu_of<T>(pid: i32, work: impl FnOnce() -> T) -> (Duration, T) {
    let mut result = None;
    let cpu = cpu_of_each(&[pid], || result = Some(work()));
    (cpu, result.unwrap())
}

/// Returns the CPU time that all of `pids` and their descendants use during `work`.
pub(crate) fn cpu_of_each(pids: &[i32], work: impl FnOnce()) -> Duration {
    let of_one =
        |pid| Some(Duration::from(clock_getcpuclockid(Pid::from_raw(pid)).ok()?.now().ok()?));
    let used = || pids.iter().copied().flat_map(process_tree).filter_map(of_one).sum::<Duration>();
    let before = used();
    work();
    used().saturating_sub(before)
}

/// Returns the CPU time that the whole machine uses during `work`, without this process, and the
/// result. That counts the processes that end meanwhile, and gpg's agent, which is nobody's child.
pub(crate) fn cpu_of_others<T>(work: impl FnOnce() -> T) -> (Duration, T) {
    let own = || Duration::from(ClockId::CLOCK_PROCESS_CPUTIME_ID.now().unwrap());
    let began = Instant::now();
    let (_, spare_before) = cores_and_spare_time();
    let own_before = own();
    let result = work();
    let (cores, spare) = cores_and_spare_time();
    let not_others = spare - spare_before + (own() - own_before);
    ((began.elapsed() * cores).saturating_sub(not_others), result)
}

/// The kernel measures idle time exactly, and only samples the other kinds.
fn cores_and_spare_time() -> (u32, Duration) {
    const IDLE_WAITING_AND_STOLEN: [usize; 3] = [4, 5, 8];
    let stat = fs::read_to_string("/proc/stat").unwrap();
    let cores = stat.lines().filter(|line| line.starts_with("cpu")).count() - 1;
    let totals: Vec<_> = stat.lines().next().unwrap().split_whitespace().collect();
    let ticks = IDLE_WAITING_AND_STOLEN.map(|column| totals[column].parse::<u64>().unwrap());
    (cores as u32, Duration::from_millis(10 * ticks.iter().sum::<u64>()))
}

/// Returns the PSS of `pid` and its descendants, in MiB.
pub(crate) fn memory_of(pid: i32) -> f64 {
    let of_one = |pid| {
        let text = fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
        let line = text.lines().find_map(|line| line.strip_prefix("Pss:"))?;
        line.trim().trim_end_matches(" kB").parse::<f64>().ok()
    };
    process_tree(pid).filter_map(of_one).sum::<f64>() / 1024.0
}

/// Returns the greatest PSS of `pid` and its descendants during `work`, in MiB, and its result.
pub(crate) fn peak_memory_of<T>(pid: i32, work: impl FnOnce() -> T) -> (f64, T) {
    let (working, done) = mpsc::channel::<()>();
    thread::scope(|scope| {
        let sampler = scope.spawn(move || {
            let mut peak = memory_of(pid);
            while done.recv_timeout(SAMPLE_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                peak = peak.max(memory_of(pid));
            }
            peak.max(memory_of(pid))
        });
        let result = work();
        drop(working);
        (sampler.join().unwrap(), result)
    })
}

/// Returns how much the process has sent to the disk.
pub(crate) fn disk_writes_of(pid: i32) -> u64 {
    let io = fs::read_to_string(format!("/proc/{pid}/io")).unwrap();
    io.lines().find_map(|line| line.strip_prefix("write_bytes: ")).unwrap().parse().unwrap()
}

/// Returns the CPU time of the process's first thread, which in saltern is the I/O thread.
pub(crate) fn first_thread_cpu(pid: i32) -> Duration {
    let times = fs::read_to_string(format!("/proc/{pid}/task/{pid}/schedstat")).unwrap();
    Duration::from_nanos(times.split(' ').next().unwrap().parse().unwrap())
}

/// Returns the CPU that `pid` and its descendants use in this time, in percent of a core.
pub(crate) fn idle_cpu_of(pid: i32, time: Duration) -> f64 {
    cpu_of(pid, || thread::sleep(time)).0.div_duration_f64(time) * 100.0
}

/// Durations in rising order.
pub(crate) struct Sorted(Vec<Duration>);

impl Sorted {
    pub(crate) fn of(times: impl Iterator<Item = Duration>) -> Self {
        let mut times: Vec<_> = times.collect();
        times.sort();
        Self(times)
    }

    /// Returns a percentile, in milliseconds.
    pub(crate) fn at(&self, percentile: usize) -> f64 {
        milliseconds(self.0[(self.0.len() - 1) * percentile / 100])
    }
}

/// One request: when it began, counted from the start of the watch, and how long it took.
pub(crate) struct Sample {
    pub began: Duration,
    pub took: Duration,
}

/// One minion that asks for a file's hash again and again, and signs in anew when it must.
pub(crate) struct Latencies {
    is_over: Arc<AtomicBool>,
    thread: JoinHandle<Vec<Sample>>,
}

impl Latencies {
    pub(crate) fn watch(address: SocketAddr) -> Self {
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
        let is_over = Arc::<AtomicBool>::default();
        let began = Instant::now();
        let flag = Arc::clone(&is_over);
        let thread = thread::spawn(move || {
            let mut samples = Vec::new();
            loop {
                thread::sleep(PAUSE);
                if flag.load(Ordering::Relaxed) {
                    return samples;
                }
                samples.push(Sample { began: began.elapsed(), took: timed(&mut ask) });
            }
        });
        Self { is_over, thread }
    }

    pub(crate) fn finish(self) -> Vec<Sample> {
        self.is_over.store(true, Ordering::Relaxed);
        self.thread.join().unwrap()
    }
}

async fn try_request(address: SocketAddr, kept: &mut Option<Minion>) -> Option<()> {
    let mut minion = match kept.take() {
        Some(minion) => minion,
        None => {
            let mut minion = Minion::connect(address, "watcher", identity(0)).await.ok()?;
            minion.sign_in(Map::new()).await.ok()?;
            minion
        }
    };
    minion.request("_file_hash", file_request()).await.ok()?;
    *kept = Some(minion);
    Some(())
}
