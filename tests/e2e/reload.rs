//! What a reload applies, what it rejects, and signals at awkward times.

use std::fs;

use indoc::indoc;
use nix::sys::signal::Signal;
use saltern::client::minion::SignIn;
use saltern_common::{Map, map};
use saltern_master::control::protocol::Outcome;
use saltern_tests::{FakeMinion, Master, Site, is_alive, signal, wait_until};
use serde_json::json;

#[test]
fn one_broken_file_of_three_rejects_the_reload_and_the_old_generation_serves_on() {
    let site = Site::new("");
    site.write("etc/master.d/a.conf", "nodegroups: {web: web1}\n");
    site.write("etc/master.d/b.conf", "# reactions\n");
    site.write("etc/master.d/c.conf", "timeout: 9\n");
    let master = site.start();
    let _minions = ["web1", "web2"].map(|id| master.minion(id));

    site.write("etc/master.d/a.conf", "nodegroups: {web: web2}\n");
    site.write("etc/master.d/b.conf", "# reactions\nreactor: [\n");
    let place = site.expand("$ROOT/etc/master.d/b.conf");
    site.saltern(&["reload"])
        .exits(1)
        .says("rejected: generation 1 serves on")
        .says(&format!("{place}:2: not valid YAML: unclosed"));
    let report = site.saltern(&["reload", "--json"]).exits(1).json();
    assert_eq!(report["result"], json!("rejected"));
    assert_eq!(report["errors"][0]["file"], json!(place));
    assert_eq!(report["errors"][0]["line"], json!(2));
    assert_eq!(site.saltern(&["check", "--json"]).exits(1).json()["errors"], report["errors"]);
    assert_eq!(site.json(&["status"])["last_reload"]["result"], "rejected");
    assert_eq!(site.json(&["config", "show"])["settings"]["nodegroups"], json!({ "web": "web1" }));
    assert_eq!(master.publish("nodegroup", "web", "test.ping", vec![]).minions, ["web1"]);

    site.write("etc/master.d/b.conf", "");
    site.saltern(&["reload"])
        .ok()
        .says("applied: generation 2")
        .says("nodegroups.web: web1 -> web2");
    assert_eq!(master.publish("nodegroup", "web", "test.ping", vec![]).minions, ["web2"]);
    assert_eq!(site.json(&["reload"])["result"], "unchanged");
}

#[test]
fn a_reload_finds_its_master_even_if_the_file_that_says_where_is_ruined() {
    let site = Site::new("");
    let master = site.start();
    master.apply("timeout: 1");
    site.json(&["config", "rollback"]);
    site.write("etc/master", "{{{");
    site.saltern(&["reload"]).exits(1).says("etc/master:1:");
    fs::remove_file(site.path("etc/master")).unwrap();
    site.write("etc/master.d/a.conf", "timeout: 9");
    site.saltern(&["reload"]).exits(1).says("the file is gone");
}

