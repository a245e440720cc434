//! The settings that own a process, a socket or a file, changed while the master runs.

use std::fs;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::Duration;

use nix::sys::signal::Signal;
use saltern::client::minion::SignIn;
use saltern::swarm::Ledger;
use saltern_common::{Map, Value};
use saltern_master::control::protocol::{Outcome, WorkerState};
use saltern_tests::{FakeMinion, Site, block_on, children_of, signal, wait_until};

use crate::under_load::{assert_nothing_was_lost, let_traffic_flow};

#[test]
fn workers_grow_shrink_and_restart_under_load_with_nothing_lost() {
    let site = Site::new("auto_accept: true");
    let master = site.start();
    let swarm = master.swarm(40, Some(Duration::ZERO));
    let ledger = Ledger::open(&master.addresses());
    let serving = || {
        master.status().workers.iter().filter(|worker| worker.state == WorkerState::Serving).count()
    };
    for size in [8, 1, 5, 2, 12, 3] {
        master.apply(&format!("auto_accept: true\nworker_threads: {size}"));
        assert_eq!(serving(), size);
        wait_until("the surplus to end", || children_of(master.pid()).len() == size);
        let_traffic_flow(&swarm);
    }

    let before = master.workers();
    let after = std::thread::scope(|scope| {
        let restart = scope.spawn(|| site.json(&["workers", "restart"]));
        while !restart.is_finished() {
            assert!(serving() >= 3 && master.workers().len() <= 4);
        }
        restart.join().unwrap()
    });
    let workers = after["workers"].as_array().unwrap();
    let after: Vec<_> =
        workers.iter().map(|worker| worker["pid"].as_i64().unwrap() as i32).collect();
    assert!(after.len() == 3, "{before:?} {after:?}");
    assert!(after.iter().all(|pid| !before.contains(pid)), "{before:?} {after:?}");
    assert_nothing_was_lost(swarm, ledger);
    assert_eq!(master.daemon.output(), "");
}

#[test]
fn a_crash_loop_backs_off_shows_in_status_and_ends_by_itself() {
    let site = Site::new("worker_threads: 1");
    let master = site.start();
    wait_until("the back-off to grow", || {
        for worker in children_of(master.pid()) {
            signal(worker, Signal::SIGKILL);
        }
        master.status().crash_loop.is_some_and(|crash_loop| crash_loop.retry_in_seconds > 1.0)
    });
    site.saltern(&["status"]).ok().says("crash loop:");
    master.minion("web1");
    assert!(master.status().crash_loop.is_none());
}

#[test]
fn a_new_address_is_bound_before_the_commit_and_the_old_one_drains() {
    let site = Site::new("");
    let master = site.start();
    let mut before = master.minion("web1");
    let mut jobs = before.subscribe("");
    let at = |port| SocketAddr::from((site.host, port));

    let squatter = TcpListener::bind(at(24601)).unwrap();
    site.configure("publish_port: 24600\nret_port: 24601\ntimeout: 1");
    site.saltern(&["reload", "--dry-run"]).exits(1).says("`ret_port`: cannot listen");
    site.saltern(&["reload"])
        .exits(1)
        .says("rejected: generation 1 serves on")
        .says("etc/master:")
        .says("Address already in use");
    assert!(TcpStream::connect(at(24600)).is_err(), "the port that was free is let go again");
    master.minion("web2");

    drop(squatter);
    assert_eq!(master.reload().result, Outcome::Applied);
    let mut after = FakeMinion::connect(at(24601), "web2", 0);
    assert_eq!(after.sign_in(), SignIn::Accepted);
    assert_eq!(after.0.session().unwrap().publish_port, 24600);
    wait_until("the old ports to close", || {
        [site.request_address(), site.publish_address()]
            .iter()
            .all(|old| TcpStream::connect(old).is_err())
    });

    // The ports swap places, and then the same ports move to every address and back.
    for settings in [
        "publish_port: 24601\nret_port: 24600",
        "publish_port: 24601\nret_port: 24600\ninterface: 0.0.0.0",
        "publish_port: 24601\nret_port: 24600",
    ] {
        // A listener on 0.0.0.0 could clash with another test, so the ports come from `site.host`.
        let [.., third, fourth] = site.host.octets();
        let unique = 10_000 + u16::from_be_bytes([third % 32, fourth]) * 2;
        let settings = settings.replace("24600", &unique.to_string());
        master.apply(&settings.replace("24601", &(unique + 1).to_string()));
        assert_eq!(FakeMinion::connect(at(unique), "web2", 0).sign_in(), SignIn::Accepted);
    }

    let jid = master.ping("*").jid;
    assert_eq!(block_on(jobs.next_job()).unwrap().text("jid"), Some(jid.as_str()));
    assert_eq!(before.ask("_file_envs", Map::new()), Value::from_iter(["base"]));
}

