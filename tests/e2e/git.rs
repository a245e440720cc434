//! Remotes that come, change and go down while the master runs.

mod faults;
mod logins;
mod missing;
mod runners;

use std::fs;

use saltern_common::map;
use saltern_tests::{FakeMinion, Repository, Site, block_on, wait_until};

const REMOTE: &str = "fileserver_backend: [gitfs, roots]\ngitfs_remotes: ['file://$ROOT/repo']\n";

fn fetch(minion: &mut FakeMinion, path: &str) -> String {
    let chunk = minion.ask("_serve_file", map! { "saltenv" => "base", "path" => path, "loc" => 0 });
    String::from_utf8_lossy(chunk.field("data").as_bytes().unwrap()).into()
}

#[test]
fn a_new_remote_is_fetched_before_it_serves_and_one_that_is_down_serves_on() {
    let site = Site::new("");
    site.lend(&["git"]);
    let mut master = site.start();
    let mut minion = master.minion("web1");
    site.configure(REMOTE);
    site.saltern(&["reload"]).exits(1).says("`gitfs_remotes`: cannot fetch file://");

    let repository = Repository::new(&site, "repo", &[("a", "none")]);
    site.saltern(&["reload", "--dry-run"]).ok();
    repository.commit("master", &[("a", "one")]);
    master.apply(REMOTE);
    assert_eq!(fetch(&mut minion, "a"), "one");
    repository.commit("master", &[("a", "two")]);
    let mirror =
        fs::read_dir(site.path("cache/saltern/git")).unwrap().next().unwrap().unwrap().path();
    fs::write(mirror.join("repository/refs/remotes/origin/master.lock"), "").unwrap();
    site.saltern(&["git", "update"]).exits(1);
    site.saltern(&["git", "update"]).ok();
    assert_eq!(fetch(&mut minion, "a"), "two");
    master.apply(&format!("{REMOTE}gitfs_update_interval: 1"));
    repository.commit("master", &[("a", "three")]);
    wait_until("the next fetch", || fetch(&mut minion, "a") == "three");

    fs::rename(site.path("repo"), site.path("away")).unwrap();
    site.saltern(&["git", "update"]).exits(1);
    site.saltern(&["status"]).ok().says("down, and its last good content is served");
    master.daemon.end(nix::sys::signal::Signal::SIGTERM);
    assert_eq!(fetch(&mut site.start().minion("web1"), "a"), "three");
}

#[test]
fn a_branch_is_a_pillar_environment_as_soon_as_it_is_pushed() {
    let remote = "{'__env__ file://$ROOT/repo': [fallback: master]}";
    let site =
        Site::new(&format!("ext_pillar: [git: [{remote}]]\ngit_pillar_update_interval: 3600"));
    site.lend(&["git"]);
    let files = [("top.sls", "'{{ saltenv }}': {'*': [a]}"), ("a.sls", "from: master")];
    let repository = Repository::new(&site, "repo", &files);
    let master = site.start();
    let mut minion = master.minion("web1");
    repository.commit("topic", &[("a.sls", "from: topic")]);
    let request = map! { "grains" => map! {}, "ver" => "2", "pillarenv" => "topic" };
    let pillar = block_on(minion.0.request("_pillar", request)).unwrap();
    assert_eq!(pillar.field("from").as_str(), Some("topic"));
}

#[test]
fn whoever_can_push_cannot_read_the_masters_files() {
    let site = Site::new(REMOTE);
    site.lend(&["git"]);
    let repository = Repository::new(&site, "repo", &[("a", "one")]);
    std::os::unix::fs::symlink(site.path("pki/master.pem"), site.path("repo/key")).unwrap();
    std::os::unix::fs::symlink(site.path("pki"), site.path("repo/pki")).unwrap();
    std::os::unix::fs::symlink("a", site.path("repo/inner")).unwrap();
    repository.commit("master", &[]);
    let master = site.start();
    let mut minion = master.minion("web1");
    assert_eq!(
        ["key", "pki/master.pem", "inner"].map(|path| fetch(&mut minion, path)),
        ["", "", "one"]
    );
}
