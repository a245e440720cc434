//! Three masters and one member of etcd, beside one master alone.

use std::time::Duration;

use nix::sys::signal::Signal;
use saltern::client::control::Control;
use saltern_common::Jid;
use saltern_master::control::protocol::{
    ClusterMembers, Command, MemberList, Presence, Selection, StepDown,
};
use saltern_store::JobCache;
use saltern_tests::{Cluster, Daemon, Master, Site, identity, signal};

use super::highstate::count_until;
use super::site;
use crate::contender::Contender;
use crate::fleet::largest_fleet;
use crate::measure::{Sorted, cpu_of_each, memory_of, timed};

const COSTED_MINIONS: usize = 600;
const LARGEST_CLUSTER: usize = 25_002;
const ROUNDS: usize = 5;
/// Each job, and how often it is run.
const JOBS: [(&str, usize); 3] = [("state.apply", 3), ("pillar.items", 3), ("test.ping", 20)];

fn new_cluster() -> Cluster {
    let site = || {
        let site = Contender::Saltern.site("");
        // A master that joins must have no half of a key of its own.
        std::fs::remove_file(site.path("pki/master.pub")).unwrap();
        site
    };
    Cluster::new(3, site).expect("this part needs etcd")
}

fn ask<T: serde::de::DeserializeOwned>(site: &Site, command: &Command) -> T {
    Control::connect(&site.path("etc")).unwrap().ask(command).unwrap()
}

/// Gives each master its share of the minions, and returns once the first has them all as alive.
fn start_fleet(sites: &[Site], minions: usize, profile: &str) -> Vec<Daemon> {
    let share = (minions / sites.len()).to_string();
    let start = |(index, site): (usize, &Site)| {
        let mut command = site.command(&["swarm", "--profile", profile, "--duration", "1800"]);
        command.args(["--prefix", &format!("m{index}-"), "-n", &share]);
        Daemon::start(&mut command, &site.path("swarm.out"))
    };
    let swarms = sites.iter().enumerate().map(start).collect();
    let alive = Command::Members { selection: Selection::default(), status: vec![Presence::Alive] };
    let count = || {
        std::thread::sleep(Duration::from_secs(1));
        ask::<MemberList>(&sites[0], &alive).members.len()
    };
    assert_eq!(count_until(minions, count), minions);
    swarms
}

/// Returns once every master has every return.
fn run_on_all(master: &Master<'_>, sites: &[Site], function: &str, minions: usize) {
    let jid = Jid::parse(&master.publish("glob", "*", function, Vec::new()).jid).unwrap();
    for site in sites {
        let addresses = site::addresses(site);
        let cache = JobCache::new(&addresses.cachedir, addresses.hash_type);
        assert_eq!(count_until(minions, || cache.returned(&jid).unwrap().len()), minions);
    }
}

/// Returns the CPU of `pids` for each of [`JOBS`], for one minion.
fn costs(master: &Master<'_>, sites: &[Site], pids: &[i32]) -> [Duration; 3] {
    for site in sites {
        site::write_states(site);
        site::write_pillar(site, site::PILLAR_BYTES);
    }
    let _swarms = start_fleet(sites, COSTED_MINIONS, "real");
    JOBS.map(|(function, runs)| {
        run_on_all(master, sites, function, COSTED_MINIONS);
        let cpu = cpu_of_each(pids, || {
            for _ in 0..runs {
                run_on_all(master, sites, function, COSTED_MINIONS);
            }
        });
        cpu / (runs * COSTED_MINIONS) as u32
    })
}

fn compare_costs() {
    let alone = {
        let sites = [Contender::Saltern.site("")];
        let master = sites[0].start();
        costs(&master, &sites, &[master.pid()])
    };
    let cluster = new_cluster();
    let masters: [_; 3] = cluster.start_all();
    let pids = Vec::from_iter(masters.iter().map(Master::pid).chain([cluster.etcd_pid(0)]));
    let together = costs(&masters[0], &cluster.sites, &pids);
    for (((function, _), alone), together) in JOBS.iter().zip(alone).zip(together) {
        let ratio = together.div_duration_f64(alone);
        println!("  {function:<14} CPU {alone:.2?} alone, {together:.2?} on three ({ratio:.2}×)");
    }
}

fn until(mut holds: impl FnMut() -> bool) {
    while !holds() {
        std::thread::sleep(Duration::from_millis(2));
    }
}

fn print_times(what: &str, times: impl Iterator<Item = Duration>) {
    let times = Sorted::of(times);
    println!("  {what:<36} median {:.0} ms, longest {:.0} ms", times.at(50), times.at(100));
}

fn time_changes() {
    let cluster = new_cluster();
    let mut masters: [_; 3] = cluster.start_all();
    let sites = &cluster.sites;
    let step_down = |_| timed(|| ask::<StepDown>(&sites[0], &Command::ClusterStepDown {}));
    print_times("a step-down", (0..4 * ROUNDS).map(step_down));
    let accept = |number| {
        let path = format!("pki/minions/key{number}");
        sites[0].write(&path, &identity(0).public_pem);
        timed(|| until(|| sites.iter().all(|site| site.path(&path).exists())))
    };
    print_times("a key, until all have it", (0..4 * ROUNDS).map(accept));

    for how in [Signal::SIGTERM, Signal::SIGKILL, Signal::SIGSTOP] {
        let replace_leader = |_| {
            let leader = cluster.settle(&[0, 1, 2]);
            let witness = masters[(leader + 1) % 3].events();
            signal(masters[leader].pid(), how);
            let took = timed(|| witness.next("saltern/master/*/leader"));
            masters[leader].daemon.end(Signal::SIGKILL);
            masters[leader] = cluster.start(leader);
            took
        };
        print_times(&format!("{how}, until another leads"), (0..ROUNDS).map(replace_leader));
    }
}

fn hold_a_large_fleet() {
    let minions = LARGEST_CLUSTER.min(3 * largest_fleet());
    let cluster = new_cluster();
    let masters: [_; 3] = cluster.start_all();
    let mut swarms = Vec::new();
    let start = timed(|| swarms = start_fleet(&cluster.sites, minions, "small"));
    println!("  {minions} minions with new keys are alive after {start:.0?}");
    let ping = timed(|| run_on_all(&masters[0], &cluster.sites, "test.ping", minions));
    println!("  a ping to all, with every return on every master, {ping:.1?}");
    let memory = masters.each_ref().map(|master| memory_of(master.pid()).round());
    println!("  MiB: masters {memory:?}, etcd {:.0}", memory_of(cluster.etcd_pid(0)));
    let listed: ClusterMembers = ask(&cluster.sites[0], &Command::ClusterMembers {});
    let connected: usize = listed.masters.iter().filter_map(|master| master.minions).sum();
    let upgrade = masters[0].upgrade();
    println!(
        "  {connected} connected; an upgrade pauses for {:.0} ms",
        upgrade["pause_ms"].as_f64().unwrap()
    );
    let complaints = masters.iter().map(|master| master.daemon.output().matches("is lost").count());
    println!("  links lost: {}", complaints.sum::<usize>());
}

pub(crate) fn run() {
    compare_costs();
    time_changes();
    hold_a_large_fleet();
}
