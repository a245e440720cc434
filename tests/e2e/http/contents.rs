//! A viewer sees outcomes, and no contents.

use saltern_common::map;
use saltern_tests::{Site, has, wait_until};
use serde_json::json;

use super::{Client, settings};
use crate::rollouts::scripted::{Scripted, verdict};

/// No rule for masking knows this for a secret.
const SECRET: &str = "swordfish";

#[test]
fn what_an_operator_reads_of_returns_diffs_and_events_is_hidden_from_a_viewer() {
    if !has(&["curl"]) {
        return;
    }
    let site = Site::new(&settings(""));
    let master = site.start();
    let [viewer, operator] = ["viewer", "operator"].map(|role| Client::of_role(&site, role));
    let streams = [&viewer, &operator].map(|client| client.follow(&site, ""));
    let mut web = Scripted::join(&master, "web");
    let jid = master.publish("glob", "web", "cmd.run", vec![SECRET.into()]).jid;
    let job = web.expect("cmd.run");
    web.answer(&job, SECRET);
    master.minion("away");
    site.saltern(&["run", "--queue=1h", "away", "cmd.run", SECRET]).ok();
    site.write("pillar/top.sls", "base: {'*': [a]}");
    site.write("pillar/a.sls", &format!("{{{{ {SECRET}() }}}}"));
    web.minion.pillar(map! { "word" => SECRET });
    master.apply(&settings(&format!("services: {{app: {{target: web, command: {SECRET}}}}}")));
    web.answer_check("owed", "1");
    let turn = web.expect("saltern_service.turn");
    web.answer(&turn, map! { "outcome" => "failed", "reason" => SECRET });
    assert_eq!(verdict(&site, "app")["state"], "paused");

    web.minion.fire("last", map! { "id" => "web", "status" => SECRET });

    let job = format!("jobs/{jid}");
    for path in [
        "status",
        "health",
        "generations",
        "audit",
        "jobs",
        &job,
        "queue",
        "rollouts",
        "rollouts/app",
    ] {
        let path = format!("/v1/{path}");
        wait_until(&path, || operator.get(&path).body.contains(SECRET));
        assert!(!viewer.get(&path).ok().to_string().contains(SECRET), "{path}");
    }
    for path in ["/v1/members", "/v1/members/web", "/v1/rollouts/app/history"] {
        assert!(!viewer.get(path).ok().to_string().contains(SECRET), "{path}");
    }
    assert_eq!(viewer.get(&format!("/v1/{job}")).ok()["succeeded"], json!(["web"]));
    let by_grain = format!("/v1/members?kind=grain&target=word:{SECRET}");
    viewer.get(&by_grain).is(403);
    viewer.get("/v1/members?kind=nodegroup&target=G@word:s*").is(400);

    wait_until("the last event", || {
        streams.iter().all(|it| it.output().contains(r#""tag":"last""#))
    });
    assert_eq!(streams.each_ref().map(|it| it.output().contains(SECRET)), [false, true]);
    assert!(streams[0].output().contains(&format!("salt/job/{jid}/ret/web")));
}
