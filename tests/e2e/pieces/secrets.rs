//! gpg without Python.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::thread;

use indoc::formatdoc;
use saltern_common::Map;
use saltern_tests::{Keyring, Site, Stock, has, locate, on_both_series, wait_until};
use serde_json::{Value as Json, json};

use super::{question, served};

on_both_series!(decrypt_pillar_is_salts_and_needs_no_python);

const NO_MESSAGE: &str = r#""-----BEGIN PGP MESSAGE-----\n\nbm8=\n-----END PGP MESSAGE-----""#;

/// saltern and Salt word a failure to decrypt differently.
fn with_errors_counted(mut pillar: Json) -> Json {
    pillar["_errors"] = pillar["_errors"].as_array().map_or(0, Vec::len).into();
    pillar
}

fn decrypt_pillar_is_salts_and_needs_no_python(stock: Stock) {
    if !has(&["gpg"]) {
        return;
    }
    let paths = "decrypt_pillar: ['a|b', text: gpg, list, 'list|0', absent, broken]";
    let site = stock.site("");
    let keyring = Keyring::new(&site, "etc/gpgkeys", "future-default");
    let [one, two] = ["one", "two"].map(|word| keyring.encrypt(word));
    site.write("pillar/top.sls", "base: {'*': [a]}");
    let pillar = formatdoc! {"
        a: {{b: {{c: {one}}}, left: {two}}}
        text: {two}
        list: [{one}, [{two}]]
        broken: {{first: {one}, second: {NO_MESSAGE}, third: {two}}}
    "};
    site.write("pillar/a.sls", &pillar);

    let master = site.start();
    for must_succeed in ["", "gpg_decrypt_must_succeed: false", "gpg_decrypt_must_succeed: true"] {
        let keys = "config_dir: $ROOT/etc";
        master.apply(&format!("{paths}\ndecrypt_pillar_delimiter: '|'\n{keys}\n{must_succeed}"));
        let ours = served(&master, "web1");
        assert_eq!(ours["a"]["b"]["c"], "one");
        let theirs = stock.ask(&[question(&site, "web1")]).remove(0);
        assert_eq!(with_errors_counted(ours), with_errors_counted(theirs), "{must_succeed}");
    }
    assert_eq!(master.status().python.path, None);

    site.write("pillar/a.sls", &format!("list: &list [{one}]\nalias: *list"));
    assert!(served(&master, "web1")["_errors"][0].to_string().contains("also at another path"));
}

/// Makes a site whose `gpg` notes each run in the file `runs`, and then runs the file `trouble`.
fn site_with_watched_gpg() -> (Site, Keyring) {
    let site = Site::new("worker_threads: 1\ngpg_decrypt_must_succeed: true");
    let keyring = Keyring::new(&site, "etc/gpgkeys", "future-default");
    site.write("pillar/top.sls", "base: {'*': [plain], 'web*': [secret]}");
    site.write("pillar/plain.sls", "plain: true");
    site.write("pillar/secret.sls", &format!("#!yaml|gpg\nword: {}", keyring.encrypt("hunter2")));
    let real = locate("gpg").unwrap();
    site.write("trouble", "");
    let script = format!("#!/bin/sh\necho >> $ROOT/runs\n. $ROOT/trouble\nexec {real:?} \"$@\"");
    site.write("bin/gpg", &script);
    fs::set_permissions(site.path("bin/gpg"), Permissions::from_mode(0o755)).unwrap();
    (site, keyring)
}

#[test]
fn a_plaintext_is_remembered_in_memory_until_the_keyring_changes() {
    if !has(&["gpg"]) {
        return;
    }
    let (site, _keyring) = site_with_watched_gpg();
    let master = site.start();
    let runs_for = |id: &str| {
        let before = site.read("runs").len();
        assert_eq!(served(&master, id)["word"], "hunter2");
        site.read("runs").len() - before
    };
    // A keyring that has just been written may change again unseen, so it is not trusted at once.
    wait_until("the plaintext to be kept", || runs_for("web1") == 0);
    master.apply("worker_threads: 1\ngpg_decrypt_must_succeed: true\ntimeout: 9");
    assert_eq!(runs_for("web2"), 0);

    let keys = site.path("etc/gpgkeys/private-keys-v1.d");
    fs::rename(&keys, site.path("away")).unwrap();
    let pillar = served(&master, "web1");
    assert!(pillar["word"].is_null() && pillar["_errors"].is_array(), "{pillar}");
    master.wait_for_log("secret.sls: gpg cannot decrypt a value with the keys in `gpg_keydir`");
    master.wait_for_log(", at secret.sls:word: ");
    master.wait_for_log(" key, ID ");
    assert!(!master.daemon.output().contains("hunter2"));

    master.apply("gpg_keydir: $ROOT/typo\ngpg_decrypt_must_succeed: false");
    served(&master, "web1");
    master.wait_for_log(&format!("secret.sls:word: there is no {}", site.path("typo").display()));
}

#[test]
fn an_error_in_a_decrypted_file_quotes_none_of_it() {
    if !has(&["gpg"]) {
        return;
    }
    let site = Stock::V3006.plugin_site("gpg_keydir: $ROOT/keys");
    let keyring = Keyring::new(&site, "keys", "future-default");
    let files = [
        ("gpg|yaml", "a: !hunter2"),
        ("gpg|yaml", "hunter2: 1\nhunter2: 2"),
        ("gpg|jinja -s|yaml", "a: {{ hunter2 }}"),
        ("gpg|jinja -s|yaml", "a: {% hunter2 %}"),
    ];
    for (number, (renderers, plaintext)) in files.into_iter().enumerate() {
        let message = keyring.encrypt(plaintext).replace('"', "");
        site.write(&format!("pillar/file{number}.sls"), &format!("#!{renderers}\n{message}"));
    }
    site.write("pillar/top.sls", "base: {'*': ['file*']}");
    let master = site.start();

    assert_eq!(with_errors_counted(served(&master, "web1"))["_errors"], files.len());
    master.wait_for_log("file3.sls: this has a mistake; the cause is not shown");
    let log = master.daemon.output();
    assert!(!log.contains("hunter2"), "{log}");
}

#[test]
fn a_gpg_that_hangs_or_dies_costs_only_the_pillars_that_need_it() {
    if !has(&["gpg"]) {
        return;
    }
    let (site, _keyring) = site_with_watched_gpg();
    site.configure("worker_threads: 1\ngpg_decrypt_must_succeed: false");
    let sleep = locate("sleep").unwrap();
    site.write("trouble", &format!("until [ -e $ROOT/go ]; do {sleep:?} 0.05; done; kill -9 $$"));
    let master = site.start();
    let waiting = ["web1", "web2", "web3"].map(|id| {
        let mut minion = master.minion(id);
        thread::spawn(move || minion.pillar(Map::new()).to_json())
    });
    wait_until("the others to wait", || master.status().queued["secrets"] == 2);
    assert_eq!(served(&master, "db1"), json!({ "plain": true }));

    site.write("go", "");
    for pillar in waiting.map(|asking| asking.join().unwrap()) {
        assert_eq!(Vec::from_iter(pillar.as_object().unwrap().keys()), ["_errors"]);
    }
}
