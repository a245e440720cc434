//! Directories that go away for a while, and a state file that cannot be written.

use std::fs;

use saltern_common::map;
use saltern_tests::{Site, wait_until};

use super::scripted::{Scripted, status, verdict};

fn while_away(site: &Site, path: &str, meanwhile: impl FnOnce()) {
    fs::rename(site.path(path), site.path("aside")).unwrap();
    meanwhile();
    fs::rename(site.path("aside"), site.path(path)).unwrap();
}

#[test]
fn a_directory_that_is_away_for_a_moment_clears_no_failure_and_rolls_nothing_out() {
    let site = Site::new(
        "saltern: {salt_version: 3008, services: {app: {target: 'G@role:web', command: start}}}",
    );
    site.write("pillar/top.sls", "base: {}");
    site.write("states/top.sls", "base: {}");
    let master = site.start();
    let [mut first, mut second] = ["web1", "web2"].map(|id| {
        master.minion(id).pillar(map! { "role" => "web" });
        Scripted::join(&master, id)
    });
    let says = |text: &str| {
        site.saltern(&["rollout", "status", "app", "--watch"]).exits(1).says(text);
    };
    first.answer_check("current", "1");
    second.answer_check("current", "1");
    for root in ["pillar", "states"] {
        assert_eq!(verdict(&site, "app")["state"], "done");
        while_away(&site, root, || says(&site.expand(&format!("cannot list $ROOT/{root}"))));
        first.answer_check("current", "1");
        second.answer_check("current", "1");
    }

    assert_eq!(verdict(&site, "app")["state"], "done");
    fs::remove_dir_all(site.path("pillar")).unwrap();
    says("`resume` to go on without it");
    site.saltern(&["rollout", "resume", "app"]).ok();
    first.answer_check("owed", "2");
    second.answer_check("owed", "2");
    first.answer_turn("failed");

    while_away(&site, "pki/minions", || says("web1: so it says"));
    while_away(&site, "cache/grains/web1.p", || says("web1: so it says"));
    first.answer_check("owed", "2");
    says("web1: so it says");
    second.has_no_job(&master);
}

#[test]
fn nothing_is_called_done_or_sent_that_could_not_be_stored() {
    let site = Site::new("saltern: {services: {app: {target: '*', command: start}}}");
    let master = site.start();
    let mut member = Scripted::join(&master, "web1");
    let check = member.expect("saltern_service.check");
    let file = site.path("cache/saltern/state.db");
    wait_until("the file to be blocked", || {
        let _ = fs::remove_file(&file);
        fs::create_dir(&file).is_ok()
    });

    site.saltern(&["rollout", "run", "*", "system.reboot"]).exits(1).says("will not run");
    site.saltern(&["rollout", "status", "run-1"]).exits(1).says("there is no service or job");
    member.answer(&check, map! { "outcome" => "owed", "revision" => "1" });
    wait_until("the turn to be held back", || {
        status(&site, "app")["reason"].as_str().unwrap().contains("until they can be stored")
    });
    for command in ["pause", "abort"] {
        site.saltern(&["rollout", command, "app"]).exits(1).says("is not stored");
    }
    member.has_no_job(&master);

    fs::remove_dir(&file).unwrap();
    let turn = member.expect("saltern_service.turn");
    assert_eq!(turn.field("metadata").field("service").as_str(), Some("app"));
    assert!(site.has_stored("aborted") && !site.has_stored("reboot"));
}
