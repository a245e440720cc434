//! While etcd is away.

use nix::sys::signal::Signal;
use saltern::client::minion::SignIn;
use saltern_common::map;
use saltern_tests::{block_on, wait_until};

use super::{accept, connect, plain, stored_return, wait_for_key};

#[test]
fn jobs_go_on_a_master_starts_a_deleted_key_is_barred_and_the_rest_is_refused() {
    let Some(cluster) = plain(2) else { return };
    let [m0, mut m1] = cluster.start_all();
    for id in ["web", "stolen", "away"] {
        accept(&cluster, &[0, 1], id);
    }
    assert_eq!(connect(&m0, "new").sign_in(), SignIn::Pending);
    let mut stolen = m0.minion("stolen");
    cluster.kill_etcd(0);
    wait_until("m0 to notice", || cluster.status(0)["etcd_error"].is_string());
    m1.daemon.end(Signal::SIGKILL);
    let m1 = cluster.start(1);

    let (mut minion, mut jobs) = m1.member("web");
    m0.wait_for_presence("web", "alive");
    let jid = m0.ping("web").jid;
    assert_eq!(block_on(jobs.next_job()).unwrap().text("jid"), Some(&*jid));
    minion.ask("_return", map! { "jid" => &jid, "fun" => "test.ping", "return" => true });
    assert!(stored_return(&cluster.sites[0], &jid, "web").is_truthy());
    assert_eq!(cluster.health(1), "200");

    let site = &cluster.sites[0];
    site.saltern(&["status"]).ok().says("etcd is away");
    site.saltern(&["cluster", "members"]).ok().says("m1  alive").says("etcd is away");
    for command in [
        "member leave web",
        "member tag web a=b",
        "rollout run web test.ping",
        "cluster leave",
        "cluster step-down",
        "reload --cluster",
        "key accept --yes new",
        "run --queue 1h away test.ping",
    ] {
        site.saltern(&Vec::from_iter(command.split(' '))).exits(1).says("etcd is away");
    }
    site.saltern(&["key", "delete", "--yes", "stolen"]).ok().says("on this master alone");
    assert!(block_on(stolen.0.request("_file_envs", map! {})).is_err());

    let events = m1.events();
    cluster.spawn_etcd(0);
    cluster.settle(&[0, 1]);
    wait_for_key(&cluster, &[0, 1], "stolen", None);
    events.next("key");
    assert_eq!(site.json(&["members", "web"])["members"][0]["status"], "alive");
}

#[test]
fn a_key_that_was_accepted_meanwhile_gives_way_to_a_rejection_and_the_publish_key_is_rotated() {
    let Some(cluster) = plain(2) else { return };
    let [m0, m1] = cluster.start_all();
    assert_eq!(connect(&m0, "web").sign_in(), SignIn::Pending);
    wait_for_key(&cluster, &[0, 1], "web", Some("minions_pre"));
    let site = &cluster.sites[1];
    let settings = site.read("etc/master.d/cluster.conf");
    site.write("etc/master.d/cluster.conf", &settings.replace("22379", "22378"));
    site.json(&["reload"]);
    wait_until("m1 to lose etcd", || cluster.status(1)["etcd_error"].is_string());

    std::fs::rename(site.path("pki/minions_pre/web"), site.path("pki/minions/web")).unwrap();
    assert_eq!(connect(&m1, "web").sign_in(), SignIn::Accepted);
    cluster.sites[0].saltern(&["key", "reject", "web"]).ok();
    // A master that has links still reaches the leader.
    accept(&cluster, &[0], "other");
    site.json(&["member", "tag", "other", "rack=7"]);
    let events = m0.events();
    site.write("etc/master.d/cluster.conf", &settings);
    site.json(&["reload"]);
    wait_for_key(&cluster, &[0, 1], "web", Some("minions_rejected"));
    events.next("key");
}
