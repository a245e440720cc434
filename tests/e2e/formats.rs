//! What a release has stored opens, whole, in every later one. The samples are never edited.

use saltern_tests::{Site, block_on, identity, repository};
use serde_json::json;

fn sample(name: &str) -> Vec<u8> {
    std::fs::read(repository().join("tests/cases/formats").join(name)).unwrap()
}

#[test]
fn version_1_of_the_masters_files_opens() {
    let site = Site::new("publish_session: 0");
    let place = |name: &str, dir: &str| {
        site.write(
            &format!("cache/saltern/{dir}{name}"),
            str::from_utf8(&sample(&format!("1/{name}"))).unwrap(),
        )
    };
    ["keyring.json", "members.json", "rollouts.json"].into_iter().for_each(|name| place(name, ""));
    place("generation.json", "generations/1/");
    site.write("cache/saltern/generations/1/master", "timeout: 9");
    ["web1", "web2"]
        .iter()
        .for_each(|id| site.write(&format!("pki/minions/{id}"), &identity(0).public_pem));

    let master = site.start();
    assert!(master.status().set_aside.is_empty());
    assert_eq!(
        site.json(&["config", "history"])["generations"][0]["time"],
        "2026-12-25T11:19:59.897243771Z"
    );
    let members = site.json(&["members"])["members"].take();
    assert_eq!(
        (&members[0]["tags"], &members[1]["reason"]),
        (&json!({ "rack": "7" }), &json!("retired"))
    );
    site.saltern(&["rollout", "status", "run-1"]).says("overdue");
    let (minion, mut jobs) = master.member("web1");
    assert!(minion.0.session().unwrap().publish_key.key_string().expose().starts_with("AAAAAAAA"));
    assert!(
        std::iter::repeat_with(|| block_on(jobs.next_job()).unwrap())
            .any(|job| job.text("fun") == Some("test.ping"))
    );
}

#[test]
fn version_1_of_the_hand_over_opens_and_a_later_one_is_refused_by_name() {
    let mut packed = sample("1/hand-over");
    assert_eq!(saltern_master::upgrade::check_hand_over(&packed).unwrap(), 0);
    packed["saltern hand-over ".len()] = 200;
    assert!(
        saltern_master::upgrade::check_hand_over(&packed)
            .unwrap_err()
            .to_string()
            .contains("version 200")
    );
}
