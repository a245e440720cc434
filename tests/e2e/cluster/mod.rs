//! Several masters on a real etcd.

mod chaos;
mod jobs;
mod joining;
mod keys;
mod leadership;
mod operators;
mod outage;
mod reload;
mod rolling;
mod stock;

use saltern::client::control::Control;
use saltern_common::{Jid, MinionId, Value};
use saltern_master::control::protocol::{Command, MemberList, RolloutStatus};
use saltern_store::JobCache;
use saltern_tests::{Cluster, FakeMinion, Master, Site, identity, wait_until};
use serde_json::json;

/// Makes masters that have no Python.
fn plain(masters: usize) -> Option<Cluster> {
    Cluster::new(masters, || Site::new(""))
}

/// Accepts a minion on the first master, and waits until each of `running` has its key.
fn accept(cluster: &Cluster, running: &[usize], id: &str) {
    cluster.sites[running[0]].write(&format!("pki/minions/{id}"), &identity(0).public_pem);
    wait_for_key(cluster, running, id, Some("minions"));
}

/// Waits until each of `running` has the minion's key in this directory alone, or in none.
#[track_caller]
fn wait_for_key(cluster: &Cluster, running: &[usize], id: &str, dir: Option<&str>) {
    for &index in running {
        let has = |name: &str| cluster.sites[index].path(&format!("pki/{name}/{id}")).exists();
        let is_right = |name| has(name) == (dir == Some(name));
        wait_until(&format!("m{index} to have {id} in {dir:?}"), || {
            ["minions", "minions_pre", "minions_rejected"].into_iter().all(is_right)
        });
    }
}

fn connect(master: &Master<'_>, id: &str) -> FakeMinion {
    FakeMinion::connect(master.addresses().request_address, id, 0)
}

fn stored_return(site: &Site, jid: &str, id: &str) -> Value {
    let cache = JobCache::new(&site.path("cache"), saltern_common::crypto::HashType::Sha256);
    let stored = cache.return_of(&Jid::parse(jid).unwrap(), &MinionId::parse(id).unwrap());
    stored.unwrap().field("return").clone()
}

/// Starts the rollout of a job without waiting for it, and returns its name.
fn roll_out(site: &Site, target: &str, call: &[&str], max_parallel: u32) -> String {
    let job = json!({
        "selection": { "kind": "glob", "target": target },
        "function": call[0],
        "arguments": call[1..],
        "health": {},
        "update": { "max_parallel": max_parallel, "min_healthy_time": "0s" },
    });
    let command = Command::RolloutRun { job: serde_json::from_value(job).unwrap() };
    Control::connect(&site.path("etc")).unwrap().ask::<RolloutStatus>(&command).unwrap().service
}

/// Returns the ids of the members that a master has as connected.
fn connected(site: &Site) -> Vec<String> {
    let members: MemberList = serde_json::from_value(site.json(&["members"])).unwrap();
    let connected = members.members.into_iter().filter(|member| member.connected);
    connected.map(|member| member.id.to_string()).collect()
}