#[test]
fn the_log_moves_changes_form_and_is_reopened_even_when_nothing_changed() {
    let site = Site::new("log_level: quiet\nlog_level_logfile: info");
    let master = site.start();
    let logs_to = |file: &str, id: &str| {
        master.minion(id);
        wait_until(file, || site.read(file).contains(&format!("sign-in of {id}")));
    };
    logs_to("log/master", "first");
    fs::rename(site.path("log/master"), site.path("log/master.1")).unwrap();
    let events = master.events();
    signal(master.pid(), Signal::SIGHUP);
    events.next("saltern/reload/unchanged");
    logs_to("log/master", "second");

    site.configure("log_file: etc/master/impossible");
    site.saltern(&["reload", "--dry-run"]).exits(1).says("`log_file`: cannot open");
    site.saltern(&["reload"]).exits(1).says("`log_file`: cannot open");
    assert_eq!(master.daemon.output(), "");

    master.apply("log_file: other/json\nlog_level: info\nsaltern: {log_format: json}");
    logs_to("other/json", "third");
    let lines: Vec<serde_json::Value> =
        site.read("other/json").lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().all(|line| line["level"] == "info" && line["time"].is_string()));

    let syslog = std::os::unix::net::UnixDatagram::bind(site.path("syslog")).unwrap();
    master.apply("log_file: file://$ROOT/syslog/LOG_LOCAL0\nlog_level: info");
    let mut line = [0; 200];
    syslog.recv(&mut line).unwrap();
    assert!(line.starts_with(b"<134>saltern: "));
}

#[test]
fn metrics_are_served_only_when_asked_for_and_count_what_happens() {
    let site = Site::new("");
    let master = site.start();
    let address = SocketAddr::from((site.host, 24700));
    assert!(TcpStream::connect(address).is_err());
    master.apply(&format!("saltern: {{metrics: '{address}'}}"));
    let _jobs = master.minion("web1").subscribe("");
    master.ping("*");
    let mut garbage = TcpStream::connect(site.request_address()).unwrap();
    // The master hangs up, so either step may fail.
    if garbage.write_all(b"garbage").is_ok() {
        let _ = garbage.read_to_end(&mut Vec::new());
    }
    site.write("etc/master.d/broken.conf", "{");
    master.reload();

    let page = master.metrics(address.port());
    let samples = [
        "generation 2",
        "last_reload_successful 0",
        "reloads_total{result=\"applied\"} 1",
        "requests_total{command=\"_auth\"} 1",
        "request_duration_seconds_count 2",
        "queue_depth{lane=\"returns\"} 0",
        "dropped_total{kind=\"connection\"} 1",
        "dropped_total{kind=\"job\"} 0",
        "minions_connected 1",
        "jobs_published_total 1",
        &format!("last_reload_timestamp_seconds {}", master.status().last_reload.time.as_second()),
    ];
    for sample in samples {
        assert!(page.contains(&format!("\nsaltern_{sample}\n")), "no {sample} in {page}");
    }
}
