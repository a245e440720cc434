//! More work than the master can do at once: what waits, what does not, and what is dropped.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::PathBuf;

use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use saltern::client::socket::Socket;
use saltern_common::crypto::HashType;
use saltern_common::{Jid, Map, map, msgpack, zmtp};
use saltern_store::JobCache;
use saltern_tests::{
    FakeMinion, Master, Site, Stock, block_on, identity, resident_bytes, send_alone,
    send_over_slow_link, wait_until,
};

const SETTINGS: &str = "worker_threads: 1\nsaltern: {metrics: '$HOST:24507'}";
const METRICS_PORT: u16 = 24507;

/// A pipe in the place of a file, which holds up whoever reads it, as a disk that hangs would.
struct Stall {
    path: PathBuf,
    content: String,
}

impl Stall {
    fn at(path: PathBuf) -> Self {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        let _ = fs::remove_file(&path);
        nix::unistd::mkfifo(&path, Mode::S_IRWXU).unwrap();
        Self { path, content: String::new() }
    }

    /// Holds up the next request of the minion that is returned. Its key is behind a link, so the
    /// master's watcher sees no change.
    fn of_key(site: &Site) -> (Self, FakeMinion) {
        let content = identity(0).public_pem.clone();
        let path = site.path("slow.pem");
        fs::write(&path, &content).unwrap();
        std::os::unix::fs::symlink(&path, site.path("pki/minions/slow")).unwrap();
        let mut minion = FakeMinion::connect(site.request_address(), "slow", 0);
        minion.sign_in();
        wait_until("the master to have read the key", || site.has_stored("slow"));
        fs::remove_file(&path).unwrap();
        (Self { content, ..Self::at(path) }, minion)
    }

    /// Lets the readers go on.
    fn end(self) {
        let aside = self.path.with_extension("ended");
        fs::rename(&self.path, &aside).unwrap();
        fs::write(&self.path, &self.content).unwrap();
        let mut pipe = File::options().read(true).write(true).open(aside).unwrap();
        pipe.write_all(self.content.as_bytes()).unwrap();
    }
}

fn wait_for_queue(master: &Master<'_>, lane: &str, length: usize) {
    wait_until(&format!("{length} requests in {lane}"), || master.status().queued[lane] == length);
}

/// Keeps both of the worker's threads for pillars busy, and has `waiting` more pillars queue.
fn jam_pillars(site: &Site, master: &Master<'_>, waiting: usize) -> (Stall, Vec<Socket>) {
    let stall = Stall::at(site.path("cache/saltern/environments/slow"));
    let request = master.minion("slow").message("_pillar", map! { "grains" => Map::new() });
    let sockets = (0..2 + waiting).map(|_| send_alone(site.request_address(), &request)).collect();
    wait_for_queue(master, "pillars", waiting);
    (stall, sockets)
}

fn stored_returns(site: &Site, jids: impl Iterator<Item = usize>) -> usize {
    let cache = JobCache::new(&site.path("cache"), HashType::Sha256);
    jids.map(|jid| cache.returned(&Jid::parse(&jid.to_string()).unwrap()).unwrap().len()).sum()
}

/// Returns a return that takes 5 MB on the wire. Only its start is sealed, which a test build does
/// much faster.
fn large_return(minion: &FakeMinion, jid: usize) -> Vec<u8> {
    let load = minion.0.load("_return", map! { "jid" => jid.to_string(), "return" => true });
    let mut envelope = minion.0.envelope(&load.unwrap()).unwrap();
    envelope.set("padding", vec![0xff_u8; 5_000_000]);
    zmtp::message(&[Vec::new(), msgpack::encode_map(&envelope)]).into()
}

/// Stalls the thread that stores returns, and sends it `count` large returns whose minions then
/// give up.
fn flood_with_returns(site: &Site, master: &Master<'_>, count: usize) -> Stall {
    let (stall, slow) = Stall::of_key(site);
    let minion = master.minion("web1");
    for jid in 0..count {
        let sender = if jid == 0 { &slow } else { &minion };
        drop(send_alone(site.request_address(), &large_return(sender, jid)));
    }
    wait_for_queue(master, "returns", count - 1);
    stall
}

