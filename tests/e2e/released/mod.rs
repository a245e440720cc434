//! A master that runs a released binary gives way to this build, and loses nothing.

mod fleet;
mod public_paths;
mod recorder;
mod support;

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::thread;

use nix::sys::signal::Signal;
use saltern::client::socket::Socket;
use saltern_common::zmtp::SocketType;
use saltern_common::{Map, map, msgpack};
use saltern_tests::{
    FakeMinion, Master, Release, Repository, Site, binary, block_on, is_alive, wait_until,
};
use serde_json::json;

use fleet::{Fleet, Work};
use support::{clear_envelope, on_the_wire, saltern};

/// The log names each sign-in at this level.
const VERBOSE: [&str; 2] = ["--log-level", "info"];

#[test]
fn an_upgrade_from_a_release_and_the_way_back_keep_all_work_in_progress() {
    for release in Release::all() {
        let site = fleet::site();
        let master = release.start(&site, &VERBOSE);
        let fleet = Fleet::start(&site, &master);
        let sign_ins = fleet.sign_ins(&master);

        for (name, from, to) in
            [("forward", &release.binary, &binary()), ("back", &binary(), &release.binary)]
        {
            let events = master.events();
            let work = Work::begin(&site, &master, name);

            upgrade(&site, &master, &without_workers(&site, to), "fell_back");
            assert_runs(&master, from);
            upgrade(&site, &master, to, "upgraded");
            assert_runs(&master, to);

            work.check_members(&master);
            work.deliver_the_queued_job(&master);
            work.finish_the_rollout();
            work.finish_the_orchestration(&events);
            assert_eq!(work.store_the_backlog(&master), work.backlog());
        }

        assert_eq!(fleet.sign_ins(&master), sign_ins);
        assert_eq!(master.status().generation, 1);
    }
}

#[test]
fn a_start_after_a_release_has_stopped_keeps_all_that_the_manual_promises() {
    for release in Release::all() {
        let site = fleet::site();
        let mut old = release.start(&site, &VERBOSE);
        let fleet = Fleet::start(&site, &old);
        let mut signed_in = old.minion("app1");
        let work = Work::begin(&site, &old, "stopped");
        let [sign_ins_of_3006, _] = fleet.sign_ins(&old);

        saltern(&site, &["stop"]).ok();
        assert!(old.daemon.wait().success());
        // A stop ends the calls that are under way.
        wait_until("the orchestration to be ended", || !is_alive(work.orchestration_pid()));
        site.install(&binary());
        let master = Master::spawn(&site, site.command(&["master"]).args(VERBOSE)).ready();

        assert!(master.status().set_aside.is_empty());
        assert_keeps_its_session(&site, &master, &mut signed_in);
        work.check_members(&master);
        work.deliver_the_queued_job(&master);
        work.finish_the_rollout();
        // A backlog is kept in memory only, so a stop loses it.
        assert_eq!(work.store_the_backlog(&master), [""; 0]);

        let events = master.events();
        work.begin_the_orchestration(&master);
        work.finish_the_orchestration(&events);

        // A 3008 minion signs in whenever its connection closes.
        assert_eq!(fleet.sign_ins(&master)[0], sign_ins_of_3006);
    }
}

#[test]
fn a_releases_git_mirror_is_served_while_its_remote_is_down() {
    for release in Release::all() {
        let site = Site::new("fileserver_backend: [gitfs]\ngitfs_remotes: ['file://$ROOT/repo']");
        site.lend(&["git"]);
        Repository::new(&site, "repo", &[("motd", "mirrored")]);
        let mut old = release.start(&site, &[]);
        saltern(&site, &["git", "update"]).ok();
        old.daemon.end(Signal::SIGTERM);
        fs::remove_dir_all(site.path("repo")).unwrap();

        let master = site.start();
        let request = map! { "saltenv" => "base", "path" => "motd", "loc" => 0 };
        let chunk = master.minion("web1").ask("_serve_file", request);
        assert_eq!(chunk.field("data").as_bytes(), Some(&b"mirrored"[..]));
    }
}

/// Upgrades in the middle of a request's frame, and checks that the request is answered.
#[track_caller]
fn upgrade(site: &Site, master: &Master<'_>, binary: &Path, expected_result: &str) {
    let ping = map! { "cmd" => "ping", "padding" => "x".repeat(1000) };
    let request = on_the_wire(&clear_envelope(ping));
    let mut peer = block_on(Socket::connect(site.request_address(), SocketType::Req)).unwrap();
    let mut sent = 20;
    block_on(peer.send(&request[..sent])).unwrap();

    site.install(binary);
    let report = thread::scope(|scope| {
        let command = scope.spawn(|| saltern(site, &["upgrade", "--json"]).json());
        // The master drops a peer that falls silent in a frame, and a trial can be slow.
        wait_until("the upgrade", || {
            block_on(peer.send(&request[sent..=sent])).unwrap();
            sent += 1;
            command.is_finished()
        });
        command.join().unwrap()
    });
    assert_eq!(report["result"], expected_result, "{report}");
    if let Some(reason) = report["reason"].as_str() {
        assert!(reason.contains("worker"), "{reason}");
    }

    block_on(peer.send(&request[sent..])).unwrap();
    assert_eq!(
        msgpack::decode_map(&block_on(peer.receive()).unwrap()),
        Ok(map! { "cmd" => "ping" })
    );
    assert_eq!(master.status().pid as i32, master.pid());
}

/// Returns a copy of `binary` that passes its trial, and then cannot start a worker.
fn without_workers(site: &Site, binary: &Path) -> PathBuf {
    const OWN_BINARY: &str = "/proc/self/exe";
    let mut bytes = fs::read(binary).unwrap();
    let places: Vec<_> = memchr::memmem::find_iter(&bytes, OWN_BINARY).collect();
    for place in places {
        bytes[place + OWN_BINARY.len() - 1] = b'_';
    }

    let copy = site.path("without-workers");
    fs::write(&copy, bytes).unwrap();
    fs::set_permissions(&copy, PermissionsExt::from_mode(0o755)).unwrap();
    copy
}

#[track_caller]
fn assert_runs(master: &Master<'_>, binary: &Path) {
    let running = fs::read_link(format!("/proc/{}/exe", master.pid())).unwrap();
    assert_eq!(running, binary.canonicalize().unwrap());
}

/// Checks that a minion can send requests and read jobs with the keys that it already has.
fn assert_keeps_its_session(site: &Site, master: &Master<'_>, minion: &mut FakeMinion) {
    minion.0.socket = block_on(Socket::connect(site.request_address(), SocketType::Req)).unwrap();
    assert_eq!(minion.pillar(Map::new()).to_json(), json!({}));

    let mut jobs = minion.subscribe("");
    let jid = master.ping(&minion.0.id).jid;
    assert_eq!(block_on(jobs.next_job()).unwrap().text("jid"), Some(jid.as_str()));
}
