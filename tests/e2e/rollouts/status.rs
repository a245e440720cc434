//! A status is about the files as they are when it is asked for.

use std::thread;

use indoc::indoc;
use saltern_common::crypto::HashType;
use saltern_common::map;
use saltern_tests::{Repository, Site, has};

use super::scripted::{Scripted, status, verdict};

fn settings(command: &str) -> String {
    format!(
        "saltern: {{services: {{app: {{target: 'web*', command: {command}, \
         templates: [{{source: 'salt://app.j2', destination: /app}}]}}}}}}\n"
    )
}

#[test]
fn no_edit_is_answered_with_the_verdict_on_the_files_before_it() {
    let site = Site::new(&settings("start"));
    site.write("states/app.j2", "one");
    site.write("states/included", "one");
    site.write("states/tree/a", "one");
    let master = site.start();
    let watch = || site.saltern(&["rollout", "status", "app", "--watch"]);
    watch().exits(1).says("its target matches no accepted minion");

    let mut member = Scripted::join(&master, "web1");
    let check = member.expect("saltern_service.check");
    let digest = |text: &str| HashType::Sha256.hex(text.as_bytes()).unwrap();
    let sources = map! {
        "salt://included?saltenv=base" => digest("one"),
        "salt://tree/?saltenv=base" => digest("tree/a"),
    };
    member.answer(&check, map! { "outcome" => "current", "revision" => "1", "sources" => sources });
    let edits: [(&str, &dyn Fn()); 4] = [
        ("an included file", &|| site.write("states/included", "two")),
        ("a new file in a listed directory", &|| site.write("states/tree/b", "two")),
        ("pillar", &|| site.write("pillar/a.sls", "a: 2")),
        ("a reload", &|| master.apply(&settings("restart"))),
    ];
    for (what, edit) in edits {
        assert_eq!(verdict(&site, "app")["state"], "done");
        edit();
        assert_eq!(status(&site, "app")["state"], "checking", "after {what}");
        member.answer_check("current", "1");
    }

    let mut roll_out = |revision: &str, outcome: &str| {
        site.write("states/app.j2", revision);
        thread::scope(|scope| {
            let watched = scope.spawn(watch);
            member.answer_check("owed", revision);
            member.answer_turn(outcome);
            watched.join().unwrap()
        })
    };
    assert_eq!(verdict(&site, "app")["state"], "done");
    roll_out("2", "failed").exits(1).says("web1: so it says");
    roll_out("3", "healthy").ok();
    roll_out("4", "failed").exits(1);
    site.saltern(&["rollout", "abort", "app"]).ok().says("aborted");
    roll_out("5", "healthy").ok();

    site.write("states/app.j2", "6");
    site.saltern(&["rollout", "abort", "app"]).ok().says("aborted");
    member.answer_check("owed", "6");
    assert_eq!(status(&site, "app")["state"], "aborted");
    member.has_no_job(&master);
}

#[test]
fn a_push_that_has_been_fetched_is_an_edit() {
    if !has(&["git"]) {
        return;
    }
    let remotes = indoc! {"
        fileserver_backend: [gitfs]
        gitfs_remotes: ['file://$ROOT/files']
        ext_pillar: [git: ['master file://$ROOT/data']]"};
    let site = Site::new(&(settings("start") + remotes));
    site.lend(&["git"]);
    let files = Repository::new(&site, "files", &[("app.j2", "one")]);
    let data = Repository::new(&site, "data", &[("top.sls", "base: {}")]);
    let master = site.start();
    let mut member = Scripted::join(&master, "web1");
    for repository in [files, data] {
        member.answer_check("current", "1");
        assert_eq!(verdict(&site, "app")["state"], "done");
        repository.commit("master", &[("app.j2", "two")]);
        site.saltern(&["git", "update"]).ok();
        assert_eq!(site.json(&["rollout", "list"])["rollouts"][0]["state"], "checking");
    }
}
