//! Faults of the machine's disk, descriptors and clock, and floods of events and sign-ins.

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use nix::sys::stat::Mode;
use saltern::client::bus;
use saltern::client::minion::{Minion, SignIn};
use saltern::client::socket::Socket;
use saltern::swarm::Ledger;
use saltern_common::event::Event;
use saltern_common::zmtp::{self, SocketType};
use saltern_common::{Map, Value, map, msgpack};
use saltern_tests::{
    FakeMinion, Site, allow_many_descriptors, block_on, has, identity, resident_bytes, run,
    wait_until,
};
use tokio::task::JoinSet;

use crate::under_load::{assert_nothing_was_lost, let_traffic_flow};

/// Sends a return, and says whether the master acknowledged it. Requests on one connection are
/// answered in order, so if the reply to a later ping comes first, the return was not answered.
pub(crate) fn is_acknowledged(minion: &mut FakeMinion, jid: &str) -> bool {
    let load =
        minion.0.load("_return", map! { "jid" => jid, "return" => "x".repeat(20_000) }).unwrap();
    let request = zmtp::message(&[vec![], msgpack::encode_map(&minion.0.envelope(&load).unwrap())]);
    block_on(minion.0.socket.send(&request)).unwrap();
    let first =
        minion.send(&map! { "enc" => "clear", "version" => 3, "load" => map! { "cmd" => "ping" } });
    matches!(first, Value::Bytes(_)) && block_on(minion.0.socket.receive()).is_ok()
}

#[test]
fn a_full_or_read_only_disk_is_named_acknowledges_nothing_and_is_recovered_from() {
    if !has(&["root", "unshare", "nsenter"]) {
        return;
    }
    let site = Site::new("");
    let master = site.start_after(
        "mkdir -p $ROOT/cache/jobs && mount -t tmpfs -o size=1m tmpfs $ROOT/cache/jobs",
    );
    let pid = master.pid().to_string();
    let mut minion = master.minion("web1");
    let on_the_disk = |script: &str| {
        let script = site.expand(&format!("cd $ROOT/cache; {script}"));
        run(Command::new("nsenter").args(["-m", "-t", &pid, "sh", "-c", &script])).ok()
    };
    let faults = [
        ("1", "! cat /dev/zero > jobs/filler", "No space left", "rm jobs/filler"),
        ("2", "mount -o remount,ro jobs", "Read-only file system", "mount -o remount,rw jobs"),
    ];
    for (jid, fault, cause, remedy) in faults {
        on_the_disk(fault);
        assert!(!is_acknowledged(&mut minion, jid));
        site.saltern(&["status"]).says(cause);
        on_the_disk(remedy);
        assert!(is_acknowledged(&mut minion, jid));
        assert_eq!(master.status().storage_error, None);
    }
    assert_eq!(on_the_disk("find jobs -name return.p -size +19k | wc -l").out.trim(), "2");
}

#[test]
fn every_truncated_state_file_is_named_and_set_aside() {
    let site = Site::new("");
    let names = ["keyring", "members", "rollouts"];
    for name in names {
        site.write(&format!("cache/saltern/{name}.json"), "{\"version\":1,\"me");
    }
    let master = site.start();
    for name in names {
        master.wait_for_log(&format!("{name}.json is damaged"));
        site.saltern(&["status"]).says(&format!("{name}.damaged"));
        assert_eq!(site.read(&format!("cache/saltern/{name}.damaged")), "{\"version\":1,\"me");
    }
}

