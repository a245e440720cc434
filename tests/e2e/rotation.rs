//! The publish key changes when a minion that knew it is gone, and when it is old.

use std::fs;
use std::time::Duration;

use nix::sys::signal::Signal;
use saltern::client::minion::{SignIn, Subscription};
use saltern_common::{Map, Value};
use saltern_tests::{
    FakeMinion, Master, Site, Stock, block_on, identity, on_both_series, wait_until,
};
use serde_json::json;

on_both_series!(a_stock_minion_loses_nothing_at_a_rotation_or_while_the_keys_are_away);

fn publish_key(master: &Master<'_>) -> String {
    master.minion("witness").0.session().unwrap().publish_key.key_string().expose().into()
}

#[test]
fn deleting_twenty_keys_in_a_row_rotates_once_and_shuts_them_out() {
    let site = Site::new("log_level: info");
    let master = site.start();
    let deleted: Vec<_> = (0..20).map(|number| master.minion(&format!("old{number}"))).collect();
    let mut staying = master.minion("web1");
    let events = master.events();
    let mut eavesdropper = deleted[0].subscribe("");
    let mut jobs = staying.subscribe("");
    staying.answer_probe(&mut jobs);
    for (number, minion) in deleted.iter().enumerate() {
        site.saltern(&["key", "delete", &minion.0.id]).ok();
        // The master takes note of several of them one by one, and still does not rotate.
        wait_until("the master to notice", || number % 5 != 0 || !site.path("cache/.dfn").exists());
    }
    assert_eq!(events.until_now().iter().filter(|event| event.tag == "key").count(), 0);
    events.next("key");
    assert!(!site.read("cache/saltern/keyring.json").contains("\"rotation_owed\":true"));
    assert!(!site.path("cache/.dfn").exists());

    master.ping("*");
    assert!(block_on(eavesdropper.next_job()).is_err());
    // The session from before still works, so a rotation turns no return away.
    assert_eq!(staying.ask("_file_envs", Map::new()), Value::from_iter(["base"]));
    staying.sign_in();
    jobs.renew(staying.0.session().unwrap());
    staying.answer_probe(&mut jobs);
    assert_eq!(block_on(jobs.next_job()).unwrap().text("fun"), Some("test.ping"));
    master.wait_for_log("was rotated");
    assert_eq!(master.daemon.output().matches("was rotated").count(), 1);
}

#[test]
fn publish_session_rotates_by_age_and_minions_follow() {
    let site = Site::new("auto_accept: true");
    let master = site.start();
    let swarm = master.swarm(5, None);
    let events = master.events();
    master.apply("auto_accept: true\npublish_session: 2\nping_on_rotate: true");
    events.next("key");
    master.apply("auto_accept: true");
    wait_until("the ping to be answered", || swarm.tally.returns.get() >= 5);
    assert!(swarm.tally.sign_ins.get() >= 10);
}

#[test]
fn a_key_that_went_while_the_master_was_down_rotates_at_the_start() {
    let site = Site::new("");
    site.write("pki/minions/gone", &saltern_tests::identity(0).public_pem);
    let mut master = site.start();
    let before = publish_key(&master);
    master.daemon.end(Signal::SIGKILL);
    fs::remove_file(site.path("pki/minions/gone")).unwrap();
    assert_ne!(publish_key(&site.start()), before);
}

#[test]
fn after_a_rotation_jobs_wait_until_the_minion_has_the_key_even_across_an_upgrade() {
    let site = Site::new("");
    let master = site.start_installed();
    let (mut web, mut jobs) = master.member("web1");
    let events = master.events();
    site.write("cache/.dfn", "");
    events.next("key");
    let first = master.ping("web1").jid;
    master.upgrade();
    // A minion that is slow to sign in may find the key changed once more.
    site.write("cache/.dfn", "");
    events.next("key");
    let second = master.ping("web1").jid;

    assert!(block_on(jobs.next_job()).is_err());
    web.sign_in();
    jobs.renew(web.0.session().unwrap());
    web.answer_probe(&mut jobs);
    for jid in [first, second] {
        assert_eq!(block_on(jobs.next_job()).unwrap().text("jid"), Some(jid.as_str()));
    }
}

fn a_stock_minion_loses_nothing_at_a_rotation_or_while_the_keys_are_away(stock: Stock) {
    let site = stock.site("auto_accept: true");
    let master = site.start();
    let minion = stock.minion(&site, "web1", "");
    master.wait_for_presence("web1", "alive");
    let events = master.events();
    site.write("cache/.dfn", "");
    events.next("key");
    let mut unanswered = Vec::new();
    for _ in 0..12 {
        unanswered.push(master.ping("web1").jid);
        // This spreads the jobs over the minion's sign-in.
        std::thread::sleep(Duration::from_millis(20));
    }
    while !unanswered.is_empty() {
        let returned = events.next("salt/job/*/ret/web1");
        unanswered.retain(|jid| returned.data.text("jid") != Some(jid));
    }
    assert!(!minion.output().contains("invalid serial"));

    // The job itself moves the directory, so its return is sure to find it gone.
    let keys = site.path("pki/minions");
    let aside = site.path("pki/aside");
    let paths = [&keys, &aside].map(|path| Value::from(path.to_str().unwrap()));
    let jid = master.publish("glob", "web1", "file.rename", paths.into()).jid;
    master.wait_for_log("web1 must wait to sign in");
    fs::rename(&aside, &keys).unwrap();
    let returned = events.next(&format!("salt/job/{jid}/ret/web1"));
    assert_eq!(returned.data.field("return"), &true.into());
}

