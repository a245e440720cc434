//! A new binary takes over, and no minion notices.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::Duration;

use nix::sys::signal::Signal;
use saltern::swarm::Ledger;
use saltern_common::{Map, Value, map, msgpack, zmtp};
use saltern_tests::{
    Site, Stock, binary, block_on, descriptors_of, identity, locate, on_both_series, signal,
    wait_for, wait_until,
};
use serde_json::json;

use crate::under_load::{assert_nothing_was_lost, let_traffic_flow};

fn install_bytes(site: &Site, name: &str, bytes: &[u8]) {
    fs::write(site.path(name), bytes).unwrap();
    fs::set_permissions(site.path(name), PermissionsExt::from_mode(0o755)).unwrap();
    site.install(&site.path(name));
}

/// Returns the real binary, with one of its texts changed to another of the same length.
fn patched(old: &str, new: &str) -> Vec<u8> {
    let mut bytes = fs::read(binary()).unwrap();
    let places: Vec<_> = memchr::memmem::find_iter(&bytes, old).collect();
    assert!(!places.is_empty());
    for at in places {
        bytes[at..at + old.len()].copy_from_slice(new.as_bytes());
    }
    bytes
}

#[test]
fn five_upgrades_under_load_lose_nothing() {
    let site = Site::new("auto_accept: true");
    let master = site.start_installed();
    let swarm = master.swarm(100, Some(Duration::ZERO));
    let ledger = Ledger::open(&master.addresses());
    let events = master.events();
    for round in 0..5 {
        let copy = site.path(&format!("release-{round}"));
        fs::copy(binary(), &copy).unwrap();
        site.install(&copy);
        if round % 2 == 0 {
            assert!(master.upgrade()["connections"].as_u64().unwrap() > 200);
        } else {
            signal(master.pid(), Signal::SIGUSR2);
        }
        assert_eq!(events.next("saltern/upgrade/*").tag, "saltern/upgrade/upgraded");
        assert_eq!(fs::read_link(format!("/proc/{}/exe", master.pid())).unwrap(), copy);
        let_traffic_flow(&swarm);
    }
    let status = master.status();
    assert_eq!(status.pid as i32, master.pid());
    assert_eq!(status.generation, 1);
    assert_eq!(status.minions_connected, 100);
    assert_eq!(master.presence("m7"), "alive");
    assert_nothing_was_lost(swarm, ledger);
}

#[test]
fn half_read_and_half_written_frames_leaves_and_queued_jobs_are_carried_over() {
    let site = Site::new("timeout: 6");
    let master = site.start_installed();
    let (mut minion, mut jobs) = master.member("web1");
    let away = master.member("web2");
    site.saltern(&["member", "leave", "web2", "--reason", "kernel"]).ok();
    drop(away);
    site.saltern(&["run", "--queue", "1h", "--timeout", "0", "web2", "test.ping"]);
    // This job is larger than the kernel's buffers.
    let large = Value::from("x".repeat(20 << 20));
    master.publish("glob", "web1", "test.echo", vec![large.clone()]);
    let ping = map! { "enc" => "clear", "version" => 3, "load" => map! { "cmd" => "ping" } };
    let request = zmtp::message(&[vec![], msgpack::encode_map(&ping)]);
    block_on(minion.0.socket.send(&request[..20])).unwrap();
    site.configure("timeout: 7");

    master.upgrade();
    let descriptors = descriptors_of(master.pid());
    master.upgrade();
    wait_until("no descriptor to be left over", || descriptors_of(master.pid()) <= descriptors);

    block_on(minion.0.socket.send(&request[20..])).unwrap();
    assert_eq!(
        msgpack::decode_map(&block_on(minion.0.socket.receive()).unwrap()),
        Ok(map! { "cmd" => "ping" })
    );
    assert_eq!(minion.ask("_mine_flush", Map::new()), true.into());
    let mut next_two = std::iter::repeat_with(|| block_on(jobs.next_job()).unwrap()).take(2);
    assert!(next_two.any(|job| job.field("arg").as_list() == Some(std::slice::from_ref(&large))));
    assert_eq!(site.json(&["members", "web2"])["members"][0]["reason"], "kernel");
    let (_minion, mut jobs) = master.member("web2");
    assert_eq!(block_on(jobs.next_job()).unwrap().text("fun"), Some("test.ping"));
    assert_eq!(master.status().pending_changes, ["timeout"], "an upgrade applies no edit");
    assert_eq!(master.reload().generation, 2);
}

