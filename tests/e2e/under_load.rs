//! The promise at full size: reloads and dying workers, and no message dropped.

use std::time::Duration;

use nix::sys::signal::Signal;
use saltern::swarm::{EDITION_GROUP, Ledger, Swarm};
use saltern_master::control::protocol::Outcome;
use saltern_tests::{Site, signal, wait_until};

/// Lets every minion get about one more answer, so that reloads fall amid traffic.
pub(crate) fn let_traffic_flow(swarm: &Swarm) {
    let goal = swarm.tally.requests.get() + swarm.tally.started.get();
    wait_until("more traffic", || swarm.tally.requests.get() >= goal);
}

#[track_caller]
pub(crate) fn assert_nothing_was_lost(swarm: Swarm, ledger: Ledger) {
    let balance = ledger.close().unwrap();
    let tally = swarm.stop().unwrap();
    assert!(balance.is_whole(), "{balance:?}");
    assert_eq!(tally.first_failure(), None, "a request failed or a connection broke");
    assert_eq!(
        [tally.jobs.get(), tally.returns.get()],
        [balance.returns_expected as u64; 2],
        "each job arrives once"
    );
    assert_eq!(tally.sign_ins.get(), tally.started.get());
    assert_eq!(tally.stale_answers.get(), 0);
}

#[test]
fn two_hundred_minions_lose_nothing_through_a_hundred_reloads_and_failing_workers() {
    let site = Site::new("auto_accept: true\nworker_threads: 5");
    site.write("pillar/top.sls", "base: {'*': [own]}");
    site.write("pillar/own.sls", "number: {{ grains['number'] }}");
    let master = site.start();
    let swarm = master.swarm(200, Some(Duration::ZERO));
    let ledger = Ledger::open(&master.addresses());

    let mut generation = 1;
    for edition in 1..=100 {
        let victim = master.workers()[edition as usize % 3];
        match edition % 20 {
            // Step 7 stops a worker across a reload, and step 15 across a rejection.
            7 | 15 => signal(victim, Signal::SIGSTOP),
            step if step % 3 == 0 => signal(victim, Signal::SIGKILL),
            _ => {}
        }
        let is_broken = edition % 5 == 0;
        let ending = if is_broken { "reactor: [\n" } else { "" };
        site.write(
            "etc/master.d/groups.conf",
            &format!("nodegroups: {{{EDITION_GROUP}: edition-{edition}}}\n{ending}"),
        );
        let report = master.reload();
        if !is_broken {
            swarm.expect_edition(edition);
            generation += 1;
            for worker in master.status().workers {
                assert!(worker.generation.is_none_or(|has| has == generation));
            }
        }
        let expected = if is_broken { Outcome::Rejected } else { Outcome::Applied };
        assert_eq!(report.result, expected);
        assert_eq!(report.generation, generation);
        let_traffic_flow(&swarm);
    }

    assert_eq!(master.status().minions_connected, 200);
    assert!(swarm.tally.returns.get() > 2000);
    assert_nothing_was_lost(swarm, ledger);
    let log = master.daemon.output();
    assert!(log.matches("died (signal: 9").count() >= 25, "{log}");
    assert!(log.matches("and is replaced").count() >= 5, "{log}");
}

#[test]
fn the_swarm_does_notice_an_old_generation() {
    let site = Site::new(&format!("auto_accept: true\nnodegroups: {{{EDITION_GROUP}: edition-1}}"));
    let master = site.start();
    let swarm = master.swarm(2, Some(Duration::ZERO));
    swarm.expect_edition(2);
    wait_until("a stale answer", || swarm.tally.stale_answers.get() > 0);
}
