//! `saltern check` says first what would stop a start, or the first highstate.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use indoc::indoc;
use saltern_tests::{Repository, Site, has, run, wait_until};

/// Makes a site of which `check` has nothing to complain.
fn sound_site(settings: &str) -> Site {
    let site = Site::new(settings);
    site.write("states/top.sls", "");
    site.write("pillar/top.sls", "");
    site
}

fn shell(site: &Site, script: &str) -> String {
    run(Command::new("sh").args(["-ec", script]).current_dir(site.path(""))).ok().out
}

#[track_caller]
fn assert_both_refuse(site: &Site, complaint: &str) {
    site.saltern(&["check"]).exits(1).says(&site.expand(complaint));
    site.saltern(&["master"]).exits(1);
}

#[track_caller]
fn assert_warns(site: &Site, complaint: &str) {
    site.saltern(&["check"]).ok().says("warnings: 1)").says(&site.expand(complaint));
}

#[test]
fn check_leaves_no_trace_and_passes_beside_a_running_master() {
    let site = sound_site(indoc! {"
        fileserver_backend: [roots, gitfs]
        gitfs_remotes: ['file://$ROOT/repo']
        master_sign_pubkey: true"});
    site.lend(&["git"]);
    Repository::new(&site, "repo", &[("a.sls", "")]);
    let everything = || shell(&site, "find . -printf '%p %m %T@\\n' | sort");
    let before = everything();
    site.saltern(&["check"]).ok().says("warnings: 0)");
    assert_eq!(everything(), before);

    let master = site.start();
    site.saltern(&["check"]).ok().says("warnings: 0)");
    master.minion("web1");
    fs::rename(site.path("repo"), site.path("gone")).unwrap();
    assert_warns(&site, "what was last fetched would be served");
}

#[test]
fn what_stops_a_start_fails_check() {
    let gitfs = "fileserver_backend: [gitfs]\ngitfs_remotes: ['file://$ROOT/none']";
    let site = sound_site(gitfs);
    assert_both_refuse(&site, "there is no `git` on PATH");
    site.lend(&["git"]);
    let long = "x".repeat(100);
    for (settings, complaint) in [
        (gitfs, "cannot reach file://$ROOT/none"),
        ("user: no-such-account", "there is no account `no-such-account`"),
        ("interface: 192.0.2.1", "`interface`: cannot listen on 192.0.2.1"),
        ("log_file: $ROOT/states", "$ROOT/states is a directory"),
        ("log_file: file://$ROOT/none", "there is no socket $ROOT/none"),
        ("cachedir: $ROOT/states/top.sls/cache", "$ROOT/states/top.sls is not a directory"),
        (&format!("cachedir: {long}c\nsock_dir: {long}"), "too long a path for a socket"),
        ("{master_sign_pubkey: true, master_use_pubkey_signature: true}", "--gen-signature"),
        (
            "{pki_dir: $ROOT/new, master_sign_pubkey: true, master_use_pubkey_signature: true}",
            "--gen-signature",
        ),
    ] {
        site.configure(settings);
        assert_both_refuse(&site, complaint);
    }
    site.configure("");
    site.write("pki/master.pem", "-----BEGIN RSA");
    assert_both_refuse(&site, "master.pem: not a valid key");
}

#[test]
fn check_has_the_rights_of_the_masters_user() {
    if !has(&["root"]) {
        return;
    }
    let site = sound_site("user: nobody");
    shell(&site, "chown -R nobody pki");
    drop(site.start());
    site.saltern(&["check"]).ok().says("warnings: 0)");
    for (path, complaint) in [
        ("pki", "`nobody` cannot read $ROOT/pki"),
        ("pki/master.pem", "`nobody` cannot read $ROOT/pki/master.pem"),
        ("cache", "`nobody` cannot write to $ROOT/cache"),
        ("cache/saltern", "$ROOT/cache/saltern is not `nobody`'s"),
        ("cache/.nobody_key", "`nobody` cannot read $ROOT/cache/.nobody_key"),
        ("run", "`nobody` cannot write to $ROOT/run"),
        ("log/master", "`nobody` cannot write to $ROOT/log/master"),
    ] {
        shell(&site, &format!("chown root:root {path}; chmod go= {path}"));
        assert_both_refuse(&site, complaint);
        shell(&site, &format!("chown nobody {path}"));
    }
    shell(&site, "chmod go= pillar/top.sls");
    assert_warns(&site, "`nobody` cannot read $ROOT/pillar/top.sls");
    shell(&site, "chmod go= states");
    site.saltern(&["check"]).exits(1).says("`file_roots`: `nobody` cannot read");
}

#[test]
fn what_spoils_the_first_highstate_is_named() {
    let site = sound_site("file_roots: {base: [$ROOT/states, $ROOT/typo]}");
    assert_warns(&site, "there is no directory $ROOT/typo");
    site.configure("state_top: other.sls\npillar_roots: {}");
    assert_warns(&site, "no root has a other.sls, so a highstate applies nothing");
    site.configure("hash_type: md5");
    assert_warns(&site, "`hash_type`");
    site.configure("");
    let taken = TcpListener::bind(site.request_address()).unwrap();
    assert_warns(&site, "`ret_port`: cannot listen on");
    drop(taken);
    fs::rename(site.path("pillar/top.sls"), site.path("pillar/users.sls")).unwrap();
    assert_warns(&site, "no root has a top.sls, so no minion gets these files");

    site.write("pillar/secret.sls", "\u{feff}#!jinja | yaml | gpg\r\n");
    let ran = site.saltern(&["check"]).exits(1).says("secret.sls needs `gpg`");
    ran.says(&site.expand("there is no $ROOT/etc/gpgkeys"));
}

#[track_caller]
fn assert_no_warnings(site: &Site) {
    site.saltern(&["check"]).ok().says("warnings: 0)");
}

#[test]
fn a_top_file_that_names_a_missing_sls_is_named() {
    let site = sound_site("pillar_roots: {base: [$ROOT/pillar], dev: [$ROOT/dev]}");
    for path in ["pillar/a.sls", "pillar/b/init.sls", "pillar/b/c.sls", "dev/d.sls"] {
        site.write(path, "");
    }
    for sound in [
        "base: {'*': [a, b, b.c, b/c, 'b.*', match: glob]}\ndev: {'*': [d]}",
        "base: {'*': [gone, 'x*', ignore_missing: true], web: [gone]}",
        "base: {'*': [gone]} {# Jinja could change anything. #}",
    ] {
        site.write("pillar/top.sls", sound);
        assert_no_warnings(&site);
    }
    site.write("pillar/more.sls", "base: {'*': [gone]}");
    for (top, complaint) in [
        (
            "\u{feff}base:\r\n  '*':\r\n    - a # not b.gone\r\n    - b.gone\r\n",
            "$ROOT/pillar/top.sls:4: there is no SLS `b.gone` in `base`",
        ),
        ("base: {'*': ['x*']}", "top.sls:1: no SLS matches `x*`"),
        ("dev: {'*': [a]}", "add a.sls or a/init.sls under `pillar_roots`"),
        ("\nprod: {'*': [a, b]}", "top.sls:2: `pillar_roots` has no environment `prod`"),
        ("include: [more]", "more.sls:1: there is no SLS `gone`"),
    ] {
        site.write("pillar/top.sls", top);
        assert_warns(&site, complaint);
    }
    site.write("pillar/top.sls", "prod: {'*': [a]}");
    site.configure("pillarenv: base");
    assert_no_warnings(&site);

    site.write("states/top.sls", "base:\n  '*':\n    - web\n");
    assert_warns(
        &site,
        "$ROOT/states/top.sls:3: there is no SLS `web` in `base`, so the highstate",
    );
    site.lend(&["git"]);
    Repository::new(&site, "repo", &[("web.sls", "")]);
    site.configure(
        "pillarenv: base\nfileserver_backend: [roots, gitfs]\ngitfs_remotes: ['file://$ROOT/repo']",
    );
    assert_no_warnings(&site);
}

#[test]
fn a_file_that_cannot_be_parsed_is_named() {
    let site = sound_site("reactor: [a: ['salt://react.sls'], b: ['salt://react.sls']]");
    for (reaction, complaint) in [
        ("a: 1\n{% if %}\n", "react.sls:2: saltern cannot parse this Jinja"),
        ("{% load_yaml as a %}{% endload %}\n{{ 'a }}", "react.sls:2: saltern cannot parse"),
        ("a: 1\nb: [\n", "react.sls:2: not valid YAML"),
    ] {
        site.write("states/react.sls", reaction);
        assert_warns(&site, complaint);
    }
    for sound in [
        "{% import_yaml 'a.yaml' as a %}{% load_yaml as b %}{% endload %}{% do a.update(b) %}",
        "{% profile as 'a' %}{% endprofile %}",
        "#!yaml\na: '{% if %}'",
    ] {
        site.write("states/react.sls", sound);
        assert_no_warnings(&site);
    }
    site.write("pillar/a.sls", "a: 1\nb: c: d\n");
    assert_warns(&site, "$ROOT/pillar/a.sls:2: not valid YAML");
    for sound in ["a: {{ 1 }}", "a: 'Salt reads'#this"] {
        site.write("pillar/a.sls", sound);
        assert_no_warnings(&site);
    }
    // Nothing here makes `check` run this Python.
    site.configure(
        "reactor: [a: ['salt://react.sls']]\nsaltern: {python: /bin/false, salt_version: 3008}",
    );
    site.write("states/react.sls", "{% if %}");
    assert_warns(&site, "Salt's Python will be given the file");
}

#[test]
fn a_gpg_keydir_without_a_secret_key_is_named() {
    let site = sound_site("");
    site.write("pillar/secret.sls", "#!yaml|gpg\n");
    site.write("etc/gpgkeys/pubring.kbx", "public");
    site.write("etc/gpgkeys/secring.gpg", "");
    let warnings = || site.saltern(&["check", "--json"]).json()["warnings"].to_string();
    assert!(warnings().contains(&site.expand("$ROOT/etc/gpgkeys holds no secret key")));
    for key in ["etc/gpgkeys/secring.gpg", "etc/gpgkeys/private-keys-v1.d/A1.key"] {
        site.write(key, "secret");
        assert_eq!(warnings(), "[]");
        fs::remove_file(site.path(key)).unwrap();
    }
}

#[test]
fn accepted_keys_that_have_gone_are_named() {
    let site = sound_site("");
    let master = site.start();
    master.minion("web1");
    wait_until("a holder", || site.has_stored("web1"));
    drop(master);
    let complaint = "there is no directory $ROOT/pki/minions, though a master has run here";
    // Either sign of an earlier run is enough.
    shell(&site, "rm -r pki/minions*");
    assert_warns(&site, complaint);
    shell(&site, "rm -r cache");
    assert_no_warnings(&site);
    shell(&site, "mkdir pki/minions_pre");
    assert_warns(&site, complaint);
}
