//! Jobs, returns, data and events, from one master to the others.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;
use saltern::client::minion::Subscription;
use saltern_common::{Map, Value, crypto, map};
use saltern_tests::{Events, FakeMinion, Master, block_on, signal, wait_until};

use super::{accept, connect, connected, plain, stored_return};

fn next_jid(jobs: &mut Subscription) -> String {
    block_on(jobs.next_job()).unwrap().text("jid").unwrap().into()
}

fn answer(minion: &mut FakeMinion, jid: &str, result: &str) {
    minion.ask("_return", map! { "jid" => jid, "fun" => "test.ping", "return" => result });
}

/// Returns the tags on one bus up to a marker from each of `senders`. Each master keeps the order
/// of its own events.
fn tags_from(events: &Events, senders: &mut [&mut FakeMinion]) -> Vec<String> {
    let mut markers = BTreeSet::new();
    for sender in senders {
        let marker = crypto::nonce().unwrap();
        sender.fire(&marker, Map::new());
        markers.insert(marker);
    }
    let mut tags = Vec::new();
    while !markers.is_empty() {
        let tag = events.next("*").tag;
        markers.remove(&tag);
        tags.push(tag);
    }
    tags
}

fn wait_until_alive(masters: &[&Master<'_>], id: &str) {
    for master in masters {
        master.wait_for_presence(id, "alive");
    }
}

#[test]
fn a_job_from_any_master_reaches_a_minion_with_split_connections_once_and_all_have_its_return() {
    let Some(cluster) = plain(3) else { return };
    let [m0, m1, m2] = cluster.start_all();
    let masters = [&m0, &m1, &m2];
    accept(&cluster, &[0, 1, 2], "web");
    let buses = masters.map(Master::events);
    let mut requests = m0.minion("web");
    let mut jobs = m1.minion("web").subscribe("");
    requests.answer_probe(&mut jobs);
    wait_until_alive(&masters, "web");

    let mut jids = BTreeSet::new();
    for master in masters.iter().cycle().take(30) {
        let jid = master.ping("web").jid;
        assert_eq!(next_jid(&mut jobs), jid);
        answer(&mut requests, &jid, "here");
        let copies =
            cluster.sites.iter().filter(|site| stored_return(site, &jid, "web").is_truthy());
        assert!(copies.count() >= 2, "the return was acknowledged before a second master had it");
        // A minion that has missed the acknowledgement sends the return again, to any master.
        answer(&mut m2.minion("web"), &jid, "here");
        jids.insert(jid);
    }
    assert_eq!(jids.len(), 30);

    for (bus, site) in buses.iter().zip(&cluster.sites) {
        let tags = tags_from(bus, &mut masters.map(|master| master.minion("web")).each_mut());
        let count = |tag: String| tags.iter().filter(|each| **each == tag).count();
        assert_eq!(count("saltern/member/web/alive".into()), 1);
        for jid in &jids {
            assert_eq!(count(format!("salt/job/{jid}/new")), 1);
            assert_eq!(count(format!("salt/job/{jid}/ret/web")), 1);
            assert_eq!(stored_return(site, jid, "web"), "here".into());
        }
    }

    requests.pillar(map! { "role" => "front" });
    requests.ask("_mine", map! { "data" => map! { "ip" => "10.1.1.1" } });
    for master in masters {
        assert_eq!(master.publish("grain", "role:front", "test.ping", Vec::new()).minions, ["web"]);
        let mine = master.minion("web").ask("_mine_get", map! { "tgt" => "*", "fun" => "ip" });
        assert_eq!(mine.field("web"), &"10.1.1.1".into());
    }
    let cleared =
        ["grains", "mine"].map(|kind| cluster.sites[2].path(&format!("cache/{kind}/web.p")));
    for file in &cleared {
        std::fs::remove_file(file).unwrap();
    }
    let grains = map! { "role" => "front" };
    requests.ask("_pillar", map! { "grains" => grains, "ver" => "2", "clean_cache" => true });
    requests.ask("_mine", map! { "data" => map! { "ip" => "10.1.1.1" } });
    assert!(cleared.iter().all(|file| file.exists()));
}

#[test]
fn a_minion_with_a_list_of_masters_gets_each_job_once_and_its_events_are_fired_and_reacted_to_once()
{
    let Some(cluster) = plain(2) else { return };
    cluster.configure("reactor: [deploy: [$ROOT/deploy.sls]]");
    for site in &cluster.sites {
        site.write("deploy.sls", "go: {local.test.echo: [tgt: web, arg: [deployed]]}");
    }
    let [m0, m1] = cluster.start_all();
    accept(&cluster, &[0, 1], "web");
    let (mut to_m0, mut older) = m0.member("web");
    let (mut to_m1, mut jobs) = m1.member("web");
    // Each master tells the other of its connection before it passes on a job.
    let jid = m1.ping("web").jid;
    wait_until("m0 to have the job", || {
        cluster.sites[0].saltern(&["members"]).out.contains("alive")
    });
    assert_eq!(next_jid(&mut jobs), jid);

    let events = m0.events();
    let scheduled = map! { "jid" => "req", "fun" => "test.ping", "schedule" => "s", "return" => 1 };
    for _ in 0..2 {
        for minion in [&mut to_m1, &mut to_m0] {
            minion.fire("deploy", Map::new());
        }
    }
    for minion in [&mut to_m1, &mut to_m0] {
        minion.ask("_return", scheduled.clone());
        // A scheduled job that has a returner keeps its jid, and `salt-call` sends no copies.
        minion
            .ask("_return", map! { "jid" => "7", "fun" => "f", "schedule" => "r", "return" => 1 });
        minion.ask("_return", map! { "jid" => "req", "fun" => "f", "return" => 1 });
    }
    for _ in 0..2 {
        assert_eq!(
            block_on(jobs.next_job()).unwrap().field("arg"),
            &Value::from_iter(["deployed"])
        );
    }
    let tags = tags_from(&events, &mut [&mut to_m0, &mut to_m1]);
    assert_eq!(tags.iter().filter(|tag| *tag == "deploy").count(), 2);
    assert_eq!(tags.iter().filter(|tag| tag.ends_with("/ret/web")).count(), 4);
    assert!(cluster.sites.iter().all(|site| stored_return(site, "7", "web").is_truthy()));
    let jid = m0.ping("web").jid;
    assert_eq!(next_jid(&mut jobs), jid);

    // The other connection has had none of these, and takes over when the first master leaves.
    cluster.sites[1].json(&["cluster", "leave"]);
    let jid = m1.ping("web").jid;
    assert_eq!(next_jid(&mut older), jid);
}

#[test]
fn a_master_that_was_away_or_frozen_catches_up_and_is_not_waited_for() {
    let Some(cluster) = plain(2) else { return };
    let [m0, mut m1] = cluster.start_all();
    accept(&cluster, &[0, 1], "web");
    let mut minion = m0.minion("web");
    signal(m1.pid(), Signal::SIGSTOP);
    answer(&mut minion, "1", "while frozen");

    signal(m1.pid(), Signal::SIGCONT);
    wait_until("the return", || stored_return(&cluster.sites[1], "1", "web").is_truthy());

    m1.daemon.end(Signal::SIGKILL);
    let large = "x".repeat(5 << 20);
    answer(&mut minion, "2", &large);
    minion.pillar(map! { "role" => "new" });
    let m1 = cluster.start(1);
    assert_eq!(m1.publish("grain", "role:new", "test.ping", Vec::new()).minions, ["web"]);
    cluster.settle(&[0, 1]);
    assert!(stored_return(&cluster.sites[1], "2", "web") == large.into());
}

#[test]
fn a_queued_job_goes_once_through_whichever_master_the_minion_comes_back_to() {
    let Some(cluster) = plain(3) else { return };
    let [mut m0, m1, m2] = cluster.start_all();
    accept(&cluster, &[0, 1, 2], "web");
    for word in ["one", "two"] {
        cluster.sites[0].saltern(&["run", "--queue", "1h", "web", "test.echo", word]).ok();
    }
    m0.daemon.end(Signal::SIGKILL);
    let (_minion, mut jobs) = m1.member("web");
    for word in ["one", "two"] {
        assert_eq!(block_on(jobs.next_job()).unwrap().field("arg"), &Value::from_iter([word]));
    }
    drop(jobs);
    m2.wait_for_presence("web", "failed");

    // A job that is queued later would come after any that were sent again.
    let m0 = cluster.start(0);
    for master in [&m0, &m2] {
        cluster.sites[1].saltern(&["run", "--queue", "1h", "web", "test.echo", "last"]).ok();
        let (_minion, mut jobs) = master.member("web");
        assert_eq!(block_on(jobs.next_job()).unwrap().field("arg"), &Value::from_iter(["last"]));
        drop(jobs);
        m1.wait_for_presence("web", "failed");
    }
}

#[test]
fn the_jobs_of_a_minion_that_a_leaving_master_lets_go_wait_for_it_and_its_serial_rises() {
    let Some(cluster) = plain(3) else { return };
    let [m0, m1, m2] = cluster.start_all();
    accept(&cluster, &[0, 1, 2], "web");
    let (mut minion, mut jobs) = m1.member("web");
    wait_until_alive(&[&m0, &m2], "web");
    cluster.sites[0].json(&["member", "leave", "web", "--reason", "soon"]);
    let before = m2.ping("web").jid;
    assert_eq!(cluster.health(1), "200");
    let verdict = cluster.sites[0].json(&["cluster", "leave", "m1"]);
    assert_eq!(verdict["member"]["status"], "leaving");
    assert_eq!(cluster.health(1), "503");
    assert_eq!(next_jid(&mut jobs), before);
    assert!(block_on(jobs.socket.receive()).is_err());

    let held: BTreeSet<_> = [&m0, &m1, &m2].map(|master| master.ping("web").jid).into();
    let mut elsewhere = connect(&m2, "web");
    elsewhere.sign_in();
    jobs.socket = elsewhere.subscribe("").socket;
    minion.answer_probe(&mut jobs);
    assert_eq!(BTreeSet::from_iter((0..3).map(|_| next_jid(&mut jobs))), held);
    let after = m0.ping("web").jid;
    assert_eq!(next_jid(&mut jobs), after);
    // The move is no reboot, so the minion's own leave is still to come.
    for master in [&m0, &m1, &m2] {
        assert_eq!(master.presence("web"), "leaving");
    }
    // Nor is it one when the masters tell each other of the minion again, after upgrades.
    for master in [&m2, &m0] {
        master.upgrade();
        master.upgrade();
    }
    cluster.settle(&[0, 1, 2]);
    for site in &cluster.sites {
        wait_until("the minion to be seen", || connected(site) == ["web"]);
        assert_eq!(site.json(&["members"])["members"][0]["status"], "leaving");
    }
    cluster.sites[1].json(&["cluster", "return"]);
    assert_eq!(cluster.health(1), "200");
}
