//! A branch or a mirror that is not there is named, and nothing else is.

use std::fs;

use saltern_common::Map;
use saltern_tests::{Repository, Site, wait_until};
use serde_json::{Value as Json, json};

use super::{REMOTE, fetch};

/// Returns the refs that the command reports as missing, for each remote.
fn missing_refs(site: &Site, command: &[&str]) -> Json {
    let answer = site.json(command);
    let remotes = answer["remotes"].as_array().unwrap();
    remotes.iter().map(|remote| remote["missing_refs"].clone()).collect()
}

#[test]
fn a_pillar_branch_that_goes_is_named_everywhere_and_logged_once() {
    let site = Site::new("ext_pillar: [git: [{'live file://$ROOT/repo': [env: base]}]]");
    site.lend(&["git"]);
    let repository = Repository::new(&site, "repo", &[("top.sls", "base: {'*': [a]}")]);
    repository.commit("live", &[("a.sls", "a: 1")]);
    let master = site.start();
    let mut minion = master.minion("web1");
    assert_eq!(minion.pillar(Map::new()).to_json(), json!({ "a": 1 }));

    repository.git(&["branch", "--move", "live", "renamed"]);
    let complaint = site.expand("file://$ROOT/repo has no `live`, so it serves no pillar");
    site.saltern(&["check"]).ok().says(&complaint);
    site.saltern(&["git", "update"]).ok().says("it has no `live`");
    site.saltern(&["status"]).ok().says("it has no `live`");
    site.saltern(&["reload", "--dry-run"]).ok().says(&complaint);
    site.saltern(&["reload"]).ok().says(&complaint);
    assert_eq!(minion.pillar(Map::new()).to_json(), json!({}));
    assert_eq!(missing_refs(&site, &["git", "update"]), json!([["live"]]));
    master.wait_for_log(&complaint);
    assert_eq!(master.daemon.output().matches(&complaint).count(), 1);

    repository.git(&["branch", "live"]);
    assert_eq!(missing_refs(&site, &["git", "update"]), json!([null]));
}

#[test]
fn a_gitfs_branch_is_missed_only_if_it_was_chosen_or_was_there() {
    let settings = |options: &str, more: &str| {
        let remote = format!("{{'file://$ROOT/repo': [{options}]}}");
        format!("fileserver_backend: [gitfs]\ngitfs_remotes: [{remote}]\n{more}")
    };
    let site = Site::new(&settings("", ""));
    site.lend(&["git"]);
    let repository = Repository::new(&site, "repo", &[("a", "one")]);
    repository.git(&["branch", "--move", "master", "dev"]);
    repository.git(&["tag", "v1"]);
    let _master = site.start();
    let lacks = |options: &str, more: &str, expected: Option<&str>| {
        site.configure(&settings(options, more));
        for command in ["check", "reload"] {
            let warnings = site.json(&[command])["warnings"].to_string();
            let named =
                warnings.split("repo has no `").nth(1).and_then(|rest| rest.split('`').next());
            assert_eq!(named, expected, "{command} of {options} {more}: {warnings}");
        }
        assert_eq!(missing_refs(&site, &["status"]), json!([expected.map(|name| [name])]));
    };
    lacks("", "", None);
    lacks("", "gitfs_base: master", Some("master"));
    lacks("base: mian", "", Some("mian"));
    lacks("base: mian, fallback: dev", "", None);
    lacks("base: v1", "", None);
    lacks("saltenv: [prod: [ref: v2]]", "", Some("v2"));
    lacks("all_saltenvs: v3", "", Some("v3"));

    repository.git(&["branch", "master"]);
    site.saltern(&["git", "update"]).ok();
    repository.git(&["branch", "--move", "master", "main"]);
    site.saltern(&["git", "update"]).ok();
    lacks("", "", Some("master"));
    lacks("saltenv_blacklist: [base]", "", None);
}

#[test]
fn a_mirror_that_is_removed_is_fetched_again_or_shown_as_gone() {
    let site = Site::new(&format!("{REMOTE}gitfs_update_interval: 3600"));
    site.lend(&["git"]);
    Repository::new(&site, "repo", &[("a", "one")]);
    let master = site.start();
    let mut minion = master.minion("web1");
    assert_eq!(fetch(&mut minion, "a"), "one");
    let remote = || site.json(&["status"])["remotes"][0].take();
    let first = remote()["fetched"].take();

    fs::rename(site.path("cache/saltern"), site.path("aside")).unwrap();
    wait_until("a new mirror", || remote()["fetched"] != first);
    master.wait_for_log("is gone, so it is fetched again");
    assert_eq!(fetch(&mut minion, "a"), "one");

    fs::rename(site.path("repo"), site.path("away")).unwrap();
    fs::rename(site.path("cache/saltern"), site.path("aside-too")).unwrap();
    wait_until("a failed fetch", || remote()["error"].is_string());
    site.saltern(&["status"]).ok().says("its mirror is gone, so nothing of it is served");
}

#[test]
fn check_fails_on_a_pillar_remote_whose_base_salt_would_refuse() {
    let remote =
        |branch| format!("ext_pillar: [git: ['{branch} file://$ROOT/repo': [base: master]]]");
    let site = Site::new(&remote("master"));
    site.lend(&["git"]);
    Repository::new(&site, "repo", &[("top.sls", "")]);
    site.saltern(&["check"]).exits(1).says("has a `base`, which needs the branch `__env__`");
    site.configure(&remote("__env__"));
    site.saltern(&["check"]).ok();
}
