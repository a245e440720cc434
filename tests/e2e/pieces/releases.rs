//! A pillar is made from one release of its files, however they are deployed meanwhile.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use indoc::indoc;
use saltern_common::Map;
use saltern_tests::{Site, Stock};
use serde_json::json;

/// Swaps the link `pillar` for one to another release, as a deployment does.
const DEPLOY: &str = indoc! {"
    import os, shutil
    def deploy(removes_old=False):
        old = os.readlink('$ROOT/pillar')
        os.symlink('blue' if old == 'green' else 'green', '$ROOT/next')
        os.rename('$ROOT/next', '$ROOT/pillar')
        if removes_old:
            shutil.rmtree('$ROOT/' + old)
"};

fn write_releases(site: &Site, files: &[(&str, &str)]) {
    for release in ["blue", "green"] {
        for (path, content) in files {
            site.write(&format!("{release}/{path}"), &content.replace("RELEASE", release));
        }
    }
    symlink("blue", site.path("pillar")).unwrap();
}

#[test]
fn a_link_that_is_swapped_all_the_time_never_mixes_two_releases() {
    let site = Site::new("");
    let first = "first: RELEASE\n{% for _ in range(500) %}{% endfor %}";
    let second = "{% import_yaml 'map.yaml' as map %}
second: [RELEASE, {{ map.name }}, {{ salt['slsutil.renderer']('$ROOT/pillar/map.yaml').name }}]";
    let top = ("top.sls", "base: {'*': [a, b]}");
    write_releases(
        &site,
        &[top, ("a.sls", first), ("b.sls", second), ("map.yaml", "name: RELEASE")],
    );
    let master = site.start();
    let mut minion = master.minion("web1");

    let is_done = AtomicBool::new(false);
    let deploy = || {
        let releases = ["green", "blue"].into_iter().cycle();
        for release in releases.take_while(|_| !is_done.load(Ordering::Relaxed)).take(1_000_000) {
            symlink(release, site.path("next")).unwrap();
            fs::rename(site.path("next"), site.path("pillar")).unwrap();
        }
    };
    let pillars: Vec<_> = thread::scope(|scope| {
        scope.spawn(deploy);
        let pillars = (0..100).map(|_| minion.pillar(Map::new()).to_json()).collect();
        is_done.store(true, Ordering::Relaxed);
        pillars
    });
    for pillar in pillars {
        let release = pillar["first"].as_str().unwrap();
        assert_eq!(pillar["second"], json!([release, release, release]));
    }
}

#[test]
fn python_reads_the_same_release_and_one_that_is_removed_is_given_up() {
    let site = Stock::V3006.plugin_site("");
    site.write("modules/modules/own.py", DEPLOY);
    let in_python = "{% import_yaml 'map.yaml' as map %}{% do opts.get('timeout') %}
second: [RELEASE, {{ map.name }}, {{ opts.pillar_roots.base[0] }}]";
    let removing = "{% if 'RELEASE' == 'blue' %}{% do salt['own.deploy'](true) %}{% endif %}";
    let files = [
        ("top.sls", "base: {'web*': [a, b], 'db*': [removing, b]}"),
        ("a.sls", "first: RELEASE\n{% do salt['own.deploy']() %}"),
        ("removing.sls", removing),
        ("b.sls", in_python),
        ("map.yaml", "name: RELEASE"),
    ];
    write_releases(&site, &files);
    let master = site.start();
    let root = site.path("pillar");
    let expected = |release: &str| json!([release, release, root]);

    // The first has only pieces done by Python, and the second its whole pillar.
    for settings in ["", "allow_undefined: true"] {
        master.apply(&format!("timeout: 9\n{settings}"));
        let pillar = master.minion("web1").pillar(Map::new()).to_json();
        assert_eq!(pillar["second"], expected(pillar["first"].as_str().unwrap()));
    }

    master.apply("");
    fs::remove_file(&root).unwrap();
    symlink("blue", &root).unwrap();
    assert_eq!(
        master.minion("db1").pillar(Map::new()).to_json(),
        json!({ "second": expected("green") })
    );
}

#[test]
fn the_commands_name_a_link_to_a_release_that_is_not_there() {
    let site = Site::new("");
    symlink("blue", site.path("pillar")).unwrap();
    site.write("grains", "os: Debian");
    let grains = site.path("grains");
    let shown = site.saltern(&["pillar", "show", "web1", "--grains", grains.to_str().unwrap()]);
    shown.ok().says("pillar is a link to nothing");
}
