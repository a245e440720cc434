//! Promotion, tolerated failures, groups, windows, and the history.

use nix::sys::signal::Signal;
use saltern_common::map;
use saltern_tests::{Master, Site, wait_until};
use serde_json::json;

use super::scripted::{Scripted, status, verdict};

fn settings(update: &str) -> String {
    format!(
        "nodegroups: {{web: '*'}}\nsaltern: {{availability: {{web: {{min_alive: 1}}}}, \
         services: {{app: {{target: '*', command: start, update: {{{update}}}}}}}}}"
    )
}

/// Returns members that all owe the same change.
fn owing<const N: usize>(site: &Site, master: &Master<'_>, ids: [&str; N]) -> [Scripted; N] {
    let mut members = ids.map(|id| Scripted::join(master, id));
    for member in &mut members {
        member.answer_check("current", "1");
    }
    assert_eq!(verdict(site, "app")["state"], "done");
    site.saltern(&["rollout", "start", "app"]).ok();
    for member in &mut members {
        member.answer_check("owed", "2");
    }
    members
}

#[test]
fn the_rest_wait_for_a_promotion_that_outlives_a_crash_and_ends_with_its_change() {
    let site = Site::new(&settings("canary: 1, auto_promote: false"));
    let mut master = site.start();
    let [mut a, mut b, _c] = owing(&site, &master, ["a", "b", "c"]);
    let events = master.events();
    site.saltern(&["rollout", "promote", "app"]).exits(1).says("does not wait for a promotion");
    a.answer_turn("healthy");
    events.next("saltern/rollout/app/promotable");
    site.saltern(&["rollout", "status", "app"]).ok().says("paused").says("`rollout promote`");
    site.saltern(&["health"]).ok();
    b.has_no_job(&master);

    site.saltern(&["rollout", "promote", "app"]).ok();
    b.expect("saltern_service.turn");
    master.daemon.end(Signal::SIGKILL);
    let master = site.start();
    let [mut a, mut b, mut c] = ["a", "b", "c"].map(|id| Scripted::join(&master, id));
    a.answer_check("current", "2");
    c.answer_check("owed", "2");
    b.answer_turn("healthy");
    b.answer_check("current", "2");
    c.answer_turn("healthy");
    wait_until("the end", || site.saltern(&["rollout", "history", "app"]).out.contains("done"));
    let past = &site.json(&["rollout", "history", "app"])["rollouts"][0];
    assert_eq!(
        json!([past["rollout"], past["healthy"], past["user"].is_string()]),
        json!([1, 3, true])
    );

    site.saltern(&["rollout", "start", "app"]).ok();
    for member in [&mut a, &mut b, &mut c] {
        member.answer_check("owed", "3");
    }
    a.answer_turn("healthy");
    assert_eq!(verdict(&site, "app")["awaits_promotion"], true);
}

#[test]
fn a_rollout_goes_on_past_max_failures_and_no_further() {
    let site = Site::new(&settings("max_failures: 1"));
    let master = site.start_installed();
    let [mut a, mut b, mut c, mut d] = owing(&site, &master, ["a", "b", "c", "d"]);
    a.answer_turn("failed");
    b.answer_turn("healthy");
    c.answer_turn("failed");
    assert_eq!(verdict(&site, "app")["reason"], "c: so it says");
    d.has_no_job(&master);
    site.saltern(&["health"]).exits(1).says("the rollout app has stopped: c: so it says");
    site.saltern(&["member", "leave", "d"]).ok();
    site.saltern(&["member", "can-leave", "b"])
        .exits(1)
        .says("(down or away: d; the rollout app holds a; the rollout app holds c)");

    site.saltern(&["member", "return", "d"]).ok();
    master.apply(&settings("max_failures: 50%"));
    d.answer_check("owed", "2");
    d.answer_turn("healthy");
    site.saltern(&["rollout", "status", "app", "--watch"]).exits(1).says("2 failed");
}

#[test]
fn one_group_is_finished_before_the_next_and_a_member_without_one_goes_alone() {
    for spread in ["tag:rack", "grain:place:rack"] {
        let site = Site::new(&settings(&format!("max_parallel: 4, spread_by: '{spread}'")));
        let master = site.start();
        for (id, rack) in [("b", "2"), ("c", "1"), ("d", "1")] {
            master.minion(id).pillar(map! { "place" => map! { "rack" => rack } });
            site.saltern(&["member", "tag", id, &format!("rack={rack}")]).ok();
        }
        let [mut a, mut b, mut c, mut d] = owing(&site, &master, ["a", "b", "c", "d"]);
        let slow = d.expect("saltern_service.turn");
        c.answer_turn("healthy");
        assert_eq!(status(&site, "app")["members"][0]["group"], "1");
        b.has_no_job(&master);
        d.answer(&slow, map! { "outcome" => "healthy" });
        let slow = b.expect("saltern_service.turn");
        a.has_no_job(&master);
        b.answer(&slow, map! { "outcome" => "healthy" });
        a.answer_turn("healthy");
    }
}

#[test]
fn no_turn_begins_outside_the_window_and_a_job_keeps_its_own_across_a_restart() {
    let hour = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() / 3600;
    let window =
        |from: u64, to: u64| format!("{:02}:00-{:02}:00", (hour + from) % 24, (hour + to) % 24);
    let site = Site::new(&settings(&format!("window: '{}'", window(3, 4))));
    let mut master = site.start();
    let [mut a, _b] = owing(&site, &master, ["a", "b"]);
    assert!(verdict(&site, "app")["reason"].as_str().unwrap().contains("waits for its window"));
    a.has_no_job(&master);
    master.apply(&settings(&format!("window: '{}'", window(23, 2))));
    a.expect("saltern_service.turn");

    let closed = window(3, 4);
    let mut command =
        site.command(&["rollout", "run", "--window", &closed, "b", "cmd.run", "reboot"]);
    let _follower = saltern_tests::Daemon::start(&mut command, &site.path("run.out"));
    wait_until("the job", || site.read("run.out").contains("started by"));
    master.daemon.end(Signal::SIGKILL);
    let master = site.start();
    let _b = Scripted::join(&master, "b");
    wait_until("the window", || {
        status(&site, "run-1")["reason"].as_str().unwrap().contains("waits for its window")
    });
    site.saltern(&["member", "leave", "--force", "b"]).ok();
    assert_eq!(status(&site, "run-1")["state"], "running");
    site.saltern(&["rollout", "list"]).ok().says("cmd.run reboot, started by ");
}
