//! The control socket, and the commands that look into the configuration and its past.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use indoc::{formatdoc, indoc};
use nix::sys::signal::Signal;
use saltern_tests::{Master, Site, binary, has, run, signal};
use serde_json::{Value as Json, json};

#[test]
fn socat_can_drive_it_and_a_mistake_gets_an_answer() {
    if !has(&["socat"]) {
        return;
    }
    let site = Site::new("");
    let _master = site.start();
    site.configure("timeout: 9");
    let requests = [
        r#"{"command":"reload","dryrun":true}"#,
        r#"{"command":"status","version":2}"#,
        r#"{"command":"halt"}"#,
        "status",
        "",
        r#"{"command":"reload","dry_run":true}"#,
        r#"{"command":"reload","version":1}"#,
        r#"{"command":"status"}"#,
    ];
    site.write("requests", &requests.join("\r\n"));
    let script = site.expand("socat -t 60 - UNIX-CONNECT:$ROOT/run/saltern.sock <$ROOT/requests");
    let socat = run(Command::new("sh").args(["-c", &script])).ok();
    let answers: Vec<Json> =
        socat.out.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(answers.iter().all(|answer| answer["version"] == 1));
    assert!(answers[..4].iter().all(|answer| answer["error"].is_string()), "{answers:?}");
    assert_eq!(
        [&answers[4]["result"], &answers[5]["result"], &answers[6]["generation"]],
        [&json!("valid"), &json!("applied"), &json!(2)]
    );
}

#[test]
fn another_user_is_refused_even_if_the_socket_is_open_to_all() {
    if !has(&["root"]) {
        return;
    }
    let site = Site::new("");
    let master = site.start();
    site.configure("timeout: 9");
    fs::set_permissions(site.path("run/saltern.sock"), PermissionsExt::from_mode(0o777)).unwrap();
    fs::copy(binary(), site.path("saltern")).unwrap();
    // Spelled another way, the directory leads to the socket's path and not to its abstract twin.
    for dir in ["etc", "cache/../etc"] {
        let mut reload = Command::new("env");
        reload.arg(site.path("saltern")).args(["reload", "-c"]).arg(site.path(dir));
        run(reload.uid(65534).gid(65534)).exits(1).says("permission denied");
    }
    assert_eq!(master.status().generation, 1);
}

#[test]
fn a_dry_run_shows_the_diff_and_status_says_that_the_files_differ() {
    let site = Site::new("nodegroups: {web: web1, db: db1}");
    let master = site.start();
    assert!(!master.status().files_differ);
    site.configure("nodegroups: {web: web2, new: n1}\nlog_file: elsewhere/log");
    site.saltern(&["reload", "--dry-run"])
        .ok()
        .says("~ nodegroups.web: web1 -> web2")
        .says("- nodegroups.db: db1")
        .says("+ nodegroups.new: n1");
    let report = site.json(&["reload", "--dry-run"]);
    assert_eq!(report["result"], json!("valid"));
    assert_eq!(report["generation"], json!(1));
    assert!(report["changes"].as_array().unwrap().contains(
        &json!({ "setting": "nodegroups", "path": "nodegroups.web", "old": "web1", "new": "web2" })
    ));
    assert!(!site.path("elsewhere").exists());
    site.saltern(&["status"]).ok().says("differ from what runs: log_file, nodegroups.web");

    master.reload();
    site.saltern(&["status"]).ok().says("match what runs");
    site.write("etc/master.d/broken.conf", "{");
    site.saltern(&["status"]).ok().says("differ, and would be rejected");
}

