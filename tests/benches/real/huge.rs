//! 100,000 minions on connections in memory, with the real hub, members, rollouts and workers.

use std::process::Command;
use std::time::Instant;

use saltern_tests::{Master, identity};

use super::highstate::count_until;
use super::{memory_fleet, rollout, site, turns};
use crate::contender::Contender;
use crate::measure::{Sorted, memory_of, peak_memory_of, timed};

const MINIONS: usize = 100_000;

pub(crate) fn run() {
    let site = site::of(Contender::Saltern, rollout::SETTINGS);
    site::accept(&site, MINIONS);
    std::fs::write(site.path("etc/token"), identity(0).key.sign_x931(b"salt").unwrap()).unwrap();
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.arg(memory_fleet::COMMAND).arg(site.path("etc")).arg(MINIONS.to_string());
    let master = Master::spawn(&site, &mut command).ready();

    println!("{MINIONS} minions; the memory includes theirs");
    step(&master, "they connect and answer their probes", || {
        let returns = "saltern_requests_total{command=\"_return\"}";
        let count = || master.metric(site::METRICS_PORT, returns) as usize;
        assert_eq!(count_until(MINIONS, count), MINIONS);
    });
    step(&master, "a ping to all", || {
        let answers = site.json(&["run", "--timeout", "300", "m*", "test.ping"]);
        assert_eq!(answers.as_object().unwrap().len(), MINIONS);
    });

    let reloads = Sorted::of((0..20).map(|edition| {
        site.write("etc/master.d/edit.conf", &format!("timeout: {}", 10 + edition));
        timed(|| assert_eq!(master.reload().changes.len(), 1))
    }));
    println!(
        "  a reload takes {:.1} ms, and the longest {:.1} ms",
        reloads.at(50),
        reloads.at(100)
    );

    step(&master, "`members`", || {
        assert_eq!(site.json(&["members"])["members"].as_array().unwrap().len(), MINIONS);
    });
    let (peak, ()) = peak_memory_of(master.pid(), || rollout::held_back(&site, &master, MINIONS));
    println!("    peak {peak:.0} MiB");
}

fn step(master: &Master<'_>, what: &str, work: impl FnOnce()) {
    let began = Instant::now();
    let (peak, (turns, ())) = peak_memory_of(master.pid(), || turns::longest_during(master, work));
    println!("  {what}: {:.1?}; {turns}", began.elapsed());
    println!("    peak {peak:.0} MiB, then {:.0} MiB", memory_of(master.pid()));
}
