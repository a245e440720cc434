//! `saltern check` says first what would stop a start, or the first highstate.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use saltern_tests::{Repository, Site, has, run};

/// One with nothing to complain of.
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
fn both_refuse(site: &Site, complaint: &str) {
    site.saltern(&["check"]).exits(1).says(&site.expand(complaint));
    site.saltern(&["master"]).exits(1);
}

#[track_caller]
fn warns(site: &Site, complaint: &str) {
    site.saltern(&["check"]).ok().says("warnings: 1)").says(&site.expand(complaint));
}

#[test]
fn check_leaves_no_trace_and_passes_beside_a_running_master() {
    let site = sound_site(
        "fileserver_backend: [roots, gitfs]\ngitfs_remotes: ['file://$ROOT/repo']\nmaster_sign_pubkey: true",
    );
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
    warns(&site, "what was last fetched would be served");
}

#[test]
fn what_stops_a_start_fails_check() {
    let gitfs = "fileserver_backend: [gitfs]\ngitfs_remotes: ['file://$ROOT/none']";
    let site = sound_site(gitfs);
    both_refuse(&site, "there is no `git` on PATH");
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
        both_refuse(&site, complaint);
    }
    site.configure("");
    site.write("pki/master.pem", "-----BEGIN RSA");
    both_refuse(&site, "master.pem: not a valid key");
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
        both_refuse(&site, complaint);
        shell(&site, &format!("chown nobody {path}"));
    }
    shell(&site, "chmod go= pillar/top.sls");
    warns(&site, "`nobody` cannot read $ROOT/pillar/top.sls");
    shell(&site, "chmod go= states");
    site.saltern(&["check"]).exits(1).says("`file_roots`: `nobody` cannot read");
}

#[test]
fn what_spoils_the_first_highstate_is_named() {
    let site = sound_site("file_roots: {base: [$ROOT/states, $ROOT/typo]}");
    warns(&site, "there is no directory $ROOT/typo");
    site.configure("state_top: other.sls\npillar_roots: {}");
    warns(&site, "no root has a other.sls, so a highstate applies nothing");
    site.configure("hash_type: md5");
    warns(&site, "`hash_type`");
    site.configure("");
    let taken = TcpListener::bind(site.request_address()).unwrap();
    warns(&site, "`ret_port`: cannot listen on");
    drop(taken);
    fs::rename(site.path("pillar/top.sls"), site.path("pillar/users.sls")).unwrap();
    warns(&site, "no root has a top.sls, so no minion gets these files");

    site.write("pillar/secret.sls", "\u{feff}#!jinja | yaml | gpg\r\n");
    let ran = site.saltern(&["check"]).exits(1).says("secret.sls needs `gpg`");
    ran.says(&site.expand("there is no $ROOT/etc/gpgkeys"));
}