fn give_tag_leave_and_job(site: &Site, master: &Master<'_>) {
    master.minion("web1");
    site.saltern(&["member", "tag", "web1", "rack=7"]).ok();
    site.saltern(&["member", "leave", "web1", "--reason", "disk"]).ok();
    site.saltern(&["run", "--queue", "10m", "web1", "test.echo", "held"]).ok();
}

/// Signs `web1` in with this key. Returns whether it still has its tag, and whether it is sent the
/// queued job.
fn inherits(site: &Site, master: &Master<'_>, key: usize) -> [bool; 2] {
    let mut minion = FakeMinion::connect(site.request_address(), "web1", key);
    assert_eq!(minion.sign_in(), SignIn::Accepted);
    let mut jobs = minion.subscribe("");
    minion.answer_probe(&mut jobs);
    let has_tag = site.json(&["members", "web1"])["members"][0]["tags"] == json!({ "rack": "7" });
    // Queued jobs go in order, so one for a second minion shows when the first has had its turn.
    let (_witness, mut witnessed) = queued_for_witness(site, master);
    block_on(witnessed.next_job()).unwrap();
    master.ping("web1");
    [has_tag, block_on(jobs.next_job()).unwrap().text("fun") == Some("test.echo")]
}

fn queued_for_witness(site: &Site, master: &Master<'_>) -> (FakeMinion, Subscription) {
    master.minion("witness");
    site.saltern(&["run", "--queue", "10m", "witness", "test.ping"]).ok();
    master.member("witness")
}

/// Whether the master has stored that the minion may know the publish key.
fn is_holder(site: &Site, id: &str) -> bool {
    site.has_stored(&format!("holders{id}"))
}

#[test]
fn another_key_over_an_accepted_one_rotates_and_inherits_nothing() {
    for way in ["in place", "by rename", "while the master is down"] {
        let site = Site::new("");
        let mut master = site.start();
        give_tag_leave_and_job(&site, &master);
        let before = publish_key(&master);
        wait_until("the key to be on record", || is_holder(&site, "web1"));
        let events = master.events();
        if way == "while the master is down" {
            master.daemon.end(Signal::SIGKILL);
        }
        match way {
            "in place" => {
                fs::write(site.path("pki/minions/web1"), &identity(1).public_pem).unwrap();
            }
            _ => site.write("pki/minions/web1", &identity(1).public_pem),
        }
        if master.daemon.is_running() {
            events.next("key");
        } else {
            master = site.start();
        }
        assert_ne!(publish_key(&master), before, "{way}");
        assert_eq!(inherits(&site, &master, 1), [false, false], "{way}");
    }
}

#[test]
fn a_new_key_that_connects_at_once_inherits_nothing_either() {
    let site = Site::new("rotate_aes_key: false");
    let master = site.start();
    give_tag_leave_and_job(&site, &master);
    site.write("pki/minions/web1", &identity(1).public_pem);
    assert_eq!(inherits(&site, &master, 1), [false, false]);
}

#[test]
fn a_directory_of_keys_that_is_away_for_a_while_costs_no_member_anything() {
    let site = Site::new("auto_accept: true");
    let mut master = site.start();
    give_tag_leave_and_job(&site, &master);
    let keys = site.path("pki/minions");
    let aside = site.path("pki/aside");
    wait_until("the key to be on record", || is_holder(&site, "web1"));
    fs::rename(&keys, &aside).unwrap();
    master.wait_for_log("minions: the directory is gone");
    site.saltern(&["run", "*", "test.ping"]).exits(1).says("the directory is gone");
    site.saltern(&["key", "list"]).exits(1).says("the directory is gone");
    site.saltern(&["status"]).says("no minion is served");
    let mut newcomer = FakeMinion::connect(site.request_address(), "web1", 1);
    assert_eq!(newcomer.sign_in(), SignIn::Pending);
    assert!(!keys.exists() && !site.path("pki/minions_pre/web1").exists());

    // A start makes an empty directory, as any stock command would.
    master.daemon.end(Signal::SIGKILL);
    let master = site.start();
    fs::rename(&aside, &keys).unwrap();
    assert_eq!(site.json(&["members", "web1"])["members"][0]["reason"], "disk");
    assert_eq!(inherits(&site, &master, 0), [true, true]);
}