#[test]
fn roots_key_policy_and_log_level_change_live() {
    let site = Site::new("");
    for edition in ["states", "pillar", "new"] {
        site.write(&format!("{edition}/top.sls"), "base: {'*': [data]}");
        site.write(&format!("{edition}/data.sls"), &format!("from: {edition}"));
    }
    let master = site.start();
    let workers = master.workers();
    let mut minion = master.minion("web1");
    let served = |minion: &mut FakeMinion| {
        let load = map! { "path" => "data.sls", "saltenv" => "base", "loc" => 0 };
        let file = minion.ask("_serve_file", load);
        [file.field("data").clone(), minion.pillar(Map::new()).field("from").clone()]
    };
    assert_eq!(served(&mut minion), ["from: states".into(), "pillar".into()]);
    let mut newcomer = FakeMinion::connect(site.request_address(), "web2", 1);
    assert_eq!(newcomer.sign_in(), SignIn::Pending);

    master.apply(indoc! {"
        file_roots: {base: [$ROOT/new]}
        pillar_roots: {base: [$ROOT/new]}
        auto_accept: true
        log_level: info"});
    assert_eq!(served(&mut minion), ["from: new".into(), "new".into()]);
    assert_eq!(newcomer.sign_in(), SignIn::Accepted);
    master.wait_for_log("sign-in of web2: the key is accepted");
    assert!(!master.daemon.output().contains("pending"));
    assert_eq!(master.workers(), workers);
}

#[test]
fn fifty_hangups_from_the_first_moment_kill_nothing_and_the_last_edit_wins() {
    for to_whole_group in [false, true] {
        let site = Site::new("worker_threads: 4");
        // Making a key draws the start out, so that signals fall all through it.
        fs::remove_file(site.path("pki/master.pem")).unwrap();
        let master = Master::spawn(&site, &mut site.command(&["master"]));
        // No program can catch a signal before its first instruction.
        let has_begun =
            || fs::read_dir(format!("/proc/{}/task", master.pid())).unwrap().count() > 1;
        while !has_begun() {
            assert!(is_alive(master.pid()));
        }
        let hang_up = |pid: i32, edit: u32| {
            site.write("etc/master.d/edit.conf", &format!("timeout: {edit}"));
            signal(if to_whole_group { -pid } else { pid }, Signal::SIGHUP);
        };
        while !site.path("run/saltern.sock").exists() {
            assert!(is_alive(master.pid()));
            hang_up(master.pid(), 0);
        }
        let master = master.ready();
        let workers = master.workers();
        for edit in 1..=50 {
            hang_up(master.pid(), edit);
        }

        wait_until("the last edit", || site.json(&["config", "show"])["settings"]["timeout"] == 50);
        wait_until("every worker to have it", || {
            let status = master.status();
            status.workers.iter().all(|worker| worker.generation == Some(status.generation))
        });
        assert_eq!(master.workers(), workers);
        assert_eq!(master.daemon.output(), "");
    }
}

#[test]
fn the_five_settings_that_need_a_restart_are_rejected_by_name() {
    let site = Site::new("");
    let master = site.start();
    for (setting, value) in [
        ("user", "nobody"),
        ("root_dir", "$ROOT/other"),
        ("pki_dir", "other"),
        ("cachedir", "other"),
        ("sock_dir", "other"),
    ] {
        site.configure(&format!("{setting}: {value}\ntimeout: 1"));
        let report = master.reload();
        assert_eq!(report.result, Outcome::Rejected, "{setting}");
        assert_eq!(report.errors.len(), 1, "{setting}");
        assert_eq!(report.generation, 1, "{setting}");
        assert!(report.errors[0].message.starts_with(&format!("`{setting}` cannot change")));
        assert!(report.errors[0].line.is_some());
    }
    assert!(!site.path("other").exists());
}

#[test]
fn a_dry_run_finds_that_the_masters_key_cannot_be_signed_and_makes_no_key() {
    let site = Site::new("");
    let _master = site.start();
    site.configure("master_sign_pubkey: true");
    site.saltern(&["reload", "--dry-run"]).ok();
    assert!(!site.path("pki/master_sign.pem").exists());
    site.configure("master_sign_pubkey: true\nmaster_use_pubkey_signature: true");
    site.saltern(&["reload", "--dry-run"]).exits(1).says("master_pubkey_signature is missing");
}

#[test]
fn small_files_whose_aliases_add_up_are_refused_and_the_old_generation_serves_on() {
    let site = Site::new("");
    let master = site.start();
    let numbers = vec!["1"; 1050].join(",");
    let copies = vec!["*p"; 1000].join(",");
    for files in [2, 40] {
        for number in 0..files {
            let text = format!("p{number}: &p [{numbers}]\nq{number}: [{copies}]\n");
            site.write(&format!("etc/master.d/{number:02}.conf"), &text);
        }
        site.saltern(&["check"]).exits(1).says("01.conf:2: ").says("together are too large");
        let report = master.reload();
        assert_eq!(report.result, Outcome::Rejected);
        assert_eq!(report.errors.len(), 1);
    }
    // This fits in memory, but has more values than a worker decodes.
    fs::remove_dir_all(site.path("etc/master.d")).unwrap();
    let copies = vec!["*p"; 1950].join(",");
    site.write("etc/master.d/a.conf", &format!("p: &p [{numbers}]\nq: [{copies}]\n"));
    site.saltern(&["check"]).exits(1).says("too large for the workers");
    master.minion("web1");
}

#[test]
fn a_generation_that_no_worker_takes_is_rejected() {
    let site = Site::new("nodegroups: {web: web1}");
    let master = site.start();
    master.minion("web1");
    // The workers stop, and new ones cannot reach the master.
    let socket = site.path("run/saltern/workers");
    let aside = site.path("run/saltern/aside");
    fs::rename(&socket, &aside).unwrap();
    for worker in master.workers() {
        signal(worker, Signal::SIGSTOP);
    }
    site.configure("nodegroups: {web: web2}");
    site.saltern(&["reload"])
        .exits(1)
        .says("rejected: generation 1 serves on")
        .says("the workers cannot take this generation");
    fs::rename(&aside, &socket).unwrap();
    assert_eq!(master.publish("nodegroup", "web", "test.ping", vec![]).minions, ["web1"]);
    assert_eq!(site.json(&["config", "history"])["generations"].as_array().unwrap().len(), 1);
    site.saltern(&["reload"]).ok().says("applied: generation 2");
}

#[test]
fn a_directory_of_drop_ins_that_is_gone_is_not_an_empty_one() {
    let site = Site::new("");
    site.write("etc/master.d/acl.conf", "publisher_acl_blacklist: {modules: [cmd.*]}");
    let _master = site.start();
    fs::rename(site.path("etc/master.d"), site.path("etc/aside")).unwrap();
    site.saltern(&["reload"]).exits(1).says("master.d: the directory is gone");
    fs::create_dir(site.path("etc/master.d")).unwrap();
    site.saltern(&["reload"]).ok().says("publisher_acl_blacklist");
}
