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

    let (peak, ()) = peak_memory_of(master.pid(), || {
        let began = Instant::now();
        let returns = || {
            master.metric(site::METRICS_PORT, "saltern_requests_total{command=\"_return\"}")
                as usize
        };
        let (turns, probed) = turns::longest_during(&master, || count_until(MINIONS, returns));
        assert_eq!(probed, MINIONS);
        println!(
            "{MINIONS} minions connect and answer their probes in {:.0?}; {turns}",
            began.elapsed()
        );
        println!("  memory {:.0} MiB", memory_of(master.pid()));

        let began = Instant::now();
        let ping = || site.json(&["run", "--timeout", "300", "m*", "test.ping"]);
        let (turns, answers) = turns::longest_during(&master, ping);
        assert_eq!(answers.as_object().unwrap().len(), MINIONS);
        println!("  a ping to all takes {:.1?}; {turns}", began.elapsed());

        let reloads = Sorted::of((0..20).map(|edition| {
            site.write("etc/master.d/edit.conf", &format!("timeout: {}", 10 + edition));
            timed(|| assert_eq!(master.reload().changes.len(), 1))
        }));
        println!(
            "  a reload takes {:.1} ms, and the longest {:.1} ms",
            reloads.at(50),
            reloads.at(100)
        );

        let (turns, took) = turns::longest_during(&master, || timed(|| site.json(&["members"])));
        println!("  `members` takes {took:.1?}; {turns}");
        rollout::held_back(&site, &master, MINIONS);
    });
    println!("  peak memory {peak:.0} MiB, which includes the simulated minions");
}
