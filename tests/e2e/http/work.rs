//! An admin's work through the API. Every answer is checked against the OpenAPI document.

use std::cell::RefCell;
use std::process::Command;

use saltern_common::map;
use saltern_tests::{Cluster, Master, Site, has, identity, repository, run, wait_until};
use serde_json::{Value as Json, json};

use super::{Client, PORT};
use crate::rollouts::scripted::{Scripted, verdict};

/// Keeps each exchange, for `tests/console/validate.js`.
struct Recorder {
    client: Client,
    exchanges: RefCell<Vec<Json>>,
}

impl Recorder {
    #[track_caller]
    fn ask(&self, status: u16, path: &str, body: Option<Json>) -> Json {
        let path = format!("/v1/{path}");
        let response = body
            .as_ref()
            .map_or_else(|| self.client.get(&path), |body| self.client.post(&path, body));
        let answer = response.is(status);
        self.exchanges
            .borrow_mut()
            .push(json!({ "path": path, "body": body, "status": status, "answer": answer }));
        answer
    }

    #[track_caller]
    fn get(&self, path: &str) -> Json {
        self.ask(200, path, None)
    }

    #[track_caller]
    fn post(&self, path: &str, body: Json) -> Json {
        self.ask(200, path, Some(body))
    }
}

#[test]
fn every_route_does_its_work_and_answers_as_the_document_says() {
    let Some(cluster) = Cluster::new(2, || Site::new("")).filter(|_| has(&["curl", "node"])) else {
        return;
    };
    cluster.configure(&format!(
        "nodegroups: {{all: '*'}}\nsaltern: {{http: {{listen: '$HOST:{PORT}'}}, availability: \
         {{all: {{min_alive: 1}}}}, services: {{app: {{target: '*', command: start, update: \
         {{canary: 1, auto_promote: false}}}}}}}}"
    ));
    let [master, _other] = cluster.start_all();
    let site = &cluster.sites[0];
    let api = Recorder { client: Client::of_role(site, "admin"), exchanges: RefCell::default() };
    let mut members = roll_out(&api, site, &master);
    handle_members(&api);
    handle_keys(&api, site);
    run_jobs(&api, &master, &mut members[0]);
    configure(&api, site);
    handle_masters(&api);
    api.post("login", json!({ "token": super::new_token(site, "other", "viewer") }));
    api.post("logout", json!({}));

    let document = Client::stranger(site).get("/v1/openapi.json").ok();
    site.write(
        "record.json",
        &json!({ "document": document, "exchanges": *api.exchanges.borrow() }).to_string(),
    );
    run(Command::new("node")
        .arg(repository().join("tests/console/validate.js"))
        .arg(site.path("record.json")))
    .ok();
}

fn roll_out(api: &Recorder, site: &Site, master: &Master<'_>) -> [Scripted; 2] {
    assert_eq!(api.post("rollouts/app/pause", json!({}))["state"], "paused");
    let mut members = ["a", "b"].map(|id| Scripted::join(master, id));
    let mut answer_checks = || {
        for member in &mut members {
            member.answer_check("owed", "1");
        }
    };
    answer_checks();
    wait_until("both to be owed", || api.get("rollouts/app")["counts"]["owed"] == 2);
    api.post("rollouts/app/resume", json!({}));
    answer_checks();
    members[0].answer_turn("healthy");
    assert_eq!(verdict(site, "app")["awaits_promotion"], true);
    api.post("rollouts/app/promote", json!({}));
    members[1].answer_turn("healthy");
    assert_eq!(verdict(site, "app")["state"], "done");
    assert_eq!(api.get("rollouts/app?offset=1")["members"][0]["id"], "b");
    assert_eq!(api.get("rollouts/app/history")["rollouts"][0]["healthy"], 2);
    api.post("rollouts/app/start", json!({}));
    for member in &mut members {
        member.answer_check("current", "1");
    }
    assert_eq!(api.get("rollouts")["rollouts"][0]["service"], "app");
    members
}

fn handle_members(api: &Recorder) {
    api.post("members/b/tags", json!({ "tags": { "rack": "7" } }));
    assert_eq!(api.get("members?tag=rack=7")["members"][0]["id"], "b");
    let page = api.get("members?limit=1&offset=1&status=alive");
    assert_eq!((&page["members"][0]["id"], &page["total"]), (&json!("b"), &json!(2)));
    assert_eq!(api.post("members/a/leave", json!({ "reason": "disk" }))["allowed"], true);
    assert_eq!(api.get("members/b/can-leave")["allowed"], false);
    assert_eq!(api.get("fleet")["nodegroups"]["all"]["leaving"], 1);
    assert_eq!(api.post("members/a/return", json!({}))["status"], "alive");
    assert_eq!(api.get("members/a")["key"], "accepted");
    assert_eq!(api.ask(404, "members/nobody", None)["kind"], "not_found");
}

