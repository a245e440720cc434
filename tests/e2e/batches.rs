//! Batches of Salt 3008, begun by the stock `salt` and watched by the stock `batch` runner.

use std::collections::BTreeMap;

use saltern::client::minion::Subscription;
use saltern_common::crypto::HashType;
use saltern_common::{Jid, Map, Value, map, msgpack, probe};
use saltern_config::yaml;
use saltern_store::BatchStore;
use saltern_tests::{Daemon, Events, FakeMinion, Master, Site, Stock, block_on, wait_until};
use serde_json::{Value as Json, json};

const STOCK: Stock = Stock::V3008;

/// Minions that return when the test says so.
struct Fleet {
    minions: BTreeMap<String, FakeMinion>,
    jobs: Subscription,
}

impl Fleet {
    fn new(master: &Master<'_>) -> Self {
        let minions = BTreeMap::from(["a", "b", "c", "d"].map(|id| (id.into(), master.minion(id))));
        let jobs = minions["a"].subscribe("");
        Self { minions, jobs }
    }

    fn next_job(&mut self, function: &str) -> Map {
        let jobs = std::iter::repeat_with(|| block_on(self.jobs.next_job()).unwrap());
        let mut jobs = jobs.filter(|job| !probe::is_one(job));
        jobs.find(|job| job.text("fun") == Some(function)).unwrap()
    }

    /// Returns the job from every minion that it is for.
    fn answer(&mut self, job: &Map, retcode: i32) {
        let mut result = job.pick(&["jid", "fun"]);
        result.extend(map! { "return" => true, "retcode" => retcode, "success" => retcode == 0 });
        for (id, minion) in &mut self.minions {
            if job.field("tgt").as_list().is_none_or(|listed| listed.contains(&id.into())) {
                minion.ask("_return", result.clone());
            }
        }
    }

    /// Starts a batch, and returns the `salt` command and the job of the first slice.
    fn begin(&mut self, site: &Site, flags: &[&str]) -> (Daemon, Map) {
        let mut salt = STOCK.command("salt");
        salt.arg("-c").arg(site.path("etc")).args(["--timeout=80", "--batch=1"]).args(flags);
        let command =
            Daemon::start(salt.args(["*", "test.arg", "1", "n=2"]), &site.path("salt.out"));
        let ping = self.next_job("test.ping");
        self.answer(&ping, 0);
        (command, self.next_job("test.arg"))
    }
}

fn runner(site: &Site, arguments: &[&str]) -> Json {
    STOCK.run(site, "salt-run", &[&["--out=json"], arguments].concat()).ok().json()
}

fn store(site: &Site) -> BatchStore {
    BatchStore::new(&site.path("cache"), HashType::Sha256)
}

#[test]
fn an_async_batch_runs_to_its_end_through_a_reload_and_an_upgrade_with_no_python() {
    let site = STOCK.site("");
    let master = site.start_installed();
    let mut fleet = Fleet::new(&master);
    let events = master.events();
    let (_command, first) = fleet.begin(&site, &["--async"]);
    let jid = first.text("jid").unwrap();
    // So quick a return can come before the command has written the batch.
    fleet.answer(&first, 0);

    let second = fleet.next_job("test.arg");
    assert_eq!(
        second.pick(&["jid", "arg", "tgt_type", "ret"]),
        first.pick(&["jid", "arg", "tgt_type", "ret"])
    );
    events.next("salt/batch/*/progress");
    let listed = &runner(&site, &["batch.list_active"])[0];
    let counts = ["total", "completed", "active", "pending"].map(|key| &listed[key]);
    assert_eq!(listed["jid"], json!(jid));
    assert_eq!(counts, [&json!(4), &json!(1), &json!(1), &json!(2)]);
    master.apply("timeout: 7");
    fleet.answer(&second, 1);

    let third = fleet.next_job("test.arg");
    master.upgrade();
    master.wait_for_log("was left unfinished, and goes on");
    fleet.answer(&third, 0);
    let fourth = fleet.next_job("test.arg");
    fleet.answer(&fourth, 0);
    let end = events.next(&format!("salt/batch/{jid}/complete")).data;
    assert_eq!(
        end.pick(&["completed", "failed", "total_minions"]),
        map! { "completed" => 4, "failed" => 0, "total_minions" => 4 }
    );
    assert_eq!(store(&site).active().unwrap(), [], "nothing is left for another master");
    assert_eq!(runner(&site, &["jobs.list_job", jid])["Minions"], json!(["a", "b", "c", "d"]));
    assert_eq!(master.status().python.host, None);
}

