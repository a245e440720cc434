//! Who is told a definition, and whose reports count.

use std::process::Stdio;
use std::thread;

use saltern_common::{Map, map};
use saltern_tests::{Site, block_on, identity, wait_until};

use super::scripted::{Scripted, status, verdict};

/// Sends all that could make the master take `job` for this minion's own.
fn claim(minion: &mut Scripted, job: &Map, outcome: &str) {
    minion.answer(job, "'saltern_service.check' is not available.");
    let mut metadata = job.field("metadata").as_map().unwrap().clone();
    metadata.set("was_sync", true);
    let mut synced = job.clone();
    synced.set("metadata", metadata);
    minion.answer(&synced, true);
    minion.answer(job, map! { "outcome" => outcome, "reason" => "forged" });
}

#[test]
fn a_definition_reaches_only_the_member_that_is_asked_and_only_its_answer_counts() {
    let site = Site::new("saltern: {services: {app: {target: web1, command: 'start hunter2'}}}");
    let master = site.start();
    let mut unidentified = master.minion("db2").subscribe("");
    let mut outsider = Scripted::join(&master, "db1");
    let mut second = Scripted::join(&master, "web2");
    let mut first = Scripted::join(&master, "web1");

    let check = first.expect("saltern_service.check");
    assert!(check.to_json().to_string().contains("hunter2"));
    claim(&mut outsider, &check, "broken");
    first.answer(&check, map! { "outcome" => "current" });
    assert_eq!(verdict(&site, "app")["state"], "done");
    claim(&mut first, &check, "broken");
    assert_eq!(verdict(&site, "app")["state"], "done");

    thread::scope(|scope| {
        let preview = scope.spawn(|| site.json(&["rollout", "start", "app", "--dry-run"]));
        let check = first.expect("saltern_service.check");
        claim(&mut outsider, &check, "broken");
        first.answer(&check, map! { "outcome" => "owed" });
        assert_eq!(preview.join().unwrap()["members"][0]["state"], "owed");
    });

    let mut run = site.command(&["rollout", "run", "web*", "cmd.run", "login hunter3"]);
    let mut run = run.stdout(Stdio::null()).spawn().unwrap();
    let turn = first.expect("saltern_service.turn");
    claim(&mut outsider, &turn, "healthy");
    claim(&mut second, &turn, "healthy");
    assert_eq!(status(&site, "run-1")["members"][0]["state"], "updating");

    master.ping("*");
    assert_eq!(block_on(unidentified.next_job()).unwrap().text("fun"), Some("test.ping"));
    outsider.expect("test.ping");
    second.expect("test.ping");

    // The next holder of an id was not among those whom the operator chose.
    site.write("pki/minions/web2", &identity(1).public_pem);
    wait_until("web2 to be left out", || {
        status(&site, "run-1")["members"][1]["reason"] == "its key was deleted or replaced"
    });
    first.answer(&turn, map! { "outcome" => "healthy" });
    assert_eq!(run.wait().unwrap().code(), Some(1));
    assert_eq!(status(&site, "run-1")["reason"], "1 skipped");
}

#[test]
fn an_extension_that_is_too_old_for_checks_is_synced_once_and_then_stops_the_rollout() {
    let service = "{target: '*', unit: a, check: 'a -t'}";
    let site = Site::new(&format!("saltern: {{services: {{app: {service}, other: {service}}}}}"));
    let master = site.start();
    let mut member = Scripted::join(&master, "web1");
    let refuse_both = |member: &mut Scripted| {
        for check in [(); 2].map(|()| member.expect("saltern_service.check_v2")) {
            member.answer(&check, "'saltern_service.check_v2' is not available.");
        }
    };
    refuse_both(&mut member);
    let sync = member.expect("saltutil.sync_modules");
    assert_eq!(status(&site, "other")["state"], "checking");
    member.answer(&sync, true);
    member.answer(&sync, true);
    refuse_both(&mut member);
    for name in ["app", "other"] {
        site.saltern(&["rollout", "status", name, "--watch"]).exits(1).says("missing or too old");
    }
    member.has_no_job(&master);
}
