//! The small things that salt-master does at its start, and by the clock.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use indoc::indoc;
use nix::sys::signal::Signal;
use saltern_common::{Map, map, msgpack};
use saltern_tests::{Daemon, Master, Site, Stock, has, run, wait_until};

fn chmod(site: &Site, path: &str, mode: u32) {
    fs::set_permissions(site.path(path), PermissionsExt::from_mode(mode)).unwrap();
}

#[test]
fn the_log_is_followed_when_it_is_moved_replaced_or_deleted() {
    let site = Site::new("log_level: info");
    let master = site.start();
    let log = site.path("log/master");
    let logs_to_the_path = |id: &str| {
        master.minion(id);
        wait_until("the line", || site.read("log/master").contains(&format!("sign-in of {id}")));
    };
    fs::rename(&log, site.path("log/master.1")).unwrap();
    logs_to_the_path("moved");
    site.write("log/master", "");
    logs_to_the_path("replaced");
    fs::remove_dir_all(site.path("log")).unwrap();
    logs_to_the_path("deleted");
}

#[test]
fn a_start_prepares_the_directories_and_the_health_files_as_salt_does() {
    let site = Site::new("publisher_acl: {nobody: [test.ping]}");
    site.write("cache/health/ready", "stale");
    chmod(&site, "cache", 0o750);
    chmod(&site, "pki", 0o755);
    fs::create_dir(site.path("cache/proc")).unwrap();
    let runner =
        Daemon::start(Command::new("sleep").arg0("salt-run").arg("600"), &site.path("out"));
    for (name, pid) in [("dead", i32::MAX), ("running", runner.pid())] {
        fs::write(site.path("cache/proc").join(name), msgpack::encode_map(&map! { "pid" => pid }))
            .unwrap();
    }
    let mut master = site.start();
    assert_eq!([site.mode("cache"), site.mode("pki")], [0o751, 0o700]);
    for dir in ["cache/syndics", "cache/tokens", "var/cache/salt/master/queues"] {
        assert!(site.path(dir).is_dir(), "{dir}");
    }
    wait_until("the dead runner's record to go", || !site.path("cache/proc/dead").exists());
    assert!(site.path("cache/proc/running").exists());

    let beat = || fs::metadata(site.path("cache/health/alive")).ok()?.modified().ok();
    wait_until("the first beat", || beat().is_some());
    for name in ["startup", "ready"] {
        site.read(&format!("cache/health/{name}")).parse::<u64>().unwrap();
    }
    let first = beat();
    wait_until("the next beat", || beat() > first);
    master.daemon.end(Signal::SIGTERM);
    assert!(!site.path("cache/health/ready").exists());
}

#[test]
fn salt_3008_finds_the_key_under_the_masters_id() {
    let stock = Stock::V3008;
    let site = stock.plugin_site("");
    // With no `id`, Salt goes by the host's name.
    site.write("etc/master.d/stock.conf", "enable_fqdns_grains: false");
    drop(site.start());
    let script = "import json, sys, salt.config, salt.crypt, salt.wheel\n\
        opts = salt.config.master_config(sys.argv[1])\n\
        salt.crypt.MasterKeys(opts)\n\
        print(json.dumps(salt.wheel.WheelClient(opts).functions['key.master_key_str']()['local']))";
    let before = fs::read_dir(site.path("pki")).unwrap().count();
    let found = run(stock.command("python").args(["-c", script]).arg(site.path("etc/master")));
    let found = found.ok().json();
    let (name, key) = found.as_object().unwrap().iter().next().unwrap();
    assert_eq!(key.as_str().unwrap().trim(), site.read("pki/master.pub").trim());
    assert_eq!(fs::read_dir(site.path("pki")).unwrap().count(), before, "Salt had to add {name}");

    // The fleet has pinned the copy, so no new key is made beside it.
    for name in ["pki/master.pem", "pki/master.pub"] {
        fs::remove_file(site.path(name)).unwrap();
    }
    for command in ["check", "master"] {
        site.saltern(&[command]).exits(1).says("copy that to master.pem");
    }
    site.write("etc/master.d/stock.conf", &format!("id: {}_master", name.trim_end_matches(".pub")));
    site.saltern(&["check"]).exits(1).says("copy that to master.pem");
}

#[test]
fn an_upgrade_gives_the_key_the_name_that_it_lacks() {
    let site = Site::new("id: m1_master\nsaltern: {salt_version: 3006}");
    let master = site.start_installed();
    master.apply("id: m1_master\nsaltern: {salt_version: 3008}");
    assert!(!site.path("pki/m1.pub").exists());
    master.upgrade();
    wait_until("the second name", || site.read("pki/m1.pub") == site.read("pki/master.pub"));
}

#[test]
fn with_a_stated_id_the_usual_names_become_links_to_the_same_key() {
    let site = Site::new("id: m1_master\nsaltern: {salt_version: 3008}");
    let key = site.read("pki/master.pem");
    for _ in 0..2 {
        drop(site.start());
        for suffix in ["pem", "pub"] {
            let target = fs::read_link(site.path(&format!("pki/master.{suffix}"))).unwrap();
            assert_eq!(target.to_str().unwrap(), format!("m1.{suffix}"));
        }
        assert_eq!(site.read("pki/master.pem"), key);
        assert_eq!(site.mode("pki/m1.pem"), 0o400);
    }
}

#[test]
fn after_the_switch_the_environment_is_the_users() {
    if !has(&["root"]) {
        return;
    }
    let site = Site::new("user: nobody");
    run(Command::new("chown").args(["-R", "nobody"]).arg(site.path("pki"))).ok();
    let mut command = site.command(&["master"]);
    let master = Master::spawn(&site, command.env("HOME", "/root").env("USER", "root")).ready();
    let environment = fs::read_to_string(format!("/proc/{}/environ", master.workers()[0])).unwrap();
    let user = nix::unistd::User::from_name("nobody").unwrap().unwrap();
    for variable in [&format!("HOME={}", user.dir.display()), "USER=nobody", "LOGNAME=nobody"] {
        assert!(environment.split('\0').any(|found| found == variable), "{environment}");
    }
}

#[test]
fn plugins_trust_the_systems_certificates_if_told_to() {
    let site = Stock::V3008.plugin_site("use_os_truststore: true");
    site.write("pillar/top.sls", "base: {'*': [code]}");
    site.write(
        "pillar/code.sls",
        indoc! {"
            #!py
            import ssl
            def run():
                return {'from': ssl.SSLContext.__module__}"},
    );
    let pillar = site.start().minion("web1").pillar(Map::new());
    assert!(pillar.field("from").as_str().unwrap().starts_with("truststore"), "{pillar:?}");
}
