//! Who leads, the masters' statuses, and the budgets that only one master may spend.

use indoc::indoc;
use nix::sys::signal::Signal;
use saltern::swarm::JobTraffic;
use saltern_common::map;
use saltern_tests::{Cluster, signal, wait_until};

use super::{accept, connected, plain, roll_out};
use crate::rollouts::scripted::{Scripted, status};

/// Runs one command on each of two masters at once, and returns how many succeeded.
fn race(cluster: &Cluster, commands: [(usize, &[&str]); 2]) -> usize {
    std::thread::scope(|scope| {
        let run = |(index, arguments): (usize, _)| {
            let site = &cluster.sites[index];
            scope.spawn(move || site.saltern(arguments).code)
        };
        commands
            .map(run)
            .into_iter()
            .filter_map(|ran| ran.join().ok())
            .filter(|code| *code == 0)
            .count()
    })
}

#[test]
fn masters_step_down_stop_fail_come_back_and_leave_for_good() {
    let Some(cluster) = plain(3) else { return };
    let [mut m0, mut m1, mut m2] = cluster.start_all();
    let events = m2.events();
    let answer = cluster.sites[2].json(&["cluster", "step-down"]);
    assert_eq!([&answer["previous"], &answer["leader"]], ["m0", "m1"]);
    assert_eq!(cluster.status(2)["leader"], "m1");
    events.next("saltern/master/m1/leader");
    cluster.sites[0].json(&["cluster", "tag", "m1", "rack=7"]);

    cluster.sites[1].saltern(&["stop", "--reason", "kernel"]).ok();
    let event = events.next("saltern/master/m1/*");
    assert_eq!(event.tag, "saltern/master/m1/offline");
    assert_eq!(event.data.text("reason"), Some("kernel"));
    assert_eq!(cluster.master(0, 1)["tags"]["rack"], "7");
    assert_eq!(cluster.status(0)["leader"], "m2");
    let _m1_again = cluster.start(1);
    assert!(m1.daemon.wait().success());
    assert_eq!(events.next("saltern/master/m1/*").tag, "saltern/master/m1/alive");

    signal(m2.pid(), Signal::SIGSTOP);
    cluster.wait_for_status(0, 2, "failed");
    cluster.settle(&[0, 1]);
    signal(m2.pid(), Signal::SIGCONT);
    assert_ne!(cluster.settle(&[0, 1, 2]), 2);
    cluster.wait_for_status(0, 2, "alive");

    m0.daemon.end(Signal::SIGKILL);
    cluster.wait_for_status(1, 0, "failed");
    cluster.sites[1].json(&["cluster", "leave", "m0", "--permanent"]);
    cluster.sites[2].json(&["cluster", "leave", "--permanent"]);
    assert!(m2.daemon.wait().success());
    assert_eq!([0, 2].map(|index| cluster.master(1, index)["status"].take()), ["left", "left"]);
    assert_eq!(cluster.settle(&[1]), 1);
    cluster.sites[1].saltern(&["cluster", "step-down"]).exits(1).says("no other master is alive");
}

