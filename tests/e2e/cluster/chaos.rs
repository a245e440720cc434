//! Masters and etcd are killed, frozen and cut off at random, behind haproxy.
//!
//! `SALTERN_CHAOS_STEPS` makes it longer, and `SALTERN_CHAOS_SEED` picks other faults.

use std::collections::BTreeSet;
use std::sync::Mutex;
use std::sync::atomic::Ordering::SeqCst;

use nix::sys::signal::Signal;
use saltern_common::lock;
use saltern_tests::{Cluster, Dice, Master, Site, signal, wait_until};

use super::{accept, connected, roll_out, stored_return};
use crate::ledger::{CloseOnDrop, Ledger, number_from_env, result};

const MINIONS: usize = 6;
const ALL: [usize; 3] = [0, 1, 2];
const ETCD_HOSTS: [usize; 3] = [3, 4, 5];

#[derive(Clone, Copy, Debug)]
enum Fault {
    KillMaster,
    FreezeMaster,
    UnplugMaster,
    CutFromMasters,
    CutFromEtcd,
    FreezeEtcdMember,
    KillEtcdQuorum,
}

const FAULTS: [Fault; 7] = [
    Fault::KillMaster,
    Fault::FreezeMaster,
    Fault::UnplugMaster,
    Fault::CutFromMasters,
    Fault::CutFromEtcd,
    Fault::FreezeEtcdMember,
    Fault::KillEtcdQuorum,
];

/// The leaves that were granted to connected members, of which the budget allows one.
struct Leaves<'a> {
    ledger: &'a Ledger,
    /// Each member, with how often its connection had changed before it asked.
    granted: Mutex<Vec<(String, usize)>>,
}

impl Leaves<'_> {
    fn changes_of(&self, id: &str) -> usize {
        lock(&self.ledger.changes).iter().filter(|changed| *changed == id).count()
    }

    fn ask(&self, site: &Site, id: &str) {
        let changes = self.changes_of(id);
        let ran = site.saltern(&["member", "leave", id, "--json"]);
        if ran.code != 0 || ran.json()["member"]["connected"] != true {
            return;
        }
        // A leave ends when its member has been away, and has come back.
        let mut granted = lock(&self.granted);
        granted.retain(|(other, changes)| other != id && self.changes_of(other) == *changes);
        assert_eq!(*granted, [], "{id} was granted a leave too");
        granted.push((id.into(), changes));
    }

    fn end_all(&self, site: &Site) {
        lock(&self.granted).clear();
        let members = site.json(&["members", "--status", "leaving,offline"]);
        for member in members["members"].as_array().unwrap() {
            let id = member["id"].as_str().unwrap();
            wait_until("the leave to end", || site.saltern(&["member", "return", id]).code == 0);
        }
    }
}

impl Fault {
    fn begin(self, cluster: &Cluster, victim: usize, master: &mut Master<'_>) {
        let hosts = cluster.hosts.as_ref().unwrap();
        match self {
            Self::KillMaster => _ = master.daemon.end(Signal::SIGKILL),
            Self::FreezeMaster => signal(master.pid(), Signal::SIGSTOP),
            Self::UnplugMaster => hosts.unplug(victim),
            Self::CutFromMasters => hosts.cut(victim, &ALL),
            Self::CutFromEtcd => hosts.cut(victim, &ETCD_HOSTS),
            Self::FreezeEtcdMember => cluster.signal_etcd(victim, Signal::SIGSTOP),
            Self::KillEtcdQuorum => {
                cluster.kill_etcd(victim);
                cluster.kill_etcd((victim + 1) % 3);
            }
        }
    }

