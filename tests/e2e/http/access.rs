//! Who is let in, and who is not.

use nix::sys::signal::Signal;
use saltern_tests::{Cluster, Site, has, repository, wait_until};
use serde_json::json;

use super::{Client, PORT, new_token, settings};

/// This is written by hand, so that no change to a route's role goes unnoticed.
fn role_of(method: &str, path: &str) -> usize {
    let last = path.rsplit('/').next().unwrap();
    match (method, last) {
        ("get", "grains" | "folded" | "settings") => 1,
        ("get", _) | (_, "logout") => 0,
        (_, "leave" | "return" | "tags" | "step-down") => 1,
        (_, "start" | "pause" | "resume" | "promote" | "abort") => 1,
        _ => 2,
    }
}

#[test]
fn every_route_refuses_strangers_and_each_role_below_its_own() {
    if !has(&["curl"]) {
        return;
    }
    let site = Site::new(&settings(""));
    let _master = site.start();
    let roles = ["viewer", "operator", "admin"];
    let clients = roles.map(|role| Client::of_role(&site, role).with(&["--max-time", "1"]));
    let stranger = Client::stranger(&site);
    let document = stranger.get("/v1/openapi.json").ok();
    let mut refusals = 0;
    for (path, operations) in document["paths"].as_object().unwrap() {
        for (method, operation) in
            operations.as_object().unwrap().iter().filter(|_| path != "/v1/login")
        {
            let needed = role_of(method, path);
            assert_eq!(operation["x-role"], roles[needed], "{method} {path}");
            // Whoever is let in gets no further than the unknown argument.
            let status = |client: &Client| match method.as_str() {
                "get" => client.get(&format!("{path}?unknown=1")).status,
                _ => client.post(path, json!({ "unknown": 1 })).status,
            };
            assert_eq!(status(&stranger), 401, "{method} {path}");
            for (rank, client) in clients.iter().enumerate() {
                assert_eq!(
                    status(client),
                    if rank < needed { 403 } else { 400 },
                    "{method} {path}"
                );
            }
            refusals += needed;
        }
    }
    let logged = site.json(&["audit", "--refused"]);
    assert_eq!(logged["entries"].as_array().unwrap().len(), refusals);
    assert!(refusals > 30);
}

#[test]
fn a_token_is_kept_hashed_and_ends_with_its_sessions_and_streams() {
    if !has(&["curl"]) {
        return;
    }
    let site = Site::new(&settings(""));
    let mut master = site.start();
    let stranger = Client::stranger(&site);
    let token = new_token(&site, "ann", "viewer");
    site.saltern(&["token", "create", "ann", "--role", "admin"]).exits(1).says("revoke it first");
    let brief = site.json(&["token", "create", "brief", "--role", "admin", "--expires", "1s"]);
    let brief = stranger.bearing(brief["token"].as_str().unwrap());
    wait_until("it to expire", || brief.get("/v1/status").status == 401);

    master.daemon.end(Signal::SIGKILL);
    let master = site.start();
    let ann = stranger.bearing(&token);
    let session = stranger.post("/v1/login", json!({ "token": token })).ok();
    let session = stranger.bearing(session["token"].as_str().unwrap());
    assert_eq!(session.get("/v1/session").ok(), json!({ "user": "token (ann)", "role": "viewer" }));
    let written = [
        site.read("cache/saltern/tokens.json"),
        site.saltern(&["audit"]).out,
        master.daemon.output(),
    ];
    assert!(written[0].contains("ann") && !written.concat().contains(&token));

    let streams = [&ann, &session].map(|client| client.follow(&site, ""));
    site.saltern(&["token", "revoke", "ann"]).ok();
    assert_eq!([&ann, &session].map(|client| client.get("/v1/status").status), [401; 2]);
    for mut stream in streams {
        stream.wait();
    }
}

