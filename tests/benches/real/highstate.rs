//! A highstate on every minion.

use std::time::{Duration, Instant};

use saltern::client::publisher::Job;
use saltern_common::{Jid, Value};
use saltern_store::JobCache;
use saltern_tests::{Daemon, Site, block_on};

use super::{contenders, fleet_sizes, scales, site};
use crate::contender::Contender;
use crate::measure::{cpu_of, peak_memory_of};

/// Stock Salt cannot serve a whole fleet's pillars within the minions' timeouts. So each master is
/// also given the fleet in batches of this size, and the ratios are of those runs.
const BATCH: usize = 50;
const GROUPS: usize = 10;
/// A run ends when no return has been stored for this long.
const PATIENCE: Duration = Duration::from_secs(200);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

struct Figures {
    took: Duration,
    cpu: Duration,
    peak_memory: f64,
    stored: usize,
}

/// Returns how many returns were stored.
fn apply(site: &Site, function: &str, ids: &[String], batch: usize) -> usize {
    let addresses = site::addresses(site);
    let cache = JobCache::new(&addresses.cachedir, addresses.hash_type);
    let run_batch = |ids: &[String]| {
        let target = Value::from_iter(ids);
        let job = Job { kind: "list", target, function: function.into(), arguments: Vec::new() };
        // Salt 3008 hangs up on a connection that is idle for as long as a batch takes.
        let mut publisher = site::publisher(site);
        let jid = Jid::parse(&block_on(publisher.publish(job)).unwrap().jid).unwrap();
        count_until(ids.len(), || cache.returned(&jid).unwrap().len())
    };
    ids.chunks(batch).map(run_batch).sum()
}

/// Returns the count once it has reached `goal`, or has stopped rising.
pub(super) fn count_until(goal: usize, count: impl Fn() -> usize) -> usize {
    let mut latest = 0;
    let mut rose = Instant::now();
    while latest < goal && rose.elapsed() < PATIENCE {
        std::thread::sleep(POLL_INTERVAL);
        let now = count();
        if now > latest {
            rose = Instant::now();
        }
        latest = now;
    }
    latest
}

/// Starts the minions in groups, since a stock master does not get through all their pillars within
/// their timeouts. Returns the groups' processes, and the ids.
fn start_fleet(site: &Site, minions: usize) -> (Vec<Daemon>, Vec<String>) {
    let cachedir = site::addresses(site).cachedir;
    let entries = |dir: &str| cachedir.join(dir).read_dir().map_or(0, Iterator::count);
    let size = minions / GROUPS;
    let mut swarms = Vec::new();
    let mut ids = Vec::new();
    for group in 0..GROUPS {
        let prefix = format!("m{group}-");
        let mut command = site.command(&["swarm", "--profile", "real", "--duration", "3600"]);
        command.args(["--prefix", &prefix, "-n", &size.to_string()]);
        swarms.push(Daemon::start(&mut command, &site.path(&format!("swarm{group}.out"))));
        ids.extend((1..=size).map(|number| format!("{prefix}{number}")));
        let started = count_until(ids.len(), || entries("minions").max(entries("grains")));
        assert_eq!(started, ids.len());
    }
    assert_eq!(apply(site, "test.ping", &ids, size), ids.len());
    (swarms, ids)
}

fn measure(contender: Contender, minions: usize, batch: usize) -> Figures {
    let site = site::of(contender, "");
    site::write_states(&site);
    let master = contender.start(&site);
    let (_swarms, ids) = start_fleet(&site, minions);
    // The pillar grows only now, so that the start of a stock master's fleet is short.
    site::write_pillar(&site, site::PILLAR_BYTES);

    let began = Instant::now();
    let run = || cpu_of(master.pid(), || apply(&site, "state.apply", &ids, batch));
    let (peak_memory, (cpu, stored)) = peak_memory_of(master.pid(), run);
    assert_eq!(failures(&site), 0);
    Figures { took: began.elapsed(), cpu, peak_memory, stored }
}

/// Counts the returns that are too small to be a highstate's, among those of the large jobs.
fn failures(site: &Site) -> usize {
    let files = walkdir::WalkDir::new(site.path("cache/jobs")).into_iter().flatten();
    let returns = files.filter(|file| file.file_name() == "return.p");
    let sizes = returns.map(|file| file.metadata().unwrap().len());
    sizes.filter(|size| (100..150_000).contains(size)).count()
}

fn print(what: &str, figures: &Figures, ours: Option<&Figures>) {
    let Figures { took, cpu, peak_memory, stored } = figures;
    let ratios = ours.map(|ours| {
        let memory = peak_memory / ours.peak_memory;
        format!("; {:.1}× the CPU, {memory:.1}× the memory", cpu.div_duration_f64(ours.cpu))
    });
    println!(
        "  {what:<28} {took:6.1?}, CPU {cpu:6.1?}, peak {peak_memory:4.0} MiB, {stored} stored{}",
        ratios.unwrap_or_default()
    );
}

pub(crate) fn run() {
    for (scale, minions) in scales().into_iter().zip(fleet_sizes(1000)) {
        println!("{minions} minions");
        print("saltern, all at once", &measure(Contender::Saltern, minions, minions), None);
        if scale > 1 {
            continue;
        }
        let mut ours = None;
        for contender in contenders(scale) {
            let figures = measure(*contender, minions, BATCH);
            print(&format!("{}, {BATCH} at a time", contender.name()), &figures, ours.as_ref());
            ours.get_or_insert(figures);
        }
    }
}
