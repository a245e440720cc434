//! Every fault at random, while the minions keep a ledger of their own.
//!
//! `SALTERN_CHAOS_STEPS` makes it longer, and `SALTERN_CHAOS_SEED` picks other faults.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering::SeqCst;

use indoc::formatdoc;
use nix::sys::signal::Signal;
use saltern::client::control::Control;
use saltern_common::{Jid, MinionId, lock};
use saltern_master::control::protocol::{Command, RolloutStatus};
use saltern_store::JobCache;
use saltern_tests::{Dice, Site, Stock, block_on, identity, signal, wait_until};
use serde_json::json;

use crate::ledger::{CloseOnDrop, Ledger, number_from_env, result};

const MINIONS: usize = 8;

/// An `event_return` that writes each tag on a line of `returned`.
const RETURNER: &str = "
def event_return(events):
    with open('$ROOT/returned', 'a') as file:
        file.write(''.join(event['tag'] + '\\n' for event in events))
";

pub(crate) fn add_returner(site: &Site) {
    site.write("modules/returners/tags.py", RETURNER);
    site.write(
        "etc/master.d/returner.conf",
        "event_return: tags\nevent_return_whitelist: [saltern/rollout/*]",
    );
}

/// Starts a rollout of a job to every minion, which runs beside the faults.
fn start_rollout(site: &Site) {
    let mut control = Control::connect(&site.path("etc")).unwrap();
    let job = json!({
        "selection": { "kind": "glob", "target": "m*" },
        "function": "test.ping",
        "arguments": [],
        "health": {},
        "update": { "splay": "1s", "min_healthy_time": "0s", "healthy_deadline": "2s" },
    });
    let job = serde_json::from_value(job).unwrap();
    control.ask::<RolloutStatus>(&Command::RolloutRun { job }).unwrap();
}

#[test]
#[expect(clippy::too_many_lines, reason = "one long scenario")]
fn no_acknowledged_return_is_lost_no_job_comes_twice_and_generations_never_go_back() {
    let settings = |workers: usize, step: u64| {
        formatdoc! {"
            auto_accept: true
            worker_threads: {workers}
            nodegroups: {{step: s{step}}}
            ext_pillar: [cmd_yaml: 'echo from_python: 1']"}
    };
    let site = Stock::V3008.plugin_site(&settings(3, 0));
    let ledger = Ledger::default();
    add_returner(&site);
    site.write("pki/minions/away", &identity(0).public_pem);
    let mut dice = Dice(number_from_env("SALTERN_CHAOS_SEED", 1));
    let mut master = Some(site.start_installed());
    let mut generation = 1;
    let mut stopped = None;
    let steps = number_from_env("SALTERN_CHAOS_STEPS", 27);
    std::thread::scope(|scope| {
        let _closing = CloseOnDrop(&ledger);
        let ledger = &ledger;
        let address = site.request_address();
        for number in 0..MINIONS {
            scope.spawn(move || ledger.run_minion(address, &format!("m{number}")));
        }
        for number in 0..MINIONS {
            master.as_ref().unwrap().wait_for_presence(&format!("m{number}"), "alive");
        }
        start_rollout(&site);

        for step in 1..=steps {
            site.saltern(&["run", "--queue", "1h", "away", "test.echo", &step.to_string()]).ok();
            let running = master.as_mut().unwrap();
            let worker = dice.pick(&running.workers());
            let host = running.status().python.host.map(|pid| pid as i32);
            let acknowledged = lock(&ledger.acknowledged).len();
            for _ in 0..4 {
                running.ping("*");
            }
            if let Some(pid) = stopped.take() {
                signal(pid, Signal::SIGCONT);
            }

            // Each fault comes once before any comes by chance.
            let fault = if step <= 9 { step as usize - 1 } else { dice.below(9) };
            match fault {
                0 => running.apply(&settings(3, step)),
                1 => running.apply(&settings(1 + dice.below(5), step)),
                2 => drop(running.upgrade()),
                3 => signal(worker, Signal::SIGKILL),
                4 => signal(worker, Signal::SIGSTOP),
                5 => {
                    if let Some(host) = host {
                        signal(host, Signal::SIGKILL);
                    }
                }
                6 => {
                    if let Some(host) = host {
                        signal(host, Signal::SIGSTOP);
                    }
                    stopped = host;
                }
                7 => ledger.connections_to_cut.store(1 + dice.below(MINIONS), SeqCst),
                _ => {
                    running.daemon.end(Signal::SIGKILL);
                    drop(master.take());
                    master = Some(site.start_installed());
                }
            }
            let running = master.as_ref().unwrap();
            wait_until("returns to flow", || {
                running.ping("*");
                lock(&ledger.acknowledged).len() > acknowledged + MINIONS
            });
            let before = std::mem::replace(&mut generation, running.status().generation);
            assert!(generation >= before, "step {step}: generation {generation} after {before}");
        }

        if let Some(pid) = stopped {
            signal(pid, Signal::SIGCONT);
        }
        let pillars = ledger.pillars.load(SeqCst);
        wait_until("Python to serve again", || ledger.pillars.load(SeqCst) > pillars);
        wait_until("the rollout to end", || {
            // A turn that was lost with a connection is overdue, and waits for an operator.
            site.saltern(&["rollout", "resume", "run-1"]);
            site.json(&["rollout", "list"])["rollouts"][0]["state"] == "done"
        });
    });

    let turns = lock(&ledger.turns);
    assert_eq!(turns.iter().map(|(member, _)| member).collect::<BTreeSet<_>>().len(), MINIONS);
    wait_until("the returner to hear of the rollout", || site.read("returned").contains("run-1/"));
    let (_away, mut jobs) = master.as_ref().unwrap().member("away");
    let queued = std::iter::repeat_with(|| block_on(jobs.next_job()).unwrap())
        .filter_map(|job| job.field("arg").as_list()?.first()?.as_int::<u64>());
    assert!(queued.take(steps as usize).eq(1..=steps), "each queued job comes once, and in order");

    assert_eq!(ledger.delivered_twice.load(SeqCst), 0);
    let addresses = master.unwrap().addresses();
    let cache = JobCache::new(&addresses.cachedir, addresses.hash_type);
    for (jid, id) in lock(&ledger.acknowledged).iter() {
        let stored =
            cache.return_of(&Jid::parse(jid).unwrap(), &MinionId::parse(id).unwrap()).unwrap();
        assert!(
            stored.field("return").as_str() == Some(&result(jid, id)),
            "{jid} of {id} is not whole"
        );
    }
}
