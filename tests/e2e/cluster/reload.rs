//! Reloads and fetches that reach every master.

use nix::sys::signal::Signal;
use saltern_tests::{Daemon, Repository, has, signal, wait_until};
use serde_json::json;

use super::plain;

#[test]
fn a_reload_of_the_cluster_commits_on_all_or_none_and_a_plain_one_stays_local() {
    let Some(cluster) = plain(3) else { return };
    let [m0, m1, mut m2] = cluster.start_all();
    let site = &cluster.sites[1];
    let differing = || site.json(&["cluster", "members"])["differing_settings"].take();
    let usual = differing();

    cluster.configure("nodegroups: {web: 'web*'}");
    cluster.sites[2].write("etc/master.d/test.conf", "nodegroups: [");
    let rejected = site.saltern(&["reload", "--cluster", "--json"]).exits(1).json();
    assert_eq!(rejected["errors"].as_array().unwrap().len(), 1);
    assert!(rejected["errors"][0]["message"].as_str().unwrap().starts_with("on m2: "));
    assert!([&m0, &m1, &m2].iter().all(|master| master.status().generation == 1));

    cluster.configure("nodegroups: {web: 'web*'}");
    assert_eq!(site.json(&["reload", "--cluster", "--dry-run"])["result"], "valid");
    cluster.sites[0].json(&["reload"]);
    assert!(differing().as_array().unwrap().contains(&json!("nodegroups")));
    let applied = site.json(&["reload", "--cluster"]);
    let results = applied["masters"].as_array().unwrap().iter().map(|master| &master["result"]);
    assert_eq!(Vec::from_iter(results), ["applied", "unchanged", "applied"]);
    assert!([&m0, &m1, &m2].iter().all(|master| master.status().generation == 2));
    assert_eq!(differing(), usual);

    site.write("etc/master.d/test.conf", "nodegroups: {web: 'web*'}\nhash_type: sha512");
    site.saltern(&["reload", "--cluster"]).ok().says("the masters now differ in");
    wait_until("the warning", || {
        cluster.status(0)["problems"].to_string().contains("m1 has another")
    });

    cluster.configure("saltern: {cluster: {prefix: /other}}");
    site.saltern(&["reload"]).exits(1).says("`saltern.cluster.prefix` cannot change");

    cluster.configure("saltern: {cluster: {min_alive: 2}}");
    m2.daemon.end(Signal::SIGKILL);
    cluster.wait_for_status(1, 2, "failed");
    site.saltern(&["reload", "--cluster"]).exits(1).says("saltern cluster leave m2");
    site.json(&["cluster", "leave", "m2"]);
    site.saltern(&["reload", "--cluster"]).ok().says("m2 is away");
    site.saltern(&["cluster", "can-leave"]).exits(1).says("must keep 2 alive");
}

#[test]
fn masters_that_have_prepared_agree_on_the_outcome_if_the_one_that_asked_dies() {
    let Some(cluster) = plain(3) else { return };
    cluster.configure("log_level: info");
    let [mut m0, m1, m2] = cluster.start_all();
    cluster.configure("log_level: info\nnodegroups: {web: 'web*'}");
    // A master votes late while one of its workers is frozen.
    let worker = m2.workers()[0];
    signal(worker, Signal::SIGSTOP);
    let mut command = cluster.sites[0].command(&["reload", "--cluster"]);
    let _asking = Daemon::start(&mut command, &cluster.front.path("reload.out"));
    m1.wait_for_log("waits for the other masters");
    m0.daemon.end(Signal::SIGKILL);
    signal(worker, Signal::SIGCONT);
    for master in [&m1, &m2] {
        wait_until("the outcome", || master.status().last_reload.trigger == "command");
    }
    assert_eq!(m1.status().generation, m2.status().generation);
    cluster.sites[1].json(&["cluster", "leave", "m0"]);
    cluster.sites[1].json(&["reload", "--cluster"]);
    assert_eq!([&m1, &m2].map(|master| master.status().generation), [2, 2]);
}

#[test]
fn git_update_reaches_every_master() {
    let Some(cluster) = plain(2).filter(|_| has(&["git"])) else { return };
    let repository = Repository::new(&cluster.front, "states", &[("top.sls", "one")]);
    for site in &cluster.sites {
        site.lend(&["git"]);
    }
    let url = cluster.front.expand("file://$ROOT/states");
    cluster.configure(&format!(
        "fileserver_backend: [gitfs]\ngitfs_remotes: ['{url}']\ngitfs_update_interval: 3600"
    ));
    let [_m0, m1] = cluster.start_all();
    repository.commit("master", &[("new.sls", "two")]);
    assert_eq!(cluster.sites[0].json(&["git", "update"])["masters"][0]["name"], "m1");
    let files = m1.minion("web").ask("_file_list", saltern_common::map! { "saltenv" => "base" });
    assert!(files.as_list().unwrap().contains(&"new.sls".into()));
}
