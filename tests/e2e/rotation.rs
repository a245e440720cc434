//! The publish key changes when a minion that knew it is gone, and when it is old.

use std::fs;

use nix::sys::signal::Signal;
use saltern_common::{Map, Value};
use saltern_tests::{Master, Site, block_on, wait_until};

fn publish_key(master: &Master<'_>) -> String {
    master.minion("witness").0.session().unwrap().publish_key.key_string().expose().into()
}

#[test]
fn deleting_twenty_keys_in_a_row_rotates_once_and_shuts_them_out() {
    let site = Site::new("log_level: info");
    let master = site.start();
    let deleted: Vec<_> = (0..20).map(|number| master.minion(&format!("old{number}"))).collect();
    let (mut staying, events) = (master.minion("web1"), master.events());
    let (mut eavesdropper, mut jobs) = (deleted[0].subscribe(""), staying.subscribe(""));
    staying.answer_probe(&mut jobs);
    for (number, minion) in deleted.iter().enumerate() {
        site.saltern(&["key", "delete", &minion.0.id]).ok();
        // The master takes note of several of them one by one, and still does not rotate.
        wait_until("the master to notice", || number % 5 != 0 || !site.path("cache/.dfn").exists());
    }
    assert_eq!(events.until_now().iter().filter(|event| event.tag == "key").count(), 0);
    events.next("key");
    assert!(
        !site.read("cache/saltern/keyring.json").contains("\"rotation_owed\":true")
            && !site.path("cache/.dfn").exists()
    );

    master.ping("*");
    assert!(block_on(eavesdropper.next_job()).is_err());
    // The session from before still works, so a rotation turns no return away.
    assert_eq!(staying.ask("_file_envs", Map::new()), Value::from_iter(["base"]));
    staying.sign_in();
    jobs.renew(staying.0.session().unwrap());
    assert_eq!(block_on(jobs.next_job()).unwrap().text("fun"), Some("test.ping"));
    master.wait_for_log("was rotated");
    assert_eq!(master.daemon.output().matches("was rotated").count(), 1);
}

#[test]
fn publish_session_rotates_by_age_and_minions_follow() {
    let site = Site::new("auto_accept: true");
    let master = site.start();
    let (swarm, events) = (master.swarm(5, None), master.events());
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