#[test]
fn config_show_says_what_set_each_value_and_no_secret_gets_out() {
    let site = Site::new("log_level: all");
    site.write(
        "etc/master.d/a.conf",
        "timeout: 1\nfile_ignore_glob: [a]\nmysql.pass: old-s3cret\n",
    );
    site.write(
        "etc/master.d/b.conf",
        "# note\ntimeout: 2\nfile_ignore_glob: [b]\nmysql.pass: new-s3cret\n",
    );
    let master = site.start();
    let events = master.events();
    let dir = site.expand("$ROOT/etc/master.d");
    site.saltern(&["config", "show"])
        .ok()
        .says(&format!("timeout: 2  # {dir}/b.conf:2\n    overrides 1 at {dir}/a.conf:1\n"));
    site.saltern(&["config", "show"]).ok().says(&formatdoc! {"
        file_ignore_glob: [\"a\",\"b\"]  # {dir}/b.conf:3
            joined with [\"a\"] at {dir}/a.conf:2"});
    site.saltern(&["config", "show", "--all"]).ok().says("hash_type: sha256  # default");

    site.write(
        "etc/master.d/c.conf",
        indoc! {"
            mysql.pass: s3cret
            vault: {auth: {token: s3cret}}
            gitfs_remotes: ['https://u:s3cret@host/r']
        "},
    );
    let commands = [
        &["reload", "--dry-run"][..],
        &["status"],
        &["reload"],
        &["check"],
        &["config", "show"],
        &["config", "show", "--files"],
        &["config", "history"],
    ];
    let mut shown: Vec<_> = commands
        .iter()
        .flat_map(|command| [site.saltern(command).ok().out, site.json(command).to_string()])
        .collect();
    site.write("etc/master.d/c.conf", "mysql.pass: 's3cret\n");
    shown.push(site.saltern(&["reload"]).exits(1).out);
    master.wait_for_log("rejected");
    shown.extend([master.daemon.output(), format!("{:?}", events.until_now())]);
    assert_eq!(shown.iter().find(|text| text.contains("s3cret")), None);
    assert_eq!(site.json(&["config", "show"])["settings"]["mysql.pass"], "********");
}

#[test]
fn history_and_events_record_each_reload_and_a_rollback_holds_until_the_next() {
    let site = Site::new("timeout: 1");
    let master = site.start();
    let events = master.events();
    let running = || site.json(&["config", "show"])["settings"]["timeout"].clone();
    site.saltern(&["config", "rollback"]).exits(1).says("no earlier generation");
    master.apply("timeout: 2");
    site.configure("timeout: 3");
    signal(master.pid(), Signal::SIGHUP);
    let reloads = [(); 3].map(|()| events.next("saltern/reload/*"));
    let summary =
        reloads.each_ref().map(|event| (event.tag.as_str(), event.data.text("trigger").unwrap()));
    assert_eq!(
        summary,
        [
            ("saltern/reload/rejected", "rollback"),
            ("saltern/reload/applied", "command"),
            ("saltern/reload/applied", "signal")
        ]
    );
    assert_eq!(reloads[2].data.field("generation"), &3.into());
    assert_eq!(reloads[2].data.field("changes"), &["timeout"].into_iter().collect());

    for (generation, timeout) in [(4, 2), (5, 1)] {
        assert_eq!(site.json(&["config", "rollback"])["generation"], json!(generation));
        assert_eq!(running(), json!(timeout));
    }
    site.saltern(&["status"])
        .ok()
        .says("5, with the settings of generation 1")
        .says("differ from what runs: timeout");
    site.saltern(&["config", "rollback", "99"]).exits(1).says("generation 99 is not kept");
    assert_eq!(site.json(&["config", "rollback", "2"])["result"], json!("applied"));
    assert_eq!(running(), json!(2));
    master.reload();
    assert_eq!(running(), json!(3));
    assert_eq!(master.status().restored_from, None);

    let history = site.json(&["config", "history"])["generations"].take();
    let triggers: Vec<_> = history
        .as_array()
        .unwrap()
        .iter()
        .map(|entry| entry["trigger"].as_str().unwrap())
        .collect();
    assert_eq!(
        triggers,
        ["start", "command", "signal", "rollback", "rollback", "rollback", "command"]
    );
    let user = nix::unistd::User::from_uid(nix::unistd::geteuid()).unwrap().unwrap().name;
    assert!(history[1]["user"].as_str().unwrap().starts_with(&user));
    assert!(history[1]["time"].is_string());
    assert_eq!(history[1]["changes"][0]["old"], json!(1));
    assert_eq!(history[1]["changes"][0]["new"], json!(2));
}

#[test]
fn last_good_starts_on_the_last_applied_generation_when_the_files_are_broken() {
    let site = Site::new("timeout: 1");
    site.write("etc/master.d/broken.conf", "{");
    site.saltern(&["master", "--last-good"]).exits(1).says("no earlier generation was found");
    fs::remove_file(site.path("etc/master.d/broken.conf")).unwrap();
    site.start().apply("timeout: 2");

    // The broken file is the very one that says where the history is.
    site.write("etc/master", &(site.read("etc/master") + "reactor: [\n"));
    site.saltern(&["master"]).exits(1).says("etc/master:");
    let master = Master::spawn(&site, &mut site.command(&["master", "--last-good"])).ready();
    let status = master.status();
    assert_eq!(status.generation, 3);
    assert_eq!(status.restored_from, Some(2));
    assert!(status.files_differ);
    assert_eq!(site.json(&["config", "show"])["settings"]["timeout"], 2);
    master.minion("web1");
    master.apply("timeout: 4");
}

#[test]
fn colour_is_for_terminals_only() {
    if !has(&["script"]) {
        return;
    }
    let site = Site::new("");
    assert!(!site.saltern(&["check"]).ok().out.contains('\x1b'));
    let check = site.expand(&format!("{} check -c $ROOT/etc", binary().display()));
    let mut script = Command::new("script");
    script.args(["-qec", &check, "/dev/null"]).env_clear().env("TERM", "xterm");
    run(&mut script).ok().says("\x1b[32mok");
}

#[test]
fn a_rollback_goes_past_the_generations_that_only_a_restart_made() {
    let site = Site::new("timeout: 1");
    let mut master = site.start();
    master.apply("timeout: 2");
    master.daemon.end(Signal::SIGTERM);
    let master = Master::spawn(&site, &mut site.command(&["master", "-l", "debug"])).ready();
    assert_eq!(site.json(&["config", "rollback"])["result"], "applied");
    assert_eq!(master.status().restored_from, Some(1));
}