#[test]
fn two_leaves_that_are_asked_of_two_masters_at_once_never_both_break_a_budget() {
    let Some(cluster) = plain(3) else { return };
    cluster.configure(indoc! {"
        nodegroups: {web: 'web*'}
        saltern: {availability: {web: {min_alive: 1}}, cluster: {min_alive: 2}}
    "});
    let [m0, _m1, m2] = cluster.start_all();
    let members = [(&m0, "web1"), (&m2, "web2")].map(|(master, id)| {
        accept(&cluster, &[0, 1, 2], id);
        master.member(id)
    });
    m0.wait_for_presence("web2", "alive");
    for _ in 0..5 {
        let leaves = [(1, &["member", "leave", "web1"][..]), (2, &["member", "leave", "web2"])];
        assert_eq!(race(&cluster, leaves), 1);
        cluster.sites[0].json(&["cluster", "step-down"]);
        let left = cluster.sites[0].json(&["members", "--status", "leaving"]);
        let other = if left["members"][0]["id"] == "web1" { "web2" } else { "web1" };
        cluster.sites[1]
            .saltern(&["member", "can-leave", other])
            .exits(1)
            .says("must keep 1 alive");
        for id in ["web1", "web2"] {
            cluster.sites[2].json(&["member", "return", id]);
        }
    }
    drop(members);
    for _ in 0..3 {
        assert_eq!(race(&cluster, [(0, &["cluster", "leave"]), (1, &["cluster", "leave"])]), 1);
        cluster.sites[2].saltern(&["cluster", "can-leave"]).exits(1).says("must keep 2 alive");
        for name in ["m0", "m1"] {
            cluster.sites[2].json(&["cluster", "return", name]);
        }
    }
}

#[test]
fn a_rollout_goes_on_under_the_next_leader_and_a_thawed_one_starts_no_turn() {
    let Some(cluster) = plain(3) else { return };
    let [m0, m1, m2] = cluster.start_all();
    let [mut a, mut b] = [(&m1, "a"), (&m2, "b")].map(|(master, id)| {
        accept(&cluster, &[0, 1, 2], id);
        let member = Scripted::join(master, id);
        m0.wait_for_presence(id, "alive");
        member
    });
    roll_out(&cluster.sites[2], "*", &["test.ping"], 1);
    let turn = a.expect("saltern_service.turn");

    // The old leader will wake up to a healthy member, and will not know of the pause.
    signal(m0.pid(), Signal::SIGSTOP);
    a.answer(&turn, map! { "outcome" => "healthy", "reason" => "" });
    cluster.settle(&[1, 2]);
    cluster.sites[1].json(&["rollout", "pause", "run-1"]);
    let again = a.expect("saltern_service.turn");
    assert_eq!(again.field("metadata"), turn.field("metadata"));
    a.answer(&again, map! { "outcome" => "healthy", "reason" => "" });
    signal(m0.pid(), Signal::SIGCONT);
    cluster.settle(&[0, 1, 2]);
    assert_eq!(status(&cluster.sites[0], "run-1")["state"], "paused");
    b.has_no_job(&m0);

    cluster.sites[0].json(&["rollout", "resume", "run-1"]);
    b.answer_turn("healthy");
    wait_until("the end", || status(&cluster.sites[2], "run-1")["state"] == "done");
    a.has_no_job(&m0);
}

#[test]
fn an_upgrade_under_load_keeps_the_leader_the_links_and_every_return() {
    let Some(cluster) = plain(2) else { return };
    cluster.configure("auto_accept: true");
    let [m0, m1] = cluster.start_all();
    let swarm = m1.swarm(10, None);
    wait_until("the members", || connected(&cluster.sites[0]).len() == 10);
    let events = m1.events();
    // An upgrade needs no file, and skips a record of a kind that it does not know.
    std::fs::remove_file(cluster.front.path("secret")).unwrap();
    cluster.etcdctl(&["put", "/saltern/v1/of a later release", "x"]).ok();
    let traffic = JobTraffic::start(&m0.addresses());
    for master in [&m0, &m1, &m0] {
        let before = swarm.tally.returns.get();
        master.upgrade();
        wait_until("returns", || swarm.tally.returns.get() > before + 100);
    }
    let jobs = traffic.stop().unwrap();
    assert!(jobs.is_complete(), "{jobs:?}");
    assert_eq!(swarm.tally.jobs.get(), jobs.returns_expected as u64);
    assert_eq!(cluster.settle(&[0, 1]), 0);
    let mut tags = events.tags_until_now();
    tags.retain(|tag| tag.starts_with("saltern/master/") || tag.starts_with("saltern/member/"));
    assert_eq!(tags, [""; 0]);
    assert!([&m0, &m1].iter().all(|master| !master.daemon.output().contains("is lost")));
}

#[test]
fn a_member_whose_master_the_leader_cannot_reach_is_not_taken_for_one_that_can_be_spared() {
    let Some(cluster) = plain(2) else { return };
    cluster.configure(indoc! {"
        nodegroups: {web: 'web*'}
        saltern: {availability: {web: {min_alive: 1}}, reconnect_grace: 0s}
    "});
    let [m0, m1] = cluster.start_all();
    accept(&cluster, &[0, 1], "web");
    let _member = m1.member("web");
    m0.wait_for_presence("web", "alive");
    signal(m1.pid(), Signal::SIGSTOP);
    m0.wait_for_presence("web", "failed");
    cluster.sites[0].saltern(&["member", "leave", "web"]).exits(1).says("must keep 1 alive");
}
