//! Why a minion is silent, and what `health` makes of it.

use nix::sys::signal::Signal;
use saltern::client::minion::SignIn;
use saltern_common::map;
use saltern_tests::{FakeMinion, Site, identity, wait_until};
use serde_json::json;

#[test]
fn a_reinstalled_minion_is_explained_and_its_remedy_works() {
    let site = Site::new("");
    let mut master = site.start();
    master.minion("web").pillar(map! { "saltversion" => "3008.4" });
    let old = master.member("web");
    master.wait_for_presence("web", "alive");
    site.saltern(&["health"]).ok().says("ok");
    drop(old);
    master.wait_for_presence("web", "failed");
    site.saltern(&["members"]).ok().says("without announcing a leave").says("1 member: 1 failed");
    site.saltern(&["health"]).exits(1).says("members have failed: web");
    site.saltern(&["status"]).ok().says("members have failed: web");

    let mut reinstalled = FakeMinion::connect(site.request_address(), "web", 1);
    assert_ne!(reinstalled.sign_in(), SignIn::Accepted);
    site.json(&["members"]);
    master.daemon.end(Signal::SIGKILL);
    let _master = site.start();
    let shown = site.json(&["member", "show", "web"]);
    assert!(
        shown["remedy"].as_str().unwrap().contains("key accept --include-denied web"),
        "{shown}"
    );
    assert!(shown["address"].as_str().unwrap().starts_with("127."));
    assert_eq!(shown["salt_version"], "3008.4");
    let history = shown["history"].as_array().unwrap().iter().map(|change| &change["status"]);
    assert!(history.eq(["alive", "failed"]), "{shown}");

    site.saltern(&["key", "accept", "web"]).exits(1).says("--include-denied");
    site.saltern(&["key", "accept", "--include-denied", "web"]).ok();
    assert_eq!(FakeMinion::connect(site.request_address(), "web", 1).sign_in(), SignIn::Accepted);
    assert_eq!(site.json(&["members"])["totals"]["denied"], 0);
}

#[test]
fn each_other_cause_is_named_until_it_is_mended() {
    let site = Site::new("");
    site.write("pillar/top.sls", "base: {'*': [a]}");
    site.write("pillar/a.sls", "password: [s3cret");
    site.write("pki/minions/migrated", &identity(0).public_pem);
    site.write("cache/grains/migrated.p", "");
    let master = site.start();
    let (mut web, _jobs) = master.member("web");
    web.pillar(map! { "os" => "Debian" });
    let mut stranger = FakeMinion::connect(site.request_address(), "new one", 1);
    stranger.sign_in();
    stranger.send(&map! { "enc" => "clear", "load" => map! { "cmd" => "_auth", "id" => "old" } });

    let listed = site.saltern(&["members"]).ok();
    assert!(!listed.out.contains("s3cret"), "{}", listed.out);
    listed
        .says("web: its pillar fails: Rendering SLS 'a' failed")
        .says("`saltern key accept 'new one'`")
        .says("old: it speaks a protocol that is too old")
        .says("migrated: it has yet to connect since saltern took over")
        .says("2 members: 1 alive, 1 none, 1 pending key");
    site.saltern(&["run", "migrated", "test.ping"]).exits(1).says("yet to connect since");
    assert_eq!(site.json(&["member", "show", "new one"])["key"], "pending");
    site.write("pki/minions_pre/old", &saltern_tests::identity(0).public_pem);
    site.saltern(&["member", "show", "old"]).says("its key is pending");
    site.saltern(&["member", "show", "nobody"]).exits(1).says("no minion has offered a key");
    site.saltern(&["health"]).exits(1).says("the pillar of web fails");

    site.write("pillar/a.sls", "a: 1");
    web.pillar(map! { "os" => "Debian" });
    assert_eq!(site.json(&["health"])["problems"], json!([]));
    site.write("etc/master.d/broken.conf", "reactor: [");
    site.saltern(&["reload"]).exits(1);
    site.saltern(&["health"]).exits(1).says("the last reload was rejected");
    site.write("etc/master.d/broken.conf", "");
    wait_until("health", || site.saltern(&["health"]).code == 0);
}
