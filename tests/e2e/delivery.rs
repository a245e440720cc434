//! Which connections a job goes down, and when.

use nix::sys::signal::Signal;
use saltern::client::minion::Subscription;
use saltern_tests::{Master, Site, block_on};

/// Returns the first argument of each job that has come. A ping marks the end of them.
fn received(master: &Master<'_>, jobs: &mut Subscription) -> Vec<String> {
    let end = master.ping("*").jid;
    let all = std::iter::repeat_with(|| block_on(jobs.next_job()).unwrap())
        .take_while(|job| job.text("jid") != Some(&end));
    all.filter_map(|job| Some(job.field("arg").as_list()?.first()?.as_str()?.into())).collect()
}

fn next_argument(jobs: &mut Subscription) -> String {
    let job = block_on(jobs.next_job()).unwrap();
    saltern_common::python::str(&job.field("arg").as_list().unwrap()[0])
}

#[test]
fn a_job_goes_only_down_the_connections_that_it_may_concern() {
    let site = Site::new("");
    let master = site.start();
    let (_web, mut web) = master.member("web1");
    let (_db, mut db) = master.member("db1");
    let mut unidentified = master.minion("other").subscribe("");
    master.minion("web1").pillar(saltern_common::map! { "os" => "Debian" });
    for (kind, target) in
        [("glob", "web*"), ("grain", "os:Debian"), ("compound", "web* and G@os:Debian")]
    {
        master.publish(kind, target, "test.echo", vec![kind.into()]);
    }
    assert_eq!(received(&master, &mut web), ["glob", "grain", "compound"]);
    assert_eq!(received(&master, &mut db), ["grain"], "its grains may have changed");
    assert_eq!(received(&master, &mut unidentified), ["glob", "grain", "compound"]);
}

#[test]
fn a_job_between_a_sign_in_and_its_subscription_arrives_once() {
    let site = Site::new("");
    let master = site.start();
    let mut web = master.minion("web1");
    master.publish("glob", "*", "test.echo", vec!["before".into()]);
    let mut jobs = web.subscribe("");
    web.answer_probe(&mut jobs);
    assert_eq!(next_argument(&mut jobs), "before");
    assert_eq!(received(&master, &mut jobs), [""; 0]);
}

#[test]
fn a_queued_job_outlives_a_crash_and_is_never_sent_twice() {
    let site = Site::new("");
    let mut master = site.start();
    let events = master.events();
    master.minion("web1");
    site.saltern(&["run", "--queue", "0.1", "web1", "test.echo", "expires"]).ok();
    assert_eq!(
        events.next("saltern/job/*/expired").data.field("minions").to_json(),
        serde_json::json!(["web1"])
    );
    site.saltern(&["run", "--queue", "10m", "web1", "test.echo", "held"])
        .ok()
        .says("web1: never seen; queued");
    master.daemon.end(Signal::SIGKILL);

    let mut master = site.start();
    assert_eq!(next_argument(&mut master.member("web1").1), "held");
    master.daemon.end(Signal::SIGKILL);
    let master = site.start();
    let (_web, mut jobs) = master.member("web1");
    master.publish("glob", "*", "test.echo", vec!["fresh".into()]);
    assert_eq!(received(&master, &mut jobs), ["fresh"]);
}

#[test]
fn run_says_why_each_minion_is_silent() {
    let site = Site::new("timeout: 0.1\ngather_job_timeout: 0.1");
    let master = site.start();
    let _mute = master.member("mute");
    drop(master.member("dead"));
    site.write("pki/minions/new", "");
    master.wait_for_presence("dead", "failed");
    let ran = site.saltern(&["run", "*", "test.ping"]).exits(1);
    ran.says("mute: no answer, though it was sent")
        .says("dead: failed; never sent")
        .says("new: never seen; never sent");
}