fn handle_keys(api: &Recorder, site: &Site) {
    for id in ["new", "odd"] {
        site.write(&format!("pki/minions_pre/{id}"), &identity(0).public_pem);
    }
    let fingerprint = api.get("keys?state=pending&id=n*")["keys"][0]["fingerprint"].take();
    site.saltern(&["key", "list", "--finger"]).says(fingerprint.as_str().unwrap());
    api.ask(409, "keys/new/accept", Some(json!({ "fingerprint": "00:11" })));
    api.post("keys/new/accept", json!({ "fingerprint": fingerprint }));
    api.post("keys/odd/reject", json!({}));
    assert!(
        site.path("pki/minions/new").exists() && site.path("pki/minions_rejected/odd").exists()
    );
    api.post("keys/odd/delete", json!({}));
    api.ask(404, "keys/odd/delete", Some(json!({})));
    let entries = api.get("audit?action=key.reject")["entries"].take();
    assert_eq!(entries[0]["user"], "token (admin)");
}

fn run_jobs(api: &Recorder, master: &Master<'_>, member: &mut Scripted) {
    member.minion.pillar(map! { "os" => "Debian" });
    assert_eq!(api.get("members/a/grains")["grains"]["os"], "Debian");
    let mut job = json!({
        "target": "os:Debian",
        "kind": "grain",
        "function": "test.echo",
        "arguments": ["n=1"],
        "dry_run": true,
    });
    let preview = api.post("jobs", job.clone());
    assert_eq!((&preview["jid"], &preview["call"]), (&Json::Null, &json!("test.echo n=1")));
    api.ask(400, "jobs", Some(json!({ "target": "a", "function": "cmd.run ls" })));
    member.has_no_job(master);
    job["dry_run"] = false.into();
    let path = format!("jobs/{}", api.post("jobs", job)["jid"].as_str().unwrap());
    let sent = member.expect("test.echo");
    assert_eq!(sent.field("arg").to_json(), json!([{ "n": 1, "__kwarg__": true }]));
    member.answer(&sent, "hello");
    wait_until("the return", || api.get(&path)["returns"]["a"]["return"] == "hello");
    assert_eq!(api.get(&format!("{path}/folded"))["results"][0]["minions"], json!(["a"]));
    assert_eq!(api.get("jobs?function=test.echo")["jobs"][0]["user"], "token (admin)");

    let queued =
        api.post("jobs", json!({ "target": "new", "function": "test.ping", "queue_seconds": 60 }));
    assert_eq!(api.get("queue")["jobs"][0]["jid"], queued["jid"]);
    api.post(&format!("queue/{}/cancel", queued["jid"].as_str().unwrap()), json!({}));
    let rolling =
        api.post("rollouts", json!({ "selection": { "target": "b" }, "function": "test.ping" }));
    let name = rolling["service"].as_str().unwrap();
    assert_eq!(api.post(&format!("rollouts/{name}/abort"), json!({}))["state"], "aborted");
}

fn configure(api: &Recorder, site: &Site) {
    site.write("etc/master.d/more.conf", "timeout: [");
    assert_eq!(
        api.post("reload", json!({}))["errors"][0]["file"],
        site.expand("$ROOT/etc/master.d/more.conf")
    );
    assert_eq!(api.get("health")["ok"], false);
    site.write("etc/master.d/more.conf", "timeout: 9");
    assert_eq!(api.post("reload", json!({ "dry_run": true }))["result"], "valid");
    assert_eq!(api.post("cluster/reload", json!({}))["result"], "applied");
    assert_eq!(api.get("settings")["settings"]["timeout"], 9);
    api.post("rollback", json!({}));
    assert_eq!(api.get("status")["restored_from"], 1);
    assert_eq!(api.get("generations")["generations"][2]["user"], "token (admin)");
    api.post("git/update", json!({}));
    api.post("workers/restart", json!({}));
    assert_eq!(api.get("session")["role"], "admin");
}

fn handle_masters(api: &Recorder) {
    let leader = api.get("cluster")["leader"].take();
    assert_eq!(api.post("cluster/step-down", json!({}))["previous"], leader);
    assert_eq!(
        api.post("masters/m1/tags", json!({ "tags": { "site": "b" } }))["tags"]["site"],
        "b"
    );
    assert_eq!(api.get("masters/m1/can-leave")["allowed"], true);
    assert_eq!(api.post("masters/m1/leave", json!({}))["member"]["status"], "leaving");
    assert_eq!(api.post("masters/m1/return", json!({}))["status"], "alive");
}