    fn end<'a>(self, cluster: &'a Cluster, victim: usize, master: &mut Master<'a>) {
        match self {
            Self::KillMaster => *master = cluster.start(victim),
            Self::FreezeMaster => signal(master.pid(), Signal::SIGCONT),
            Self::FreezeEtcdMember => cluster.signal_etcd(victim, Signal::SIGCONT),
            Self::KillEtcdQuorum => {
                cluster.spawn_etcd(victim);
                cluster.spawn_etcd((victim + 1) % 3);
            }
            _ => cluster.hosts.as_ref().unwrap().heal(),
        }
    }

    fn leaves_master_running(self) -> bool {
        !matches!(self, Self::KillMaster | Self::FreezeMaster)
    }
}

#[test]
fn no_budget_is_broken_no_acknowledged_return_is_lost_and_all_converge() {
    let Some(cluster) = Cluster::on_hosts(|| Site::new("")) else { return };
    let budget = format!("saltern: {{availability: {{all: {{min_alive: {}}}}}}}", MINIONS - 1);
    cluster.configure(&format!("nodegroups: {{all: 'w*'}}\n{budget}"));
    let mut masters: [_; 3] = cluster.start_all();
    let _balancer = cluster.balancer();
    let ledger = &Ledger::default();
    let leaves = &Leaves { ledger, granted: Mutex::default() };
    let ids: Vec<_> = (0..MINIONS).map(|number| format!("w{number}")).collect();
    let mut dice = Dice(number_from_env("SALTERN_CHAOS_SEED", 1));
    let steps = number_from_env("SALTERN_CHAOS_STEPS", FAULTS.len() as u64) as usize;
    let all_are_back = || {
        wait_until("the minions", || cluster.sites.iter().all(|site| connected(site) == ids));
    };

    std::thread::scope(|scope| {
        let _closing = CloseOnDrop(ledger);
        let address = cluster.front.request_address();
        for id in &ids {
            accept(&cluster, &ALL, id);
            scope.spawn(move || ledger.run_minion(address, id));
        }
        for step in 0..steps {
            let leader = cluster.settle(&ALL);
            all_are_back();
            leaves.end_all(&cluster.sites[leader]);
            // Each fault comes once before any comes by chance, and the leader is hit most often.
            let fault = FAULTS.get(step).copied().unwrap_or_else(|| dice.pick(&FAULTS));
            let victim = dice.pick(&[leader, leader, leader, 0, 1, 2]);
            let witness = (victim + 1) % 3;
            println!("step {step}: {fault:?} {victim}, with {leader} as the leader");
            if dice.below(2) == 0 {
                leaves.ask(&cluster.sites[witness], &ids[0]);
            }
            for master in &masters {
                master.ping("*");
            }
            fault.begin(&cluster, victim, &mut masters[victim]);
            std::thread::scope(|scope| {
                for (index, site) in cluster.sites.iter().enumerate() {
                    let id = &ids[index + 1];
                    if index != victim || fault.leaves_master_running() {
                        scope.spawn(move || leaves.ask(site, id));
                    }
                }
                let before = lock(&ledger.acknowledged).len();
                wait_until("returns to flow", || {
                    masters[witness].ping("*");
                    lock(&ledger.acknowledged).len() > before + 5 * MINIONS
                });
            });
            fault.end(&cluster, victim, &mut masters[victim]);
        }
        let leader = cluster.settle(&ALL);
        all_are_back();
        leaves.end_all(&cluster.sites[leader]);
        let name = roll_out(&cluster.sites[0], "*", &["test.ping"], 1);
        wait_until("the rollout", || {
            cluster.sites[1].json(&["rollout", "status", &name])["state"] == "done"
        });
    });

    assert_eq!(lock(&ledger.turns).len(), MINIONS);
    assert_eq!(ledger.delivered_twice.load(SeqCst), 0);
    let acknowledged = BTreeSet::from_iter(lock(&ledger.acknowledged).clone());
    for site in &cluster.sites {
        for (jid, id) in &acknowledged {
            let is_whole = || stored_return(site, jid, id).as_str() == Some(&result(jid, id));
            wait_until(&format!("{jid} of {id} on {}", site.host), is_whole);
        }
    }
}
