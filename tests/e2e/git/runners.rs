//! Stock `salt-run` and the plug-in host see the commits that minions see.

use std::fs;

use indoc::{formatdoc, indoc};
use saltern_common::{Map, map};
use saltern_tests::{Events, Repository, Site, Stock, on_both_series, run, wait_until};
use serde_json::{Value as Json, json};

use super::fetch;

on_both_series!(
    runners_and_minions_see_one_commit_whoever_fetches,
    check_says_when_salt_cannot_read_git
);

const REMOTES: &str = "
fileserver_backend: [gitfs, roots]
gitfs_remotes: ['file://$ROOT/states-repo']
ext_pillar: [{git: ['master file://$ROOT/pillar-repo']}]
";

/// Returns the data of the next update event of this backend, without its time.
fn next_update(events: &Events, backend: &str) -> Json {
    let mut data = events.next(&format!("salt/fileserver/{backend}/update")).data;
    data.take("_stamp");
    data.to_json()
}

fn push_states(repository: &Repository<'_>, word: &str) {
    let orchestration = format!("orchestrated-{word}: test.nop");
    repository.commit("master", &[("word", word), (word, ""), ("orch.sls", &orchestration)]);
}

fn runners_and_minions_see_one_commit_whoever_fetches(stock: Stock) {
    // Between them, the two series cover Salt's three providers.
    let providers = match stock.series {
        3006 => "gitfs_provider: pygit2\ngit_pillar_provider: gitpython",
        _ => "gitfs_provider: gitcli\ngit_pillar_provider: pygit2",
    };
    let site = stock.plugin_site(&formatdoc! {"
        {REMOTES}{providers}
        reactor: [{{go: ['salt://react.sls']}}]
        fileserver_events: true
        gitfs_update_interval: 3600
        git_pillar_update_interval: 3600
        roots_update_interval: 3600"});
    let files = [
        ("_pillar/own.py", "def ext_pillar(minion, pillar):\n    return {}"),
        ("react.sls", "x: {runner.state.orchestrate: [args: [mods: orch]]}"),
    ];
    let states = Repository::new(&site, "states-repo", &files);
    push_states(&states, "one");
    let top = ("top.sls", "base: {'*': [word]}");
    let pillar = Repository::new(&site, "pillar-repo", &[top, ("word.sls", "word: one")]);
    site.write("pillar/top.sls", "base: {'py*': [code]}");
    let code = indoc! {"
        #!py
        def run():
            return {'file': __salt__['cp.get_file_str']('salt://word')}"};
    site.write("pillar/code.sls", code);
    site.write("states/kept", "");
    site.write("cache/gitfs/old-remote/_/HEAD", "");
    let salt_run = |arguments: &[&str]| {
        stock.run(&site, "salt-run", &[&["--out=json"], arguments].concat()).ok()
    };

    // On a fresh site, runners see the first commit.
    let master = site.start();
    let mut minion = master.minion("web1");
    assert_eq!(salt_run(&["saltutil.sync_pillar"]).json(), json!(["pillar.own"]));
    assert_eq!(salt_run(&["pillar.show_pillar", "web1"]).json(), json!({ "word": "one" }));
    assert_eq!(master.status().python.host, None, "no Python stays for this");
    wait_until("an old copy to go", || !site.path("cache/gitfs/old-remote").exists());

    // They see what `saltern git update` fetches.
    let events = master.events();
    push_states(&states, "two");
    states.git(&["branch", "dev"]);
    pillar.commit("master", &[("word.sls", "word: two")]);
    site.saltern(&["git", "update"]).ok();
    let ours = next_update(&events, "gitfs");
    salt_run(&["fileserver.file_list"]).says("\"two\"");
    salt_run(&["state.orchestrate", "orch", "saltenv=dev"]).says("orchestrated-two");
    assert_eq!(salt_run(&["pillar.show_pillar", "web1"]).json(), json!({ "word": "two" }));

    // Minions see what Salt's runners fetch, even in a request made straight afterwards.
    push_states(&states, "three");
    site.write("states/new", "");
    salt_run(&["fileserver.update"]);
    assert_eq!(fetch(&mut minion, "word"), "three");
    assert_eq!(ours, next_update(&events, "gitfs"));
    let files = json!({ "added": [site.path("states/new")], "changed": [], "removed": [] });
    let since_our_look = json!({ "backend": "roots", "changed": true, "files": files });
    assert_eq!(next_update(&events, "roots"), since_our_look);
    pillar.commit("master", &[("word.sls", "word: three")]);
    salt_run(&["git_pillar.update"]);
    assert_eq!(minion.pillar(Map::new()).to_json(), json!({ "word": "three" }));

    // `fileserver.clear_cache` does this.
    fs::remove_dir_all(site.path("cache/gitfs")).unwrap();
    wait_until("a new copy", || {
        let copies = saltern_store::git::SaltCache::new(&site.path("cache"), "gitfs");
        let names = saltern_store::disk::list(&site.path("cache/gitfs")).unwrap();
        names.iter().any(|name| copies.copies(name).is_ok_and(|copies| !copies.is_empty()))
    });
    push_states(&states, "four");
    site.saltern(&["git", "update"]).ok();
    let by_python = master.minion("py1").pillar(Map::new()).to_json();
    assert_eq!(by_python, json!({ "file": "four", "word": "three" }));
    let events = master.events();
    minion.fire("go", map! {});
    let returned = events.next("salt/run/*/ret").data.to_json().to_string();
    assert!(returned.contains("orchestrated-four"), "{returned}");
}

fn check_says_when_salt_cannot_read_git(stock: Stock) {
    let site = stock.plugin_site(REMOTES);
    for name in ["states-repo", "pillar-repo"] {
        Repository::new(&site, name, &[]);
    }
    let report = site.json(&["check"]).to_string();
    assert!(!report.contains("cannot read git"), "{report}");
    assert!(!site.path("cache").exists());

    // These modules hide both of Salt's git libraries. One also notes who may enter the
    // directory of Salt's copies.
    let note_mode = "import os, sys\n\
        open('$ROOT/mode', 'w').write(oct(os.stat(os.path.dirname(sys.argv[0]) + '/..').st_mode))";
    site.write("hidden/git.py", &format!("{note_mode}\nraise ImportError"));
    site.write("hidden/pygit2.py", "raise ImportError");
    let oracle = saltern_tests::repository().join("tests/oracle");
    let path = std::env::join_paths([site.path("hidden"), oracle]).unwrap();
    site.configure(&REMOTES.replace("'file://$ROOT/states-repo'", "'file://u:s3cret@$ROOT/a b'"));
    // `GIT_DIR` is set as it would be in a git hook.
    let hooked = site.path("pillar-repo/.git");
    let before = site.read("pillar-repo/.git/config");
    let checked = run(site.command(&["check"]).env("PYTHONPATH", path).env("GIT_DIR", hooked));
    assert_eq!(site.read("pillar-repo/.git/config"), before);
    assert_eq!(site.read("mode"), "0o40700");
    let checked = checked
        .says(
            "`gitfs_remotes`: minions are served, \
             but `salt-run` and orchestrations cannot read git",
        )
        .says("`ext_pillar`: minions are served")
        .says("for no URL")
        .says("salt-pip install pygit2");
    assert!(!format!("{}{}", checked.out, checked.err).contains("s3cret"));
}

#[test]
fn every_copy_is_filled_and_one_that_cannot_be_is_reported() {
    let site = Site::new("ext_pillar: [git: [{'__env__ file://$ROOT/repo': [name: own]}]]");
    site.lend(&["git"]);
    let repository = Repository::new(&site, "repo", &[]);
    repository.git(&["branch", "gone"]);
    // Salt makes a copy for each branch that a runner has asked for.
    let copies =
        ["master", "topic/one"].map(|branch| site.path("cache/git_pillar/own").join(branch));
    for copy in &copies {
        repository.git(&["init", copy.to_str().unwrap()]);
    }
    let _master = site.start();
    let branches = |copy: &std::path::Path| {
        let mut git = std::process::Command::new("git");
        run(git.current_dir(copy).args(["for-each-ref", "--format=%(refname:lstrip=3)"])).ok().out
    };
    assert_eq!(copies.each_ref().map(|copy| branches(copy)), ["gone\nmaster\n"; 2]);

    let lock = copies[0].join(".git/refs/remotes/origin/master.lock");
    fs::write(&lock, "").unwrap();
    repository.git(&["branch", "--move", "gone", "new"]);
    repository.commit("master", &[]);
    site.saltern(&["git", "update"]).exits(1).says("runners see an old commit");
    assert_eq!(branches(&copies[1]), "master\nnew\n");
    fs::remove_file(lock).unwrap();
    site.saltern(&["git", "update"]).ok();
}

#[test]
fn updates_are_announced_with_fileserver_events() {
    let settings = indoc! {"
        fileserver_backend: [gitfs, roots]
        gitfs_remotes: ['file://$ROOT/repo']
        gitfs_update_interval: 1
        roots_update_interval: 1
        file_ignore_glob: ['*.swp']
    "};
    let site = Site::new(settings);
    site.lend(&["git"]);
    let repository = Repository::new(&site, "repo", &[("a", "one")]);
    for name in ["edited", "removed", "left.swp"] {
        site.write(&format!("states/{name}"), "");
    }
    let master = site.start();
    let events = master.events();
    site.saltern(&["git", "update"]).ok();
    assert!(!events.tags_until_now().iter().any(|tag| tag.starts_with("salt/fileserver")));

    master.apply(&format!("{settings}fileserver_events: true"));
    let next_change = |backend| {
        std::iter::repeat_with(|| next_update(&events, backend))
            .find(|data| data["changed"] == true)
    };
    let roots = |kind: &str, names: &[&str]| {
        let mut files = json!({ "added": [], "changed": [], "removed": [] });
        files[kind] = names.iter().map(|name| json!(site.path("states").join(name))).collect();
        Some(json!({ "backend": "roots", "changed": true, "files": files }))
    };
    assert_eq!(next_change("roots"), roots("added", &["edited", "removed"]));
    let edited = fs::File::open(site.path("states/edited")).unwrap();
    edited.set_modified(std::time::UNIX_EPOCH).unwrap();
    assert_eq!(next_change("roots"), roots("changed", &["edited"]));
    fs::remove_file(site.path("states/removed")).unwrap();
    assert_eq!(next_change("roots"), roots("removed", &["removed"]));

    assert_eq!(next_update(&events, "gitfs"), json!({ "backend": "gitfs", "changed": false }));
    repository.commit("master", &[("a", "two")]);
    assert_eq!(next_change("gitfs"), Some(json!({ "backend": "gitfs", "changed": true })));
}
