//! saltern with a fleet of simulated minions, which share its cores.

use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::resource::{Resource, getrlimit};
use saltern_common::Jid;
use saltern_store::JobCache;
use saltern_tests::{Daemon, Master, Site, wait_until};

use crate::contender::Contender;
use crate::measure::{Latencies, Sample, Sorted, cpu_of, idle_cpu_of, memory_of, timed};

const SECOND: Duration = Duration::from_secs(1);

const RELOADS: u32 = 60;

/// Every minion is pinged once in this time.
const HEARTBEAT: Duration = Duration::from_secs(60);

/// The master needs two descriptors for each minion, and some of its own.
pub(crate) fn largest_fleet() -> usize {
    let (_, limit) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    (limit.saturating_sub(200) / 2).min(10_000) as usize
}

fn report<T>(what: &str, master: &Master<'_>, work: impl FnOnce() -> T) -> T {
    let began = Instant::now();
    let (cpu, result) = cpu_of(master.pid(), work);
    let took = began.elapsed();
    println!(
        "  {what:<28} {:6.2} s, and {:6.2} s of the master's CPU",
        took.as_secs_f64(),
        cpu.as_secs_f64()
    );
    result
}

fn run_on_all(site: &Site, function: &str, minions: usize) {
    let returns = site.json(&["run", "--timeout", "120", "m*", function]);
    assert_eq!(returns.as_object().unwrap().len(), minions);
}

/// Every other second begins with a reload. The seconds without one are split into two halves,
/// whose difference shows the noise.
fn reloads(site: &Site, master: &Master<'_>) {
    let latencies = Latencies::watch(site.request_address());
    let began = Instant::now();
    let reloads = Sorted::of((0..RELOADS).map(|edition| {
        sleep((SECOND * (2 * edition + 1)).saturating_sub(began.elapsed()));
        site.write("etc/master.d/edit.conf", &format!("timeout: {}", 10 + edition));
        timed(|| assert_eq!(master.reload().changes.len(), 1))
    }));
    sleep(SECOND);
    let requests = latencies.finish();
    let p99 = |remainders: &[u64]| {
        let is_chosen = |request: &&Sample| remainders.contains(&(request.began.as_secs() % 4));
        Sorted::of(requests.iter().filter(is_chosen).map(|request| request.took)).at(99)
    };
    println!("  a reload {:.1} ms", reloads.at(50));
    println!(
        "  p99 in seconds with one {:.2} ms, and without {:.2} ms ({:.2} and {:.2} in its halves)",
        p99(&[1, 3]),
        p99(&[0, 2]),
        p99(&[0]),
        p99(&[2])
    );
}

/// The pause is the longest request of a minion that keeps asking.
fn upgrade(site: &Site, master: &Master<'_>) {
    let upgrades = [(); 5].map(|()| {
        let latencies = Latencies::watch(site.request_address());
        let report = master.upgrade();
        sleep(SECOND);
        (report, latencies.finish().into_iter().map(|request| request.took).max().unwrap())
    });
    println!(
        "  an upgrade pauses {} connections for {:.0} ms",
        upgrades[0].0["connections"],
        Sorted::of(upgrades.iter().map(|(_, pause)| *pause)).at(50)
    );
}

/// Starts simulated minions in a process of their own, and returns once all are alive.
pub(crate) fn start_swarm(
    site: &Site,
    master: &Master<'_>,
    minions: usize,
    profile: &str,
) -> Daemon {
    let count = minions.to_string();
    let mut swarm = site.command(&[
        "swarm",
        "--prefix",
        "m",
        "--duration",
        "1800",
        "--minions",
        &count,
        "--profile",
        profile,
    ]);
    let events = master.events();
    let swarm = Daemon::start(&mut swarm, &site.path("swarm.out"));
    for _ in 0..minions {
        events.next("saltern/member/*/alive");
    }
    swarm
}

fn measure(minions: usize) {
    println!("{minions} minions");
    let site = Contender::Saltern.site("");
    let master = site.start_installed();
    let _swarm = report("sign-in, pillar and start", &master, || {
        start_swarm(&site, &master, minions, "small")
    });
    report("a ping to all", &master, || run_on_all(&site, "test.ping", minions));
    report("a pillar refresh for all", &master, || {
        run_on_all(&site, "saltutil.refresh_pillar", minions);
    });
    let addresses = master.addresses();
    let jid = Jid::parse(&master.ping("m*").jid).unwrap();
    wait_until("every return to be stored", || {
        let cache = JobCache::new(&addresses.cachedir, addresses.hash_type);
        cache.returned(&jid).unwrap().len() == minions
    });

    sleep(SECOND * 2);
    println!("  memory {:.0} MiB", memory_of(master.pid()));
    println!("  idle CPU {:.2}% of a core", idle_cpu_of(master.pid(), HEARTBEAT));

    reloads(&site, &master);
    upgrade(&site, &master);
    run_on_all(&site, "test.ping", minions);
}

pub(crate) fn run() {
    measure(1000);
    measure(largest_fleet());
}

/// Measures the pause of an upgrade with 10,000 connections.
pub(crate) fn run_upgrades() {
    let site = Contender::Saltern.site("");
    let master = site.start_installed();
    let _swarm = start_swarm(&site, &master, 5000, "small");
    upgrade(&site, &master);
}