#[test]
fn out_of_descriptors_the_master_rests_and_serves_those_that_it_has() {
    if !has(&["prlimit"]) {
        return;
    }
    let site = Site::new("");
    let master = site.start();
    let pid = master.pid().to_string();
    let (mut minion, mut jobs) = master.member("web1");
    let mut publisher = master.publisher();
    let limit = |soft: &str| {
        run(Command::new("prlimit").args(["--pid", &pid, &format!("--nofile={soft}:")])).ok()
    };
    limit("8");
    let _waiting: Vec<_> =
        (0..50).map(|_| TcpStream::connect(site.request_address()).unwrap()).collect();
    master.wait_for_log("Too many open files");

    // A thread that spins is never seen asleep.
    let is_asleep =
        || fs::read_to_string(format!("/proc/{pid}/status")).unwrap().contains("State:\tS");
    wait_until("the master to rest", || (0..50).all(|_| is_asleep()));
    let job = saltern::client::publisher::Job {
        kind: "glob",
        target: "*".into(),
        function: "test.ping".into(),
        arguments: Vec::new(),
    };
    let jid = block_on(publisher.publish(job)).unwrap().jid;
    assert_eq!(block_on(jobs.next_job()).unwrap().text("jid"), Some(jid.as_str()));
    assert!(is_acknowledged(&mut minion, &jid));

    limit("1024");
    master.minion("web2");
    assert!(master.daemon.output().matches("Too many open files").count() < 10);
}

#[test]
fn connections_beyond_an_addresss_share_are_refused_at_once() {
    let site = Site::new("saltern: {max_connections_per_address: 20}");
    let master = site.start();
    let connect = || block_on(Socket::connect(site.request_address(), SocketType::Req));
    let mut open: Vec<_> = (0..20).map(|_| connect().unwrap()).collect();
    assert!(connect().is_err());
    master.wait_for_log("max_connections_per_address");
    open.pop();
    wait_until("room for one", || connect().is_ok());
}

#[test]
fn when_the_clock_steps_back_jids_stay_unique_and_deadlines_hold() {
    if !has(&["root", "unshare", "faketime"]) {
        return;
    }
    let site = Site::new("");
    site.write("clock", "+0");
    let master = site.start_after(
        "export FAKETIME_TIMESTAMP_FILE=$ROOT/clock FAKETIME_NO_CACHE=1 \
         FAKETIME_DONT_FAKE_MONOTONIC=1 \
         LD_PRELOAD=$(echo /usr/lib/*/faketime/libfaketimeMT.so.1)",
    );
    let member = master.member("web1");
    let first_jid = master.ping("*").jid;
    let time_before = master.reload().time;
    site.saltern(&["member", "leave", "web1", "--for", "4s"]).ok();
    drop(member);
    site.write("clock", "-1h");

    assert!(master.reload().time < time_before, "the clock has not stepped");
    let jids = [first_jid, master.ping("*").jid, master.ping("*").jid];
    assert!(jids.is_sorted_by(|earlier, later| earlier < later), "{jids:?}");
    master.upgrade();
    master.wait_for_presence("web1", "failed");
}

#[test]
fn a_job_that_cannot_be_stored_in_the_queue_is_not_said_to_be_queued() {
    let site = Site::new("");
    let master = site.start();
    master.minion("web1");
    let file = site.path("cache/saltern/state.db");
    wait_until("a directory in the file's place", || {
        let _ = fs::remove_file(&file);
        fs::create_dir(&file).is_ok()
    });
    site.saltern(&["run", "--queue", "10m", "web1", "test.echo", "refused"])
        .exits(1)
        .says("never sent, and it cannot be queued: ")
        .says("state.db");
    fs::remove_dir(&file).unwrap();
    site.saltern(&["run", "--queue", "10m", "web1", "test.echo", "held"]).ok();
    let first = block_on(master.member("web1").1.next_job()).unwrap();
    assert_eq!(first.field("arg"), &Value::from_iter(["held"]));
}