#[test]
fn operators_returns_and_files_do_not_wait_behind_pillars_even_after_an_upgrade() {
    let site = Site::new(SETTINGS);
    site.write("states/motd", "Welcome.");
    let master = site.start_installed();
    let mut minion = master.minion("web1");
    let (stall, mut sockets) = jam_pillars(&site, &master, 20);

    for round in ["1", "2"] {
        assert_eq!(master.ping("web1").minions, ["web1"]);
        site.saltern(&["members"]).ok().says("web1");
        minion.ask("_return", map! { "jid" => round, "return" => true });
        let chunk = minion.ask("_serve_file", map! { "path" => "motd", "loc" => 0 });
        assert_eq!(chunk.field("data").as_bytes(), Some(&b"Welcome."[..]));
        wait_for_queue(&master, "pillars", 20);
        master.upgrade();
    }
    stall.end();
    for socket in &mut sockets {
        block_on(socket.receive()).unwrap();
    }
}

#[test]
fn no_pillar_is_rendered_for_a_minion_that_has_given_up() {
    let site = Site::new(SETTINGS);
    let master = site.start();
    let (stall, mut sockets) = jam_pillars(&site, &master, 20);
    // The first two may have been overtaken, so all are given up.
    sockets.clear();
    wait_for_queue(&master, "pillars", 0);
    stall.end();

    master.minion("web1").pillar(Map::new());
    let rendered = || master.metric(METRICS_PORT, "saltern_requests_total{command=\"_pillar\"}");
    wait_until("the two that had begun", || rendered() == 3.0);
    assert_eq!(master.metric(METRICS_PORT, "saltern_dropped_total{kind=\"abandoned\"}"), 20.0);
    master.wait_for_log("senders give up before their turn");
}

#[test]
fn returns_that_the_job_cache_has_no_time_for_wait_on_the_disk_and_none_is_lost() {
    let site = Site::new(SETTINGS);
    let master = site.start();
    let stall = flood_with_returns(&site, &master, 70);
    let spooled = || fs::read_dir(site.path("cache/saltern/spool")).unwrap().count();
    wait_until("all but a few to be spooled", || spooled() >= 66);

    stall.end();
    wait_until("every return to be stored", || stored_returns(&site, 0..70) == 70);
    wait_until("the spool to be empty", || spooled() == 0);
    assert_eq!(master.metric(METRICS_PORT, "saltern_dropped_total{kind=\"request\"}"), 0.0);
}

#[test]
fn returns_wait_in_memory_if_they_cannot_be_spooled() {
    let site = Site::new(SETTINGS);
    let master = site.start();
    site.write("cache/saltern/spool", "This file is in the way.");
    let stall = flood_with_returns(&site, &master, 70);
    master.wait_for_log("they cannot be spooled");
    stall.end();
    wait_until("every return to be stored", || stored_returns(&site, 0..70) == 70);
}

#[test]
fn spooled_returns_hold_an_upgrade_back_and_outlive_a_crash() {
    let site = Site::new(SETTINGS);
    let mut master = site.start_installed();
    let stall = flood_with_returns(&site, &master, 12);
    let spooled = || fs::read_dir(site.path("cache/saltern/spool")).map_or(0, Iterator::count);
    wait_until("all but a few to be spooled", || spooled() >= 9);
    site.saltern(&["upgrade"]).exits(1).says("returns wait to be stored");

    master.daemon.end(Signal::SIGKILL);
    stall.end();
    site.write("cache/saltern/spool/1-1.v1", "This one was cut short.");
    let master = site.start();
    wait_until("the spool to be empty", || spooled() == 0);
    assert_eq!(stored_returns(&site, 0..12), 9);
    master.wait_for_log("a return that had waited is lost");
    assert_eq!(master.metric(METRICS_PORT, "saltern_dropped_total{kind=\"return\"}"), 1.0);
}

