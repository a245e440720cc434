//! Presence, leaves, and the budget for them.

use std::process::Command;
use std::thread;

use nix::sys::signal::Signal;
use saltern_common::{Map, map};
use saltern_tests::{Daemon, Site, Stock, has, on_both_series, run, signal, wait_until};
use serde_json::json;

on_both_series!(a_stock_minion_announces_leaves_returns_freezes_and_dies);

fn a_stock_minion_announces_leaves_returns_freezes_and_dies(stock: Stock) {
    let site = stock.site("auto_accept: true\npresence_events: true");
    site.write(
        "etc/master.d/series.conf",
        &format!("saltern: {{salt_version: {}, heartbeat: 1}}", stock.series),
    );
    let master = site.start();
    let events = master.events();
    let minion = stock.minion(&site, "web1", "mine_functions: {test.ping: []}");
    assert_eq!(events.next("salt/presence/change").data.field("new").to_json(), json!(["web1"]));
    assert_eq!(std::fs::read_dir(site.path("cache/jobs")).unwrap().count(), 0, "a probe is no job");
    site.json(&["run", "web1", "saltutil.sync_all"]);
    site.json(&["run", "web1", "mine.update"]);

    assert_eq!(
        stock.call(&site, "web1", &["--local", "saltern.leave", "duration=1h", "reason=kernel"]),
        true
    );
    assert_eq!(master.presence("web1"), "leaving");
    drop(minion);
    assert_eq!(events.next("saltern/member/web1/offline").data.text("reason"), Some("kernel"));
    site.saltern(&["run", "-t", "600", "web1", "test.ping"])
        .exits(1)
        .says("web1: offline (kernel); never sent");
    site.saltern(&["run", "--queue", "10m", "web1", "test.echo", "later"])
        .ok()
        .says("queued for its return");
    let mine = master.minion("other").ask("_mine_get", map! { "tgt" => "*", "fun" => "test.ping" });
    assert_eq!(mine.to_json(), json!({ "web1": true }));

    let minion = stock.start_minion(&site, "web1", &[]);
    assert_eq!(events.next("saltern/member/web1/*").data.text("status"), Some("alive"));
    assert_eq!(events.next("salt/job/*/ret/web1").data.text("return"), Some("later"));
    signal(-minion.pid(), Signal::SIGSTOP);
    events.next("saltern/member/web1/failed");
    signal(-minion.pid(), Signal::SIGCONT);
    events.next("saltern/member/web1/alive");
    drop(minion);
    master.wait_for_presence("web1", "failed");
}

/// The name of a network namespace, which is deleted with this value.
struct Namespace(String);

impl Drop for Namespace {
    fn drop(&mut self) {
        run(Command::new("ip").args(["netns", "delete", &self.0]));
    }
}

#[test]
fn a_minion_behind_a_cut_cable_fails_and_comes_back() {
    if !has(&["root", "ip"]) {
        return;
    }
    // Both ends are in namespaces of their own, joined by nothing but this cable.
    let stock = Stock::V3006;
    let name = |side: &str| format!("saltern-{}-{side}", std::process::id());
    let ip = |line: String| run(Command::new("ip").args(line.split(' '))).ok();
    let [near, far] = ["near", "far"].map(|side| Namespace(name(side)));
    for side in [&near, &far] {
        ip(format!("netns add {}", side.0));
    }
    ip(format!("-n {} link add cable type veth peer name cable netns {}", near.0, far.0));
    for (side, address) in [(&near, "192.0.2.1"), (&far, "192.0.2.2")] {
        ip(format!("-n {} address add {address}/24 dev cable", side.0));
        for link in ["cable", "lo"] {
            ip(format!("-n {} link set {link} up", side.0));
        }
    }
    let site = Site::new("auto_accept: true\ninterface: 192.0.2.1\nsaltern: {heartbeat: 1}");
    let start = |side: &Namespace, inner: Command, output: &str| {
        let mut command = Command::new("ip");
        command.args(["netns", "exec", &side.0]).arg(inner.get_program()).args(inner.get_args());
        for (name, value) in inner.get_envs() {
            if let Some(value) = value
                && name != "PATH"
            {
                command.env(name, value);
            }
        }
        Daemon::start(&mut command, &site.path(output))
    };
    let _master = start(&near, site.command(&["master"]), "master.out");
    stock.configure_minion(&site, "web1", "");
    site.write("web1/minion.d/far.conf", "master: 192.0.2.1");
    let mut minion = stock.command("salt-minion");
    minion.arg("-c").arg(site.path("web1"));
    let _minion = start(&far, minion, "web1.out");
    let becomes = |status: &str| {
        wait_until(status, || site.saltern(&["members", "--status", status]).out.contains("web1"));
    };

    becomes("alive");
    ip(format!("-n {} link set cable down", far.0));
    becomes("failed");
    ip(format!("-n {} link set cable up", far.0));
    becomes("alive");
}