#[test]
fn commands_that_hang_on_a_disk_hold_up_no_save_and_no_reload() {
    let site = Site::new("");
    let master = site.start();
    master.minion("web1");
    // Reading a pipe that has no writer never ends.
    fs::create_dir(site.path("cache/saltern/generations/0")).unwrap();
    nix::unistd::mkfifo(&site.path("cache/saltern/generations/0/generation.json"), Mode::S_IRWXU)
        .unwrap();
    let hung = [(); 6].map(|()| {
        let mut connection = UnixStream::connect(site.path("run/saltern.sock")).unwrap();
        connection.write_all(b"{\"command\":\"config_history\"}\n").unwrap();
        connection
    });
    master.addresses();
    site.saltern(&["run", "--queue", "10m", "web1", "test.ping"]).ok();
    assert!(site.has_stored("queued_job"));
    master.apply("timeout: 1");
    drop(hung);
}

#[test]
fn a_reader_that_never_reads_misses_events_which_are_counted_and_cost_no_memory() {
    let site = Site::new("");
    let master = site.start();
    let addresses = master.addresses();
    master.events();
    let mut stalled = UnixStream::connect(&addresses.event_reader_socket).unwrap();
    let event = Event::new("flood", map! { "padding" => "x".repeat(200) });
    let fire_half_a_million = || {
        bus::fire(&addresses, std::iter::repeat_n(event.clone(), 500_000)).unwrap();
        master.events();
        (master.status().events_dropped, resident_bytes(master.pid()))
    };
    let (first_dropped, first_memory) = fire_half_a_million();
    let (dropped, memory) = fire_half_a_million();
    assert!(first_dropped > 0);
    assert!(dropped - first_dropped > 490_000, "{first_dropped}, then {dropped}");
    assert!(memory < first_memory + (10 << 20), "{first_memory}, then {memory}");
    assert!(memory < 300 << 20, "{memory}");
    stalled.read_exact(&mut [0; 1 << 20]).unwrap();
}

#[test]
fn five_thousand_strangers_at_once_stop_no_return_and_fill_no_disk() {
    allow_many_descriptors();
    let site = Site::new("autosign_file: $ROOT/autosign\nsaltern: {max_pending_keys: 100}");
    site.write("autosign", "m*");
    let master = site.start();
    let swarm = master.swarm(10, Some(Duration::from_millis(50)));
    let address = site.request_address();
    let ledger = Ledger::open(&master.addresses());
    let connect = |number| {
        block_on(Minion::connect(address, &format!("stranger{number}"), identity(1))).unwrap()
    };
    let strangers: Vec<_> = (0..5000).map(connect).collect();
    let returns = swarm.tally.returns.get();
    let mut answers = block_on(async {
        strangers
            .into_iter()
            .map(|mut stranger| async move { stranger.sign_in(Map::new()).await.unwrap() })
            .collect::<JoinSet<_>>()
    });
    let mut returns_by_half_time = 0;
    for answered in 0..5000 {
        assert_eq!(block_on(answers.join_next()).unwrap().unwrap(), SignIn::Pending);
        if answered == 2500 {
            returns_by_half_time = swarm.tally.returns.get() - returns;
        }
    }
    assert!(returns_by_half_time > 100, "{returns_by_half_time}");
    // Each of the workers' threads may add one more.
    assert!((100..110).contains(&fs::read_dir(site.path("pki/minions_pre")).unwrap().count()));
    let_traffic_flow(&swarm);
    assert_nothing_was_lost(swarm, ledger);
}

#[test]
fn a_pillar_root_that_is_moved_aside_gives_an_error_and_not_an_empty_pillar() {
    let site = Site::new("pillar_roots: {base: [$ROOT/pillar, $ROOT/never-there]}");
    site.write("pillar/top.sls", "base: {'*': [data]}");
    site.write("pillar/data.sls", "port: 443");
    let master = site.start();
    let mut minion = master.minion("web1");
    assert_eq!(minion.pillar(Map::new()), map! { "port" => 443 }.into());
    fs::rename(site.path("pillar"), site.path("aside")).unwrap();
    assert!(minion.pillar(Map::new()).field("_errors").is_truthy());
    master.wait_for_log("pillar has gone");
    fs::rename(site.path("aside"), site.path("pillar")).unwrap();
    assert_eq!(minion.pillar(Map::new()), map! { "port" => 443 }.into());
}
