//! Logins of `external_auth` have exactly their rights in Salt.

use saltern_common::{Value, map};
use saltern_tests::{Stock, has, identity, on_both_series, wait_until};
use serde_json::json;

use super::{Client, settings};

on_both_series!(a_login_may_do_what_salt_lets_it_and_no_more);

fn a_login_may_do_what_salt_lets_it_and_no_more(stock: Stock) {
    if !has(&["curl"]) {
        return;
    }
    let with_rights = |rights: &str| {
        format!(
            "{}auto_accept: true\nnetapi_enable_clients: [local, runner, wheel]\nexternal_auth: \
             {{own: {{{rights}}}}}",
            settings("")
        )
    };
    let rights = "ann: [{m1: [test.*]}, {'@wheel': [key.list_all, {key.accept: {kwargs: {match: \
        'web.*'}}}]}], bob: ['@jobs']";
    let site = crate::logins::site(stock, &with_rights(rights));
    let master = site.start();
    let _swarm = master.swarm(2, None);
    let stranger = Client::stranger(&site);
    let log_in = |name: &str, password: &str| {
        stranger.post("/v1/login", json!({ "username": name, "password": password }))
    };
    log_in("ann", "guess").is(401);
    log_in("eve", "eve-hunter2").is(401);
    let [ann, bob] = ["ann", "bob"].map(|name| {
        stranger.bearing(log_in(name, &format!("{name}-hunter2")).ok()["token"].as_str().unwrap())
    });

    let run = |target: &str, function: &str, dry_run: bool| {
        ann.post("/v1/jobs", json!({ "target": target, "function": function, "dry_run": dry_run }))
    };
    for dry_run in [true, false] {
        run("m1", "cmd.run", dry_run).is(403);
        run("m*", "test.ping", dry_run).is(403);
    }
    let own = format!("/v1/jobs/{}", run("m1", "test.ping", false).ok()["jid"].as_str().unwrap());
    wait_until("the return", || ann.get(&own).body.contains(r#""return":true"#));
    assert_eq!(ann.get(&own).ok()["user"], "ann");
    let others = format!("/v1/jobs/{}", master.ping("m2").jid);
    for path in [&others, "/v1/jobs", "/v1/members", "/v1/status", "/v1/events"] {
        ann.get(path).is(403);
    }
    // Publishing under the jid of another's job does not make it one's own.
    let mut forged = map! { "eauth" => "own", "username" => "ann", "password" => "ann-hunter2" };
    forged.set("saltern", map! { "login" => "own:ann" });
    let load = map! {
        "cmd" => "publish",
        "jid" => others.rsplit('/').next(),
        "tgt" => "m1",
        "fun" => "test.ping",
        "arg" => Value::List(Vec::new()),
        "kwargs" => forged,
    };
    let reply =
        master.minion("spare").send(&map! { "enc" => "clear", "version" => 3, "load" => load });
    assert!(reply.field("load").field("jid").is_truthy());
    ann.get(&others).is(403);
    bob.get(&others).ok();
    bob.get("/v1/jobs").ok();
    bob.get("/v1/keys").is(403);

    for id in ["web1", "db1"] {
        site.write(&format!("pki/minions_pre/{id}"), &identity(0).public_pem);
    }
    assert_eq!(ann.get("/v1/keys?state=pending").ok()["total"], 2);
    ann.post("/v1/keys/db1/accept", json!({})).is(403);
    ann.post("/v1/keys/web1/delete", json!({})).is(403);
    ann.post("/v1/keys/web1/accept", json!({})).ok();
    ann.post("/v1/reload", json!({})).is(403);

    master.apply(&with_rights("bob: ['@jobs']"));
    assert_ne!(run("m1", "test.ping", false).status, 200);
    site.write("etc/master.d/clients.conf", "netapi_enable_clients: [local]");
    master.reload();
    bob.get("/v1/jobs").is(403);
    wait_until("the limit", || log_in("bob", "guess").status == 429);
    assert!(!site.saltern(&["audit"]).says("http.login").out.contains("hunter2"));
}
