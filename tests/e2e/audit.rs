//! The audit log: who did what, and who was refused.

use std::os::unix::process::CommandExt;

use nix::sys::signal::Signal;
use saltern::client::bus;
use saltern_common::event::Event;
use saltern_common::map;
use saltern_tests::{
    FakeMinion, Site, Stock, has, identity, on_both_series, run, signal, wait_for,
};
use serde_json::{Value as Json, json};

on_both_series!(stock_commands_are_logged_with_the_person_behind_sudo);

/// Waits for the newest entry with this action.
fn entry(site: &Site, action: &str) -> Json {
    wait_for(action, || {
        site.json(&["audit", "--action", action])["entries"].as_array()?.last().cloned()
    })
}

/// Under a login, the kernel's word counts before the variable that a test sets.
fn sudo_user() -> String {
    let login = saltern_store::Person::behind(0, Some(std::process::id() as i32));
    let has_login = std::fs::read_to_string("/proc/self/loginuid")
        .is_ok_and(|uid| uid.len() < 10 && uid != "0");
    if has_login { login.name() } else { "root (alice)".into() }
}

#[test]
fn every_kind_of_command_is_logged_with_its_person_and_without_its_secrets() {
    if !has(&["root"]) {
        return;
    }
    let site = Site::new("nodegroups: {all: '*'}\nsaltern: {availability: {all: {min_alive: 1}}}");
    let mut master = site.start_installed();
    let events = master.events();
    let _web = master.member("web");
    master.wait_for_presence("web", "alive");
    site.write("pki/minions_pre/new", &identity(0).public_pem);
    site.write("etc/master.d/new.conf", "mysql.pass: s3cret");
    for (command, action, result) in [
        ("reload", "reload", "applied"),
        ("config rollback", "rollback", "applied"),
        ("member tag web rack=7", "member.tag", "done"),
        ("member leave web", "member.leave", "refused"),
        ("run --async web shadow.set_password bob s3cret", "job", "done"),
        ("key accept new", "key.accept", "done"),
        ("rollout run new cmd.run reboot password=s3cret", "rollout.run", "done"),
        ("rollout pause nothing", "rollout.pause", "refused"),
    ] {
        run(site.command(&Vec::from_iter(command.split(' '))).env("SUDO_USER", "alice"));
        let entry = entry(&site, action);
        assert_eq!(
            json!([entry["user"], entry["details"]["result"]]),
            json!([sudo_user(), result]),
            "{entry}"
        );
        let event = events.next(&format!("saltern/audit/{action}")).data.to_json();
        assert_eq!(event["details"], entry["details"]);
    }
    assert_eq!(entry(&site, "rollout.run")["details"]["call"], "cmd.run reboot password=********");

    master.upgrade();
    signal(master.pid(), Signal::SIGHUP);
    wait_for("the signal", || (entry(&site, "reload")["user"] == "unknown (signal)").then_some(()));
    master.daemon.end(Signal::SIGTERM);
    site.saltern(&["key", "delete", "new"]).ok();
    let log = site.saltern(&["audit", "--since", "1h"]).ok();
    assert!(!log.out.contains("s3cret"), "{}", log.out);
    log.says("upgrade  requested").says("upgrade  upgraded").says("key.delete  id=new");
    assert_eq!(site.json(&["audit", "--user", "bob"])["entries"], json!([]));
    assert_eq!(site.mode("cache/saltern/audit"), 0o700);
}

#[test]
fn refusals_and_changes_by_hand_are_logged_and_no_entry_can_be_forged() {
    if !has(&["root"]) {
        return;
    }
    let site = Site::new("");
    site.write("cache/saltern/audit/2001-01-01.v1.jsonl", "");
    let master = site.start();
    let events = master.events();
    let mut web = master.minion("web");
    web.ask(
        "minion_pub",
        map! { "fun" => "cmd.run", "tgt" => "*", "arg" => Vec::<saltern_common::Value>::new() },
    );
    assert_eq!(entry(&site, "job")["user"], "minion (web)");
    let load = map! { "cmd" => "publish", "user" => "root", "key" => "guess", "fun" => "a.b" };
    let mut stranger = FakeMinion::connect(site.request_address(), "x", 1);
    for _ in 0..3 {
        stranger.send(&map! { "enc" => "clear", "version" => 3, "load" => load.clone() });
    }
    let refused = site.json(&["audit", "--refused", "--user", "unknown"]);
    assert_eq!(refused["entries"].as_array().unwrap().len(), 1, "{refused}");

    std::fs::copy(saltern_tests::binary(), site.path("saltern")).unwrap();
    let mut as_nobody = std::process::Command::new(site.path("saltern"));
    run(as_nobody.args(["reload", "-c"]).arg(site.path("etc")).uid(65534)).exits(1);
    assert!(entry(&site, "control")["user"].as_str().unwrap().starts_with("nobody"));

    let forged = Event::new("saltern/audit/forged", map! { "user" => "bob" });
    bus::fire(&master.addresses(), [forged]).unwrap();
    master.wait_for_log("dropped an event with the tag of the audit log");
    let by_hand = events.next("saltern/audit/[fk]*");
    assert_eq!(by_hand.tag, "saltern/audit/key.accept");
    assert_eq!(by_hand.data.text("user"), Some("unknown"));
    assert!(!site.path("cache/saltern/audit/2001-01-01.v1.jsonl").exists());
}

fn stock_commands_are_logged_with_the_person_behind_sudo(stock: Stock) {
    if !has(&["root"]) {
        return;
    }
    let site = stock.site("");
    let _master = site.start();
    site.write("pki/minions_pre/web", &identity(0).public_pem);
    for (program, arguments, action) in [
        ("salt-key", "-y -a web", "key.accept"),
        ("salt-run", "test.arg token=s3cret", "runner"),
        ("salt", "--async web test.ping", "job"),
    ] {
        // The shell stays, as that of `sudo -i` does.
        let line =
            format!("{} -c $ROOT/etc {arguments} && true", stock.bin().join(program).display());
        let mut command = std::process::Command::new("sh");
        command.arg("-c").arg(site.expand(&line));
        run(command.env("SUDO_USER", "alice")).ok();
        let entry = entry(&site, action);
        let expected = if program == "salt" { "root (alice)".into() } else { sudo_user() };
        assert_eq!(entry["user"], expected, "{entry}");
        assert!(!entry.to_string().contains("s3cret"), "{entry}");
    }
}
