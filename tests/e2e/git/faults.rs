//! A root or a checkout that cannot be read for a while is not an empty one.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::process::Command;
use std::time::UNIX_EPOCH;

use saltern_common::{Map, Value, map};
use saltern_tests::{
    FakeMinion, Master, Repository, Site, Stock, binary, has, locate, on_both_series, run,
};
use serde_json::{Value as Json, json};

use super::fetch;

on_both_series!(a_minion_keeps_its_modules_while_their_root_is_away);

const NO_EXTENSION: &str = "saltern: {minion_extension: false}";

fn list(minion: &mut FakeMinion, saltenv: &str, prefix: &str) -> Json {
    minion.ask("_file_list", map! { "saltenv" => saltenv, "prefix" => prefix }).to_json()
}

/// Starts a master that permissions apply to, even if the tests run as root.
fn start_confined(site: &Site) -> Master<'_> {
    if !nix::unistd::geteuid().is_root() {
        return site.start();
    }
    let mut command = Command::new(locate("setpriv").unwrap());
    command.arg("--bounding-set=-dac_override,-dac_read_search").arg("--inh-caps=-all");
    command.arg(binary()).args(["master", "-c"]).arg(site.path("etc"));
    Master::spawn(site, command.env_clear().env("PATH", site.path("bin"))).ready()
}

fn while_unreadable<T>(dir: &Path, work: impl FnOnce() -> T) -> T {
    fs::set_permissions(dir, Permissions::from_mode(0o000)).unwrap();
    let result = work();
    fs::set_permissions(dir, Permissions::from_mode(0o755)).unwrap();
    result
}

fn a_minion_keeps_its_modules_while_their_root_is_away(stock: Stock) {
    let site = stock.site("auto_accept: true");
    site.write("states/_modules/own.py", "");
    site.write("web1/synced/modules/own.py", "");
    stock.configure_minion(&site, "web1", "extension_modules: $ROOT/web1/synced\n");
    let master = site.start();
    assert!(list(&mut master.minion("db1"), "base", "_modules/own").to_string().contains("own.py"));

    fs::rename(site.path("states"), site.path("away")).unwrap();
    let synced = stock.call(&site, "web1", &["saltutil.sync_modules", "base", "refresh=False"]);
    assert!(site.path("web1/synced/modules/own.py").exists(), "{synced}");
    master.wait_for_log("web1 gets no list of files");
}

#[test]
fn a_root_that_cannot_be_listed_is_not_empty() {
    if !has(&["setpriv"]) {
        return;
    }
    let roots = "file_roots: {base: [$ROOT/closed, $ROOT/srv/one, $ROOT/srv/two, $ROOT/never]}";
    let site = Site::new(&format!("{roots}\n{NO_EXTENSION}"));
    for path in ["closed/a", "srv/one/a", "srv/one/_modules/m.py", "srv/one/app/sub/b", "srv/two/a"]
    {
        site.write(path, path);
    }
    let hash = |minion: &mut FakeMinion| {
        minion.ask("_file_hash", map! { "saltenv" => "base", "path" => "a" })
    };
    let all = json!(["_modules/m.py", "a", "app/sub/b"]);
    // As in Salt, a root that has never been readable, or there, is passed over.
    while_unreadable(&site.path("closed"), || {
        let master = start_confined(&site);
        let minion = &mut master.minion("web1");
        assert_eq!(list(minion, "base", ""), all);
        assert_eq!(fetch(minion, "a"), "srv/one/a");

        while_unreadable(&site.path("srv/one"), || {
            assert_eq!(list(minion, "base", ""), Json::Null);
            assert_eq!(hash(minion), Value::from(""), "the file of a later root does not stand in");
        });
        while_unreadable(&site.path("srv/one/_modules"), || {
            assert_eq!(list(minion, "base", ""), Json::Null);
        });
        while_unreadable(&site.path("srv/one/app/sub"), || {
            assert_eq!(list(minion, "base", "app"), Json::Null);
            assert_eq!(list(minion, "base", ""), json!(["_modules/m.py", "a"]));
        });
        assert_eq!(list(minion, "base", ""), all);

        fs::rename(site.path("srv/one"), site.path("away")).unwrap();
        assert_eq!(list(minion, "base", ""), Json::Null);
        assert_eq!(hash(minion), Value::from(""));
        fs::rename(site.path("away"), site.path("srv/one")).unwrap();
        assert_eq!(list(minion, "base", ""), all);

        // A root that went long ago was removed on purpose.
        fs::remove_dir_all(site.path("srv/one")).unwrap();
        fs::File::open(site.path("srv")).unwrap().set_modified(UNIX_EPOCH).unwrap();
        assert_eq!(list(minion, "base", ""), json!(["a"]));
    });
}

#[test]
fn a_mirror_or_checkout_that_cannot_be_read_is_not_empty() {
    if !has(&["setpriv"]) {
        return;
    }
    let remote =
        "fileserver_backend: [gitfs]\ngitfs_remotes: [{'file://$ROOT/repo': [root: salt]}]";
    let site = Site::new(&format!("{remote}\n{NO_EXTENSION}"));
    site.lend(&["git"]);
    Repository::new(&site, "repo", &[("salt/dir/a", "one")]);
    let master = start_confined(&site);
    let minion = &mut master.minion("web1");
    let only_entry = |dir: &Path| fs::read_dir(dir).unwrap().next().unwrap().unwrap().path();
    assert_eq!(fetch(minion, "dir/a"), "one");
    let mirror = only_entry(&site.path("cache/saltern/git"));
    let checkout = only_entry(&mirror.join("checkouts"));

    for dir in
        [checkout.join("salt/dir"), checkout.clone(), mirror.join("checkouts"), mirror.clone()]
    {
        assert_eq!(while_unreadable(&dir, || list(minion, "base", "")), Json::Null, "{dir:?}");
    }
    assert_eq!(list(minion, "base", ""), json!(["dir/a"]));

    let id = &checkout.file_name().unwrap().to_str().unwrap()[..12];
    let repository = mirror.join("repository");
    assert_eq!(while_unreadable(&repository, || list(minion, id, "")), Json::Null);
    assert_eq!(list(minion, id, ""), json!(["dir/a"]));
    assert_eq!(list(minion, "0123456789ab", ""), json!([]));
}

#[test]
fn a_checkout_that_root_makes_can_be_read_by_the_masters_user() {
    if !has(&["root"]) {
        return;
    }
    let site = Site::new("user: nobody\next_pillar: [git: ['master file://$ROOT/repo']]");
    site.lend(&["git"]);
    Repository::new(&site, "repo", &[("top.sls", "base: {'*': [a]}"), ("a/init.sls", "a: 1")]);
    let given = ["pki", "repo"].map(|name| site.path(name));
    run(Command::new("chown").args(["-R", "nobody"]).args(given)).ok();
    let master = site.start();
    site.saltern(&["pillar", "show", "web1"]).ok().says("a: 1");
    assert_eq!(master.minion("web1").pillar(Map::new()).to_json(), json!({ "a": 1 }));
}