#[test]
fn a_cookie_changes_nothing_for_a_page_of_another_site() {
    if !has(&["curl"]) {
        return;
    }
    let site = Site::new(&settings(""));
    let _master = site.start();
    let jar = site.expand("$ROOT/jar");
    let browser = Client::stranger(&site).with(&["--cookie", &jar, "--cookie-jar", &jar]);
    let sign_in = json!({ "token": new_token(&site, "ann", "admin"), "cookie": true });
    browser.with(&["-H", "Origin: http://elsewhere"]).post("/v1/login", &sign_in).is(403);
    let signed_in = browser.post("/v1/login", &sign_in);
    assert!(
        signed_in.head.contains("httponly; samesite=strict")
            && !signed_in.body.contains("saltern_")
    );
    assert!(browser.get("/").head.contains("content-security-policy: default-src 'none'"));

    let console = browser.with(&["-H", "X-Saltern-Console: 1"]);
    browser.post("/v1/reload", json!({})).is(403);
    for foreign in ["Origin: http://elsewhere", "Origin: null", "Sec-Fetch-Site: same-site"] {
        console.with(&["-H", foreign]).post("/v1/reload", json!({})).is(403);
    }
    console.post("/v1/reload", json!({})).ok();

    let kept = site.read("jar");
    console.post("/v1/logout", json!({})).ok();
    site.write("jar", &kept);
    browser.get("/v1/status").is(401);
}

#[test]
fn guesses_and_large_requests_are_limited_and_shut_out_no_token() {
    if !has(&["curl"]) {
        return;
    }
    let site = Site::new(&settings(""));
    let _master = site.start();
    let admin = Client::of_role(&site, "admin");
    let guess = || Client::stranger(&site).bearing("saltern_guess").get("/v1/status").status;
    assert_eq!([(); 10].map(|()| guess()), [401; 10]);
    wait_until("the limit", || guess() == 429);

    let large = "x".repeat(70_000);
    assert_eq!(admin.post("/v1/jobs", json!({ "target": large })).is(413)["kind"], "too_large");
    assert_eq!(admin.with(&["-H", &format!("X-Large: {large}")]).get("/v1/status").status / 100, 4);
    admin.post("/v1/reload?dry_run=true", json!({})).is(400);
    admin.get("/v1/reload").is(405);
    admin.get("/v1/nothing").is(404);

    let _streams = [(); 8].map(|()| admin.follow(&site, ""));
    admin.get("/v1/events").is(429);

    let many = vec![format!("{}/v1/session", admin.url); 1000];
    let flood = admin.with(&Vec::from_iter(many.iter().map(String::as_str)));
    wait_until("the rate's limit", || flood.get("/v1/session").body.contains("rate_limited"));
}

#[test]
fn tokens_hold_on_every_master_and_while_etcd_is_away() {
    let Some(cluster) = Cluster::new(2, || Site::new("")).filter(|_| has(&["curl"])) else {
        return;
    };
    cluster.configure(&format!("saltern: {{http: {{listen: '$HOST:{PORT}'}}}}"));
    let [_m0, mut m1] = cluster.start_all();
    let second = Client::stranger(&cluster.sites[1]);
    let [kept, revoked] = ["kept", "revoked"]
        .map(|name| second.bearing(&new_token(&cluster.sites[0], name, "operator")));
    wait_until("the tokens", || revoked.get("/v1/status").status == 200);
    kept.get("/v1/rollouts/none").is(404);
    let leader = kept.get("/v1/cluster").ok()["leader"].take();
    assert_eq!(kept.post("/v1/cluster/step-down", json!({})).ok()["previous"], leader);
    kept.get("/v1/rollouts/none").is(404);
    kept.post("/v1/masters/m0/leave", json!({ "permanent": true })).is(403);

    cluster.sites[0].saltern(&["token", "revoke", "revoked"]).ok();
    wait_until("the revocation", || {
        !cluster.sites[1].read("cache/saltern/tokens.json").contains("revoked")
    });
    revoked.get("/v1/status").is(401);
    cluster.kill_etcd(0);
    m1.daemon.end(Signal::SIGKILL);
    let _m1 = cluster.start(1);
    assert_eq!([kept, revoked].map(|client| client.get("/v1/status").status), [200, 401]);
}

#[test]
fn version_1_of_the_tokens_opens() {
    if !has(&["curl"]) {
        return;
    }
    let site = Site::new(&settings(""));
    let sample = std::fs::read_to_string(repository().join("tests/cases/formats/tokens/1.json"));
    site.write("cache/saltern/tokens.json", &sample.unwrap());
    let _master = site.start();
    let session = Client::stranger(&site).bearing("saltern_sample").get("/v1/session").ok();
    assert_eq!(session, json!({ "user": "token (ann)", "role": "operator" }));
}