#[test]
fn a_minion_speaks_only_for_itself_and_an_old_leave_changes_nothing() {
    let site = Site::new("");
    let master = site.start();
    let (mut web, web_jobs) = master.member("web1");
    let (_db, _db_jobs) = master.member("db1");
    let _never = master.minion("new1");
    let events = master.events();
    let posing =
        web.0.envelope(&web.0.load("_saltern_leave", map! { "id" => "db1" }).unwrap()).unwrap();
    assert_eq!(web.send(&posing), "bad load".into());
    web.fire("saltern/member/db1/failed", Map::new());
    web.ask("_saltern_leave", map! { "announced" => 1.0 });
    assert_eq!(["web1", "db1", "new1"].map(|id| master.presence(id)), ["alive", "alive", "none"]);

    web.ask("_saltern_leave", map! { "for" => "2s" });
    drop(web_jobs);
    assert_eq!(
        [(); 3].map(|()| events.next("saltern/member/*").tag),
        ["leaving", "offline", "failed"].map(|status| format!("saltern/member/web1/{status}"))
    );
    site.saltern(&["member", "leave", "web1", "--permanent"]).ok().says("left");
    site.saltern(&["member", "leave", "nobody"])
        .exits(1)
        .says("no accepted minion has the id nobody");
}

#[test]
fn two_leaves_at_once_cannot_both_take_the_last_slot() {
    let site =
        Site::new("nodegroups: {web: 'web*'}\nsaltern: {availability: {web: {min_alive: 2}}}");
    let master = site.start();
    let ids = ["web1", "web2", "web3"];
    let _members = ids.map(|id| master.member(id));
    site.saltern(&["member", "can-leave", "web1"]).ok().says("yes");
    let codes = thread::scope(|scope| {
        ids.map(|id| scope.spawn(|| site.saltern(&["member", "leave", id]).code))
            .map(|asking| asking.join().unwrap())
    });
    assert_eq!(codes.iter().filter(|code| **code == 0).count(), 1);
    let winner = codes.iter().position(|code| *code == 0).unwrap();
    let gone = ids[winner];
    let next = ids[(winner + 1) % 3];
    let last = ids[(winner + 2) % 3];
    site.saltern(&["member", "can-leave", next])
        .exits(1)
        .says(&format!("web must keep 2 alive, and would have 1 (down or away: {gone})"));

    let mut waiting = Daemon::start(
        &mut site.command(&["member", "leave", next, "--wait"]),
        &site.path("wait.out"),
    );
    wait_until("it to queue", || waiting.output().contains("waiting"));
    site.saltern(&["member", "return", gone]).ok().says("alive");
    assert!(waiting.wait().success());
    site.saltern(&["member", "leave", last, "--force"]).ok();
    let leaving = site.json(&["members", "-N", "web", "--status", "leaving"]);
    assert_eq!(leaving["members"].as_array().unwrap().len(), 2);
}

#[test]
fn the_table_survives_a_restart_which_fails_nobody_early() {
    let site = Site::new("");
    let mut master = site.start();
    let members = ["web1", "web2"].map(|id| master.member(id));
    let events = master.events();
    let watch =
        Daemon::start(&mut site.command(&["members", "--watch", "web2"]), &site.path("watch.out"));
    wait_until("the first listing", || watch.output().contains("alive"));
    site.saltern(&["member", "tag", "web1", "rack=é 7"]).ok();
    site.saltern(&["member", "leave", "web2", "--for", "1h", "--reason", "disk"]).ok();
    wait_until("the change", || watch.output().contains("(disk)"));
    site.saltern(&["stop", "--permanent"]).ok();
    assert_eq!(events.next("saltern/master/leaving").data.field("permanent"), &true.into());
    assert!(master.daemon.wait().success());
    drop(members);

    let master = site.start();
    let listed = site.json(&["members"])["members"].take();
    assert_eq!(listed[0]["status"], json!("alive"));
    assert_eq!(listed[0]["tags"], json!({ "rack": "é 7" }));
    assert_eq!(listed[1]["status"], json!("leaving"));
    master.apply("saltern: {reconnect_grace: 0s}");
    master.wait_for_presence("web1", "failed");
    assert_eq!(master.presence("web2"), "offline");
}

#[test]
fn without_probes_a_sign_in_counts_and_nothing_can_be_queued() {
    let site = Site::new("saltern: {probes: false}");
    let master = site.start();
    let mut jobs = master.minion("web1").subscribe("");
    assert_eq!(master.presence("web1"), "alive");
    site.saltern(&["run", "--queue", "1m", "*", "test.ping"]).exits(1).says("`saltern.probes`");
    master.ping("*");
    let frame = saltern_tests::block_on(jobs.socket.receive()).unwrap();
    assert_eq!(jobs.open(&frame).unwrap().text("fun"), Some("test.ping"));
}
