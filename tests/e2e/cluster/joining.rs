//! How a cluster begins, who may join it, and how it ends.

use nix::sys::signal::Signal;
use saltern_common::map;
use saltern_tests::{Site, block_on, has, identity, run, wait_until};

use super::{accept, plain, roll_out, stored_return, wait_for_key};

#[test]
fn a_site_becomes_a_cluster_and_any_of_its_masters_can_go_on_alone() {
    let Some(cluster) = plain(2) else { return };
    let [first, second] = &cluster.sites[..] else { unreachable!() };
    let settings = first.read("etc/master.d/cluster.conf");
    first.write("etc/master.d/cluster.conf", "");
    let mut alone = first.start();
    let mut minion = alone.minion("web");
    minion.pillar(map! { "role" => "front" });
    minion.ask("_return", map! { "jid" => "1", "fun" => "test.echo", "return" => "early" });
    for number in 0..2000 {
        first.write(&format!("pki/minions/a{number}"), &identity(0).public_pem);
    }
    first.json(&["member", "tag", "web", "rack=7"]);
    first.saltern(&["run", "--queue", "1h", "web", "test.echo", "hush-hush"]).ok();
    roll_out(first, "web", &["test.ping"], 1);
    alone.daemon.end(Signal::SIGTERM);

    first.write("etc/master.d/cluster.conf", &settings);
    let [mut m0, mut m1] = cluster.start_all();
    assert_eq!(second.read("pki/master.pub"), first.read("pki/master.pub"));
    assert_eq!(stored_return(second, "1", "web"), "early".into());
    assert_eq!(second.json(&["members", "-G", "role:front"])["members"][0]["tags"]["rack"], "7");
    let everything = cluster.etcdctl(&["get", "--prefix", "/saltern/"]).ok().out;
    assert!(everything.contains("/saltern/v1/keys/web"));
    for secret in ["PRIVATE", "PUBLIC KEY", "hush-hush", "publish_key", "rack"] {
        assert!(!everything.contains(secret), "{secret} is in etcd");
    }

    m0.daemon.end(Signal::SIGTERM);
    m1.daemon.end(Signal::SIGTERM);
    cluster.kill_etcd(0);
    let own_settings = second.read("etc/master.d/cluster.conf");
    second.write("etc/master.d/cluster.conf", "");
    let alone = second.start();
    assert_eq!(second.json(&["members", "web"])["members"][0]["tags"]["rack"], "7");
    assert_eq!(second.json(&["rollout", "list"])["rollouts"][0]["service"], "run-1");
    // The minion's session is still the one from before there was a cluster.
    minion.0.socket = super::connect(&alone, "web").0.socket;
    assert!(minion.ask("_file_envs", map! {}).is_truthy());
    let (_minion, mut jobs) = alone.member("web");
    assert_eq!(block_on(jobs.next_job()).unwrap().field("arg").to_json()[0], "hush-hush");

    // etcd still has that job as queued.
    drop(alone);
    cluster.spawn_etcd(0);
    second.write("etc/master.d/cluster.conf", &own_settings);
    second.saltern(&["master"]).exits(1).says("has run alone since");
}

#[test]
fn a_master_with_another_key_secret_or_a_name_in_use_is_refused_and_keeps_all_it_has() {
    let Some(cluster) = plain(2) else { return };
    let _m0 = cluster.start(0);
    accept(&cluster, &[0], "web");
    let site = &cluster.sites[1];
    let settings = site.read("etc/master.d/cluster.conf");

    let own_key = identity(1).key.pem(None).unwrap();
    site.write("pki/master.pem", own_key.expose());
    site.write("pki/minions/its-own", &identity(0).public_pem);
    site.saltern(&["master"]).exits(1).says("another identity").says("if its 1 accepted minions");
    assert_eq!(site.read("pki/master.pem"), own_key.expose());
    assert_eq!(site.json(&["key", "list"])["accepted"], serde_json::json!(["its-own"]));
    assert!(!cluster.etcdctl(&["get", "--prefix", "--keys-only", "/"]).out.contains("m1"));

    std::fs::remove_dir_all(site.path("pki")).unwrap();
    site.write("secret", &"another secret ".repeat(3));
    let front = cluster.front.expand("$ROOT");
    site.write("etc/master.d/cluster.conf", &settings.replace(&front, "$ROOT"));
    site.saltern(&["master"]).exits(1).says("has another secret than");
    assert!(!site.path("pki/master.pem").exists());
    site.write("secret", "short");
    site.saltern(&["check"]).exits(1).says("has 5 bytes, and needs 32");

    site.write("etc/master.d/cluster.conf", &settings.replace("name: m1", "name: m0"));
    site.saltern(&["master"]).exits(1).says("a master named m0 is running at");
}

#[test]
fn an_etcd_that_has_lost_everything_is_filled_again_from_the_masters() {
    let Some(cluster) = plain(3) else { return };
    let [m0, _m1] = cluster.start_all();
    accept(&cluster, &[0, 1], "web");
    cluster.sites[1].json(&["member", "tag", "web", "rack=7"]);
    cluster.sites[1].saltern(&["run", "--queue", "1h", "web", "test.echo", "kept"]).ok();
    wait_until("m0 to store the job", || cluster.sites[0].has_stored("kept"));

    cluster.kill_etcd(0);
    std::fs::remove_dir_all(cluster.front.path("etcd0")).unwrap();
    cluster.spawn_etcd(0);
    wait_until("the records", || {
        cluster.etcdctl(&["get", "/saltern/v1/seeded"]).out.contains("seed")
    });
    cluster.settle(&[0, 1]);
    let m2 = cluster.start(2);
    wait_for_key(&cluster, &[0, 1, 2], "web", Some("minions"));
    assert_eq!(cluster.sites[2].json(&["members"])["members"][0]["tags"]["rack"], "7");
    let (_minion, mut jobs) = m2.member("web");
    assert_eq!(block_on(jobs.next_job()).unwrap().field("arg").to_json()[0], "kept");
    m0.wait_for_presence("web", "alive");
}

#[test]
fn the_demo_loses_nothing_and_says_how_to_get_etcd() {
    let site = Site::new("");
    site.saltern(&["demo", "--cluster"]).exits(1).says("apt install etcd-server");
    if has(&["etcd"]) {
        site.lend(&["etcd"]);
        let ran = run(&mut site.command(&["demo", "--cluster"])).ok();
        ran.says("leaving").says("0 returns lost");
    }
}