#[test]
fn slow_downloads_take_bounded_memory_and_hold_up_no_small_file() {
    const MINIONS: usize = 120;
    let site = Site::new(SETTINGS);
    site.write("states/motd", "Welcome.");
    site.write("states/large", &"x".repeat(1 << 20));
    let master = site.start();
    let mut minion = master.minion("web1");
    let request = minion.message("_serve_file", map! { "path" => "large", "loc" => 0 });
    let links = [(); MINIONS].map(|()| send_over_slow_link(site.request_address(), &request));
    wait_until("the budget to be spent", || {
        let status = master.status();
        status.requests_in_flight == 0 && status.queued["downloads"] > MINIONS / 2
    });
    assert!(resident_bytes(master.pid()) < (MINIONS as u64) << 20);
    let chunk = minion.ask("_serve_file", map! { "path" => "motd", "loc" => 0 });
    assert_eq!(chunk.field("data").as_bytes(), Some(&b"Welcome."[..]));

    std::thread::scope(|scope| {
        for mut link in links {
            scope.spawn(move || link.read_exact(&mut vec![0; 1 << 20]).unwrap());
        }
    });
}

#[test]
fn a_job_that_stock_salt_has_given_up_on_is_never_sent_and_its_next_try_is_sent_once() {
    for stock in [Stock::V3006, Stock::V3008] {
        let site = stock.site("worker_threads: 1\npublish_timeout: 1");
        let master = site.start();
        let (mut minion, mut jobs) = master.member("web1");
        minion.pillar(map! { "role" => "web" });
        master.minion("slow");
        let grains = if stock.series == 3006 { "minions/slow/data.p" } else { "grains/slow.p" };
        let mut sent = || {
            master.publish("glob", "web1", "test.echo", Vec::new());
            let jobs = std::iter::repeat_with(|| block_on(jobs.next_job()).unwrap());
            jobs.take_while(|job| job.text("fun") != Some("test.echo")).count()
        };
        let salt =
            || stock.run(&site, "salt", &["--async", "-t", "1", "-G", "role:web", "test.ping"]);

        let stall = Stall::at(site.path("cache").join(grains));
        assert_ne!(salt().code, 0);
        stall.end();
        master.wait_for_log("a job was not started");
        assert_eq!(sent(), 0);

        let stall = Stall::at(site.path("cache").join(grains));
        std::thread::scope(|scope| {
            let command = scope.spawn(salt);
            wait_until("the second try", || master.status().requests_in_flight == 2);
            stall.end();
            command.join().unwrap().ok();
        });
        assert_eq!(sent(), 1);
        wait_until("the tries to leave the job cache", || {
            stock.run(&site, "salt-run", &["jobs.list_jobs"]).ok().out.matches("test.ping").count()
                == 1
        });
    }
}

#[test]
fn a_dry_run_runs_in_the_workers_and_shows_its_progress() {
    let site = Site::new("worker_threads: 1\nnodegroups: {web: m1}");
    site.write("pillar/top.sls", "base: {'N@web': [web]}");
    site.write("pillar/web.sls", "tls: true");
    let master = site.start();
    for id in ["m1", "m2", "m3"] {
        master.minion(id).pillar(map! { "os" => "Debian" });
    }
    let environments = site.path("cache/saltern/environments/m3");
    fs::remove_file(&environments).unwrap();
    let stall = Stall::at(environments);

    site.configure("worker_threads: 1\nnodegroups: {web: m2}");
    std::thread::scope(|scope| {
        let dry_run = scope.spawn(|| site.json(&["reload", "--dry-run"]));
        wait_until("the dry run", || master.status().dry_run.is_some_and(|run| run.total == 3));
        site.saltern(&["status"]).says("has compared 0 of 3 minions");
        stall.end();
        let changed = dry_run.join().unwrap()["impact"]["pillar"].take();
        assert_eq!(changed, serde_json::json!({ "m1": ["tls"], "m2": ["tls"] }));
    });
    assert_eq!(master.status().dry_run, None);
}
