//! A backup of a running master, restored on an empty machine.

use std::fs;

use nix::sys::signal::Signal;
use saltern_tests::{Site, Stock, on_both_series, repository, run, wait_until};
use serde_json::json;

on_both_series!(minions_members_and_rollouts_carry_on_after_a_restore);

fn empty(site: &Site) {
    for name in ["etc", "pki", "cache", "run"] {
        let _ = fs::remove_dir_all(site.path(name));
    }
}

fn minions_members_and_rollouts_carry_on_after_a_restore(stock: Stock) {
    let site = stock.site("auto_accept: true");
    let service = json!({
        "target": "web",
        "templates": [{ "source": "salt://app", "destination": "$ROOT/app.conf" }],
        "command": "true",
        "change_mode": "reload",
        "update": { "min_healthy_time": 0 },
    });
    let own = json!({ "salt_version": stock.series, "services": { "app": service } });
    site.write("etc/master.d/series.conf", &format!("saltern: {own}"));
    site.write("states/app", "one");
    let mut master = site.start();
    site.saltern(&["rollout", "pause", "app"]).ok();
    let _minion = stock.minion(&site, "web", "grains: {role: shop}");
    master.wait_for_presence("web", "alive");
    site.saltern(&["member", "tag", "web", "rack=7"]).ok();
    site.write("pki/minions/away", &saltern_tests::identity(0).public_pem);
    site.saltern(&["run", "--queue=1h", "away", "test.ping"]).ok();
    site.saltern(&["backup", "$ROOT/backup.tar.gz"]).ok();
    assert_eq!(site.mode("backup.tar.gz"), 0o600);
    site.saltern(&["restore", "$ROOT/backup.tar.gz"]).exits(1).says("a master is running");

    // Minions see later serials than any backup knows of.
    master.daemon.end(Signal::SIGTERM);
    let mut master = site.start();
    wait_until("a ping", || site.saltern(&["run", "web", "test.ping"]).code == 0);
    master.daemon.end(Signal::SIGKILL);
    empty(&site);
    site.saltern(&["restore", "$ROOT/backup.tar.gz"]).ok().says("the queued job");

    let _master = site.start();
    assert_eq!(
        site.json(&["members", "-G", "role:shop"])["members"][0]["tags"],
        json!({ "rack": "7" })
    );
    assert_eq!(site.json(&["jobs", "queued"])["jobs"][0]["minions"], json!(["away"]));
    assert_eq!(site.json(&["rollout", "status", "app"])["state"], "paused");
    site.saltern(&["audit"]).ok().says("member.tag").says("restore");
    wait_until("a ping", || site.saltern(&["run", "web", "test.ping"]).code == 0);
    site.saltern(&["rollout", "resume", "app"]).ok();
    site.saltern(&["rollout", "status", "app", "--watch"]).ok().says("reloaded");
    assert_eq!(site.read("app.conf").trim(), "one");
}

#[test]
fn a_bad_file_or_a_used_machine_is_refused_and_nothing_is_written() {
    let site = Site::new("");
    site.write("etc/minion.d/own.conf", "id: master");
    site.write("etc/gpgkeys/secret", "key");
    site.saltern(&["backup", "$ROOT/whole"]).ok();
    site.saltern(&["restore", "$ROOT/whole"]).exits(1).says("has been a master");
    let whole = fs::read(site.path("whole")).unwrap();
    fs::write(site.path("short"), &whole[..whole.len() - 4]).unwrap();
    site.write("text", "This is no backup.");
    site.saltern(&["backup", "$ROOT/text"]).exits(1).says("is no backup");
    site.saltern(&["backup", "$ROOT/whole"]).ok();
    site.write("newer/saltern-backup.json", r#"{"version": 2, "release": "9.0"}"#);
    let mut tar = std::process::Command::new("tar");
    run(tar.current_dir(site.path("newer")).args(["czf", "../later", "saltern-backup.json"])).ok();

    empty(&site);
    for (name, cause) in
        [("short", "incomplete"), ("text", "no backup of saltern"), ("later", "9.0")]
    {
        site.saltern(&["restore", &format!("$ROOT/{name}")]).exits(1).says(cause);
        assert!(!site.path("etc").exists() && !site.path("pki").exists());
    }
    site.saltern(&["restore", "$ROOT/whole"]).ok();
    assert!(site.path("pki/master.pem").exists() && !site.path("etc/minion.d").exists());

    for name in ["pki", "cache", "etc/gpgkeys"] {
        fs::remove_dir_all(site.path(name)).unwrap();
    }
    site.saltern(&["restore", "$ROOT/whole"])
        .ok()
        .says("Not restored: master")
        .says("any job that was queued");
    assert_eq!(site.read("etc/gpgkeys/secret"), "key");
}

#[test]
fn version_1_is_restored_where_the_machines_own_settings_say() {
    let site = Site::new("");
    fs::remove_dir_all(site.path("pki")).unwrap();
    let mut tar = std::process::Command::new("tar");
    tar.arg("-czf")
        .arg(site.path("backup"))
        .arg("-C")
        .arg(repository().join("tests/cases/formats/backup/1"));
    run(tar.args(["saltern-backup.json", "config", "cache", "pki"])).ok();
    site.saltern(&["restore", "$ROOT/backup"]).ok().says("have stayed as they were");
    assert_eq!(site.read("pki/master.pem"), "This stands for the master's key.\n");
    site.saltern(&["audit"]).ok().says("root (alice)");
}
