//! An operator gets the same answers from every master.

use nix::sys::signal::Signal;
use saltern_common::map;
use saltern_tests::{block_on, wait_until};
use serde_json::json;

use super::{accept, plain, roll_out};

#[test]
fn jobs_causes_the_audit_log_and_health_are_whole_on_a_follower() {
    let Some(cluster) = plain(2) else { return };
    let mut masters: [_; 2] = cluster.start_all();
    let leader = cluster.settle(&[0, 1]);
    let here = &cluster.sites[1 - leader];
    let there = &cluster.sites[leader];
    for id in ["web", "away"] {
        accept(&cluster, &[0, 1], id);
    }
    let (mut web, mut jobs) = masters[leader].member("web");
    let jid = masters[leader].publish("glob", "web", "state.apply", Vec::new()).jid;
    web.answer(&mut jobs, "no", 1);
    there.write("pillar/top.sls", "base: {'*': [missing]}");
    web.pillar(map! { "os" => "Debian" });
    wait_until("the pillar's failure", || {
        here.json(&["member", "show", "web"])["pillar_error"].is_string()
    });
    assert_eq!(here.json(&["jobs", "list", "--failed"])["jobs"][0]["failed"], json!(["web"]));
    let web_report = here.json(&["member", "show", "web"]);
    assert_eq!(
        json!([web_report["master"], web_report["last_highstate"]["jid"]]),
        json!([format!("m{leader}"), jid])
    );

    let name = roll_out(here, "web", &["test.ping"], 1);
    let mut turn = block_on(jobs.next_job()).unwrap();
    turn.set("return", map! { "outcome" => "failed", "reason" => "so it says" });
    web.ask("_return", turn);
    here.saltern(&["health"]).exits(1).says("the rollout run-1 has stopped");
    let user = here.json(&["audit", "--action=rollout.run"])["entries"][0]["user"].clone();
    assert_eq!(there.json(&["rollout", "history", &name])["rollouts"][0]["user"], user);

    let queued = there.json(&["run", "--async", "--queue=1h", "away", "test.ping"]);
    wait_until("the queued job", || {
        here.json(&["jobs", "queued"])["jobs"][0]["jid"] == queued["jid"]
    });
    here.saltern(&["jobs", "cancel", queued["jid"].as_str().unwrap()]).ok();
    wait_until("the cancellation", || there.json(&["jobs", "queued"])["jobs"] == json!([]));

    masters[1 - leader].daemon.end(Signal::SIGTERM);
    there.saltern(&["member", "tag", "web", "rack=7"]).ok();
    let _back = cluster.start(1 - leader);
    cluster.settle(&[0, 1]);
    for action in ["member.tag", "job.cancel"] {
        assert_eq!(
            here.json(&["audit", "--action", action])["entries"].as_array().unwrap().len(),
            1
        );
    }
}
