//! Minions' keys, and the publish key.

use std::io::Write;
use std::time::SystemTime;

use nix::sys::signal::Signal;
use saltern::client::minion::SignIn;
use saltern_common::map;
use saltern_tests::{Master, block_on, wait_until};
use saltern_tests::{PATIENCE, identity};

use super::{accept, connect, plain, wait_for_key};

fn publish_key(master: &Master<'_>, id: &str) -> String {
    let mut minion = connect(master, id);
    assert_eq!(minion.sign_in(), SignIn::Accepted);
    minion.0.session().unwrap().publish_key.key_string().expose().into()
}

#[test]
fn a_key_counts_on_all_masters_and_one_that_was_away_never_brings_it_back() {
    let Some(cluster) = plain(3) else { return };
    let [m0, m1, mut m2] = cluster.start_all();
    let all = [0, 1, 2];
    accept(&cluster, &all, "stays");
    assert_eq!(connect(&m0, "web").sign_in(), SignIn::Pending);
    wait_for_key(&cluster, &all, "web", Some("minions_pre"));
    cluster.sites[1].saltern(&["key", "accept", "--yes", "web"]).ok();
    wait_for_key(&cluster, &all, "web", Some("minions"));
    let mut web = connect(&m2, "web");
    assert_eq!(web.sign_in(), SignIn::Accepted);
    web.pillar(map! { "role" => "front" });
    assert!(cluster.sites[0].path("cache/grains/web.p").exists());

    let before = publish_key(&m0, "stays");
    m2.daemon.end(Signal::SIGKILL);
    let events = m1.events();
    cluster.sites[1].saltern(&["key", "delete", "--yes", "web"]).ok();
    wait_for_key(&cluster, &[0, 1], "web", None);
    events.next("key");
    wait_until("m1 to rotate", || publish_key(&m1, "stays") != before);
    let after = publish_key(&m1, "stays");
    wait_until("m0 to rotate", || publish_key(&m0, "stays") == after);

    // It has the news before it serves, and its own copy asks for no second rotation.
    let m2 = cluster.start(2);
    assert!(!cluster.sites[2].path("pki/minions/web").exists());
    assert_eq!(publish_key(&m2, "stays"), after);
    cluster.settle(&all);
    wait_for_key(&cluster, &all, "web", None);
    assert!(cluster.sites.iter().all(|site| !site.path("cache/grains/web.p").exists()));
    assert_eq!(cluster.etcdctl(&["get", "/saltern/v1/rotation"]).ok().out, "");
    assert!(!events.tags_until_now().contains(&"key".into()));
}

#[test]
fn a_directory_of_keys_that_is_replaced_is_filled_again_and_deletes_nothing() {
    let Some(cluster) = plain(2) else { return };
    let [m0, _m1] = cluster.start_all();
    accept(&cluster, &[0, 1], "web");
    let mut minion = m0.minion("web");
    let site = &cluster.sites[1];
    std::fs::rename(site.path("pki/minions"), site.path("pki/old")).unwrap();
    wait_until("the complaint", || cluster.status(1)["problems"].to_string().contains("is gone"));
    std::fs::create_dir(site.path("pki/minions")).unwrap();
    wait_for_key(&cluster, &[0, 1], "web", Some("minions"));
    assert!(block_on(minion.0.request("_file_envs", map! {})).is_ok());
}

#[test]
fn a_draft_of_salt_key_is_no_key_and_a_ticket_is_used_up_on_all_masters() {
    let Some(cluster) = plain(2) else { return };
    let _masters: [_; 2] = cluster.start_all();
    let [first, second] = &cluster.sites[..] else { unreachable!() };
    second.write("pki/minions_autosign/web", "");
    // The draft's time lies ahead, so that it stays fresh however slow this test is.
    let mut draft = tempfile::NamedTempFile::new_in(first.path("pki")).unwrap();
    draft.write_all(identity(0).public_pem.as_bytes()).unwrap();
    draft.as_file().set_modified(SystemTime::now() + PATIENCE).unwrap();
    draft.persist(first.path("pki/minions/tmp0a_b1c2d")).unwrap();
    accept(&cluster, &[0, 1], "web");
    let names = cluster.etcdctl(&["get", "--prefix", "--keys-only", "/saltern/v1/keys/"]).ok().out;
    assert_eq!(names.trim(), "/saltern/v1/keys/web");
    assert!(!second.path("pki/minions_autosign/web").exists());
}