#[test]
fn the_runner_sees_and_stops_a_batch_that_the_command_drives() {
    let site = STOCK.site("");
    let master = site.start();
    let mut fleet = Fleet::new(&master);
    let events = master.events();
    let (mut command, first) = fleet.begin(&site, &[]);
    let jid = first.text("jid").unwrap();
    wait_until("the batch to be listed", || !store(&site).active().unwrap().is_empty());
    assert_eq!(runner(&site, &["batch.stop", jid]), json!(true));
    let halted = events.next(&format!("salt/batch/{jid}/halted")).data;
    assert_eq!(halted.field("abandoned_pending").as_list().unwrap().len(), 3);
    wait_until("the command to end", || !command.is_running());
    let status = runner(&site, &["batch.status", jid]);
    assert_eq!(status["halted_reason"], json!("stop"));
    assert_eq!(status["driver"], json!("cli"));
    assert_eq!(store(&site).active().unwrap(), []);
}

/// Stores a batch as `salt` does. In it, `a` has been at work for `idle` seconds and `b` is next.
fn leave_batch(site: &Site, jid: &str, idle: f64, more: &str) {
    let then = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64() - idle;
    let state = format!(
        "{{jid: '{jid}', driver: master, fun: f.{jid}, batch_size: 1, all_minions: [a, b], \
         pending: [b], active: {{a: {then:?}}}, last_progress: {then:?}, timeout: 600, {more}}}"
    );
    let jid = Jid::parse(jid).unwrap();
    store(site).save_state(&jid, yaml::parse(&state).unwrap().as_map().unwrap()).unwrap();
    store(site).set_active(&jid, true).unwrap();
}

fn announce(master: &Master<'_>, tag: &str) {
    let event = saltern_common::event::Event::new(tag, Map::new());
    saltern::client::bus::fire(&master.addresses(), [event]).unwrap();
}

fn halted(events: &Events, jid: &str) -> Value {
    let mut event = events.next(&format!("salt/batch/{jid}/halted")).data;
    assert_eq!(event.field("abandoned_pending"), &Value::from_iter(["b"]));
    event.take("reason")
}

#[test]
fn a_batch_goes_on_past_a_silent_minion_and_a_short_fault_and_says_why_it_halts() {
    let site = Site::new("publisher_acl_blacklist: {modules: [f.barred]}");
    let master = site.start();
    let mut fleet = Fleet::new(&master);
    let events = master.events();

    // No event announces this batch, as if an earlier master had left it.
    leave_batch(&site, "silent", 700.0, "");
    let job = fleet.next_job("f.silent");
    assert_eq!(job.field("tgt"), &Value::from_iter(["b"]));
    fleet.answer(&job, 0);
    assert_eq!(events.next("salt/batch/silent/complete").data.field("failed"), &1.into());

    let keys = site.path("pki/minions");
    let aside = site.path("pki/aside");
    std::fs::rename(&keys, &aside).unwrap();
    leave_batch(&site, "patient", 700.0, "");
    announce(&master, "salt/batch/patient/new");
    master.wait_for_log("batch patient waits");
    std::fs::rename(&aside, &keys).unwrap();
    let job = fleet.next_job("f.patient");
    fleet.answer(&job, 0);
    events.next("salt/batch/patient/complete");

    leave_batch(&site, "hard", 0.0, "failhard: true");
    announce(&master, "salt/batch/hard/new");
    fleet.answer(&map! { "jid" => "hard", "fun" => "f.hard", "tgt" => Value::from_iter(["a"]) }, 2);
    assert_eq!(halted(&events, "hard"), "failhard".into());

    for (jid, idle, action, reason) in [
        ("old", 4000.0, "new", "stale"),
        ("barred", 700.0, "new", "not published"),
        ("unwanted", 0.0, "stop", "stop"),
    ] {
        leave_batch(&site, jid, idle, "");
        announce(&master, &format!("salt/batch/{jid}/{action}"));
        assert_eq!(halted(&events, jid), reason.into());
    }
    let index = std::fs::read(site.path("cache/batch_active.p")).unwrap();
    assert_eq!(msgpack::decode(&index).unwrap(), Value::List(Vec::new()));

    // A minion must be able neither to stop a batch nor to describe one.
    events.until_now();
    fleet.minions.get_mut("a").unwrap().fire("salt/batch/own/new", Map::new());
    assert_eq!(events.tags_until_now(), [""; 0]);
}