#[test]
fn an_upgrade_keeps_what_is_in_use_whatever_has_become_of_the_disk() {
    let site = Site::new("");
    site.write("etc/master.d/all.conf", &site.read("etc/master"));
    let master = site.start_installed();
    let mut minion = master.minion("web1");
    site.write("cache/saltern/rollouts.json", r#"{"version":99}"#);
    site.write("pki/master.pem", identity(1).key.pem(None).unwrap().expose());
    for gone in ["cache/saltern/keyring.json", "etc/master"] {
        fs::remove_file(site.path(gone)).unwrap();
    }

    master.upgrade();
    // This takes the session from before, and checks the master's signature.
    assert_eq!(minion.pillar(Map::new()), Map::new().into());
    site.saltern(&["reload"]).exits(1);
}

#[test]
fn a_binary_that_cannot_take_over_is_refused_and_the_old_master_serves_on() {
    let site = Site::new("");
    let master = site.start_installed();
    let workers = master.workers();
    let mut minion = master.minion("web1");
    let assert_refused = |cause: &str| {
        site.saltern(&["upgrade"]).exits(1).says("refused").says(cause);
    };

    site.install(&site.path("missing"));
    assert_refused("No such file");
    install_bytes(&site, "empty", b"");
    assert_refused("is not a binary");
    install_bytes(&site, "truncated", &fs::read(binary()).unwrap()[..1 << 20]);
    assert_refused("did not pass its trial");
    site.install(&locate("true").unwrap());
    assert_refused("did not pass its trial");
    install_bytes(&site, "incompatible", &patched("saltern hand-over ", "saltern hand-down "));
    assert_refused("this is no hand-over");
    site.install(&binary());
    site.write("etc/master.d/broken.conf", "{");
    assert_refused("broken.conf:1");

    assert_eq!(master.workers(), workers);
    assert_eq!(minion.ask("_mine_flush", Map::new()), true.into());
}

#[test]
fn a_binary_that_fails_or_crashes_after_the_hand_over_gives_way_to_the_old_one() {
    let site = Site::new("auto_accept: true");
    let master = site.start_installed();
    let swarm = master.swarm(20, Some(Duration::ZERO));
    let ledger = Ledger::open(&master.addresses());
    let events = master.events();
    let exe = format!("/proc/{}/exe", master.pid());

    // This binary misreads a connection. It passes its trial, whose sample has no connections.
    install_bytes(&site, "misreading", &patched("unwritten", "unwrought"));
    site.saltern(&["upgrade"]).exits(1).says("the hand-over is malformed");
    events.next("saltern/upgrade/fell_back");

    // This binary passes its trial, and then cannot start a worker.
    install_bytes(&site, "lame", &patched("/proc/self/exe", "/proc/self/ex_"));
    site.saltern(&["upgrade"]).exits(1).says("worker");
    assert_eq!(events.next("saltern/upgrade/*").tag, "saltern/upgrade/fell_back");
    let_traffic_flow(&swarm);

    // This binary's workers never answer, so it is still taking over when the signal comes.
    site.write("s", "#!/bin/sh\nexec /bin/sleep 60");
    fs::set_permissions(site.path("s"), PermissionsExt::from_mode(0o755)).unwrap();
    let short = tempfile::Builder::new()
        .prefix("st")
        .rand_bytes(7)
        .make_in("/tmp", |path| std::os::unix::fs::symlink(site.path("s"), path))
        .unwrap();
    install_bytes(&site, "hanging", &patched("/proc/self/exe", short.path().to_str().unwrap()));
    signal(master.pid(), Signal::SIGUSR2);
    wait_for("its workers", || {
        saltern_tests::children_of(master.pid()).into_iter().find(|child| {
            fs::read_to_string(format!("/proc/{child}/comm")).is_ok_and(|name| name == "sleep\n")
        })
    });
    signal(master.pid(), Signal::SIGABRT);
    assert!(
        events.next("saltern/upgrade/fell_back").data.text("reason").unwrap().contains("crashed")
    );

    assert_eq!(fs::read_link(exe).unwrap(), binary());
    let_traffic_flow(&swarm);
    assert_nothing_was_lost(swarm, ledger);
}

fn a_stock_minion_notices_nothing_and_a_waiting_salt_gets_its_result(stock: Stock) {
    let site = stock.site("auto_accept: true");
    let master = site.start_installed();
    let events = master.events();
    let _minion = stock.minion(&site, "web1", "");
    events.next("salt/minion/web1/start");
    master.wait_for_presence("web1", "alive");
    let script = "echo > $ROOT/began; until [ -e $ROOT/go ]; do sleep 0.1; done; echo done";
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| stock.salt(&site, &["web1", "cmd.shell", script]));
        wait_until("the job to begin", || site.path("began").exists());
        events.until_now();
        for _ in 0..5 {
            master.upgrade();
        }
        site.write("go", "");
        assert_eq!(waiting.join().unwrap(), json!({ "web1": "done" }));
    });
    assert_eq!(site.json(&["run", "web1", "test.ping"]), json!({ "web1": true }));
    let noticed = |tag: &&String| {
        *tag == "salt/auth" || tag.ends_with("start") || tag.starts_with("saltern/member")
    };
    assert_eq!(events.tags_until_now().iter().find(noticed), None);
}

on_both_series!(a_stock_minion_notices_nothing_and_a_waiting_salt_gets_its_result);

#[test]
fn a_rollouts_step_that_is_yet_to_be_announced_reaches_the_returner_across_an_upgrade() {
    let site =
        Stock::V3008.plugin_site("saltern: {services: {app: {target: '*', change_mode: noop}}}");
    crate::chaos::add_returner(&site);
    let master = site.start_installed();
    site.saltern(&["rollout", "list"]).ok();
    // With no worker to answer, the rollouts wait in their next look at the members, and announce
    // nothing.
    fs::remove_file(site.path("run/saltern/workers")).unwrap();
    for worker in master.workers() {
        signal(worker, Signal::SIGKILL);
    }
    wait_until("the rollouts to wait", || master.status().queued["operators"] > 0);
    site.saltern(&["rollout", "pause", "app"]).ok();
    master.upgrade();
    wait_until("the returner", || site.read("returned").contains("saltern/rollout/app/paused"));
}
