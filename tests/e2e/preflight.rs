//! `saltern check`, and saltern's reading of the files beside `salt.config.master_config`.

use std::fs;

use indoc::indoc;
use saltern_config::{Files, Loaded, Support, support};
use saltern_tests::{Site, Stock, on_both_series, repository, run};
use serde_json::{Value as Json, json};

on_both_series!(
    files_merge_and_paths_resolve_as_in_salt,
    defaults_are_salts_and_every_key_of_salts_is_accounted_for
);

/// Configuration directories, each as the paths and texts of its files.
const WRITTEN: &[&[(&str, &str)]] = &[
    &[("master", "")],
    &[
        ("master", "# only\r\n# comments\r\n"),
        ("master.d/a.conf", "---\n"),
        ("master.d/b.conf", "\u{feff}x: caf\u{e9}\r\ny: 0644\r\n"),
    ],
    &[
        ("master.d/a.conf", "x: {l: [1, 2]}"),
        ("master.d/B.conf", "x: {l: [2, 3], b: 1}"),
        ("master.d/.hidden.conf", "y: 1"),
        ("master.d/c.txt", "y: 2"),
    ],
    &[
        ("master", "include: [extra/*, one]\nx: {a: 1}"),
        ("master.d/a.conf", "x: {b: 1}\ny: [1]"),
        ("extra/e", "x: {c: 1}\ninclude: ../two"),
        ("one", "x: {d: 1}"),
        ("two", "y: [2]"),
    ],
    &[
        ("master", "default_include: other/*.yml"),
        ("master.d/a.conf", "x: 1"),
        ("other/a.yml", "y: 1"),
    ],
    &[
        ("master.d/a.conf", "schedule: {j: {function: a, seconds: 1}}"),
        ("master.d/b.conf", "schedule: {j: {function: b}, k: {}}"),
    ],
    &[(
        "master",
        indoc! {"
            nodegroups:
              - a: [m1, 2]
              - b: N@a
            ret_port: '4506'
            file_ignore_glob: '*.swp'
            file_ignore_regex:"},
    )],
    &[(
        "master",
        indoc! {"
            nodegroups:
            publisher_acl:
            log_level_logfile:
            hash_type: SHA512
            auto_accept: no
            timeout: 2.5
            ipv6:"},
    )],
    &[(
        "master",
        indoc! {"
            root_dir: $ROOT/r/
            pki_dir: /pki
            cachedir: $ROOT/r/cache
            autosign_file: sign
            log_dir: logs
            log_file: m.log"},
    )],
    &[(
        "master",
        "cachedir: /c\nsock_dir: /a/very/long/way/down/to/the/sockets\nlog_file: file:///dev/log",
    )],
    &[(
        "master",
        "file_roots: {base: ['$ROOT/[e]tc', $ROOT/none*, /srv/salt], '1': [/srv/one]}\n\
         pillar_roots: {}",
    )],
    &[("master", "environment: dev\nsqlite_queue_dir: /q")],
    &[("master", "environment: dev\nsaltenv: prod")],
    &[("master", "x: &x\n  a: [1,\n 2]\n  b: 'q''s'\ny:\n  <<: *x\n  b: |\n    text\n")],
];

const AS_WRITTEN: [&str; 4] = ["x", "y", "z", "schedule"];
const AS_RESOLVED: [&str; 10] = [
    "saltenv",
    "sqlite_queue_dir",
    "pki_dir",
    "cachedir",
    "sock_dir",
    "pidfile",
    "log_file",
    "autosign_file",
    "file_roots",
    "pillar_roots",
];

/// Generates maps, lists and scalars under the same few keys, so that they collide in every way.
fn generated(seed: &mut u64, depth: u32) -> Json {
    let mut draw = |range: u64| {
        *seed =
            seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (*seed >> 33) % range
    };
    let kind = match depth {
        0 => 3,
        1 | 2 => draw(6),
        _ => draw(3),
    };
    match kind {
        0 => [json!(null), json!(1), json!(true), json!("t")][draw(4) as usize].clone(),
        1 | 2 => (0..draw(4)).map(|_| draw(4)).collect(),
        _ => {
            let keys: Vec<_> = ["x", "y", "z"].into_iter().filter(|_| draw(3) > 0).collect();
            keys.into_iter().map(|key| (key, generated(seed, depth + 1))).collect()
        }
    }
}

fn files_merge_and_paths_resolve_as_in_salt(stock: Stock) {
    let site = Site::new("");
    let mut seed = 1;
    for (number, files) in WRITTEN.iter().enumerate() {
        for (path, text) in *files {
            site.write(&format!("{number}/{path}"), text);
        }
    }
    let count = WRITTEN.len() + 60;
    for number in WRITTEN.len()..count {
        for (path, include) in [
            ("master", "i*"),
            ("master.d/a.conf", ""),
            ("master.d/b.conf", "../nested"),
            ("master.d/c.conf", ""),
            ("nested", ""),
            ("i1", ""),
        ] {
            let mut settings = generated(&mut seed, 0);
            settings["include"] = if number % 2 == 0 { include } else { "" }.into();
            site.write(&format!("{number}/{path}"), &settings.to_string());
        }
    }
    let dirs: Vec<_> = (0..count).map(|number| site.path(&number.to_string())).collect();
    let keys = [&AS_WRITTEN[..], &AS_RESOLVED].concat();
    let questions: Vec<_> =
        dirs.iter().map(|dir| json!({ "ask": "config", "directory": dir, "keys": keys })).collect();
    for (dir, mut theirs) in dirs.iter().zip(stock.ask(&questions)) {
        let ours = Loaded::read(dir).unwrap_or_else(|report| panic!("{report}")).resolved.to_json();
        if theirs["schedule"] == json!({}) {
            theirs["schedule"] = Json::Null;
        }
        for key in &keys {
            assert_eq!(ours[key], theirs[key], "{key} in {:#?}", Files::read(dir).sources);
        }
    }
}

fn defaults_are_salts_and_every_key_of_salts_is_accounted_for(stock: Stock) {
    let site = Site::new("");
    site.write("empty/master", "");
    let ours = Loaded::read(&site.path("empty")).unwrap().resolved.to_json();
    // Salt derives the first two from the machine. The third depends on the series.
    let derived = ["user", "master_pubkey_signature", "gpg_decrypt_must_succeed"];
    let is_derived = |name: &str| derived.contains(&name);
    let names: Vec<_> = ours.as_object().unwrap().keys().filter(|name| !is_derived(name)).collect();
    let question = json!({ "ask": "config", "directory": site.path("empty"), "keys": names });
    let theirs = &stock.ask(&[question])[0];
    for name in names.into_iter().filter(|name| !theirs[name].is_null()) {
        assert_eq!(ours[name], theirs[name], "{name}");
    }

    let script = repository().join("tests/oracle/settings_read.py");
    let read = run(stock.command("python").arg(script)).ok().json();
    let called = |list: &str, wrongly: Support| -> Vec<&str> {
        let keys = read[list].as_array().unwrap().iter().map(|key| key.as_str().unwrap());
        keys.filter(|key| support(key) == wrongly).collect()
    };
    assert_eq!(called("all", Support::FreeForm), [""; 0]);
    // `roster` serves `enable_ssh_minions`, which is named as unsupported. `token_file` serves the
    // commands' own login.
    assert_eq!(called("daemon", Support::Stock), ["roster", "token_file"]);
    assert!(read["all"].as_array().unwrap().contains(&json!("ext_processes")));
}

#[test]
fn check_says_how_each_key_is_served() {
    let site = Site::new(indoc! {"
        nodegroups: {a: m1}
        engines: []
        state_output: terse
        worker_thread: 9
        vault.url: x
        pub_hwm: 5
        external_auth: {}"});
    site.write("states/top.sls", "");
    site.write("pillar/top.sls", "");
    site.write("etc/master.d/groups.conf", "\nnodegroups: {b: m2}");
    let report = site.json(&["check"]);
    let support = |key: &str| {
        let entries = report["keys"].as_array().unwrap();
        entries.iter().find(|entry| entry["key"] == key).unwrap()["support"].clone()
    };
    let keys = ["nodegroups", "engines", "state_output", "pub_hwm", "vault.url"];
    assert_eq!(
        keys.map(support),
        ["native", "python", "stock", "unsupported", "free_form"].map(Json::from)
    );
    assert_eq!(report["ok"], json!(true), "{report}");
    assert_eq!(report["warnings"].as_array().unwrap().len(), 3, "{report}");
    let ran = site.saltern(&["check"]).ok().says("did you mean `worker_threads`?");
    ran.says("groups.conf:2: `nodegroups` here replaces the whole of the one at")
        .says("`pub_hwm` is not supported");
}

#[test]
fn what_cannot_be_honoured_or_understood_is_an_error_with_its_place() {
    let site = Site::new("");
    let cases = [
        ("fips_mode: true", 2, "it restricts access"),
        ("ext_pillar: [{vault: x}]", 2, "needs Salt's Python"),
        ("transport: tcp", 2, "ZeroMQ alone"),
        ("auto_accept: 'false'", 2, "without quotes"),
        ("worker_threads: 0", 2, "from 1 to 256"),
        ("file_roots:\n  base: /srv/salt", 3, "put `- ` before each"),
        ("nodegroups:\n  fine: a\n  loop: N@loop", 4, "in a circle"),
        ("publisher_acl:\n  ann: ['(']", 3, "not a regular expression"),
        ("saltern:\n  wach: true", 3, "did you mean `watch`?"),
        ("timeout:5", 2, "a space after the colon"),
        ("timeout: 1\ntimeout: 2", 3, "set twice"),
        ("nodegroups:\n\tweb: a", 3, "tab"),
        ("timeout:\u{a0}1\nipv6: true", 2, "no-break space"),
        ("nodegroups:\n\u{a0}\u{a0}web: a", 3, "no-break space"),
        ("```yaml\ntimeout: 1\n```", 2, "Markdown fence"),
        ("include: site.conf", 2, "makes a loop"),
        ("include: '../*/*.conf'", 2, "makes a loop"),
        ("a: &a [x, x, x]\nb: &b [*a, *b]", 3, "inside the value"),
    ];
    for (text, line, cause) in cases {
        site.write("etc/master.d/site.conf", &format!("# a comment\n{text}\n"));
        let report = site.saltern(&["check", "--json"]).exits(1).json();
        let error = &report["errors"][0];
        assert!(error["line"] == line, "{text}: {error}");
        assert!(error["file"].as_str().unwrap().ends_with("site.conf"), "{text}: {error}");
        assert!(error["message"].as_str().unwrap().contains(cause), "{text}: {error}");
    }
}

#[test]
fn bombs_pipes_and_other_encodings_are_refused_by_name() {
    let site = Site::new("");
    let file = site.path("etc/master.d/site.conf");
    let mut bomb = String::from("a0: &a0 x\n");
    for n in 1..40 {
        bomb += &format!("a{n}: &a{n} [*a{0}, *a{0}]\n", n - 1);
    }
    site.write("etc/master.d/site.conf", &bomb);
    site.saltern(&["check"]).exits(1).says("aliases expand to more than");
    for n in 0..15 {
        site.write(
            &format!("etc/master.d/{n}"),
            &format!("include: ['{0}', '{0}', '{0}', '{0}']", n + 1),
        );
    }
    site.write("etc/master.d/site.conf", "include: '0'");
    let refusal = site.saltern(&["check"]).exits(1).says("more than 4096 files");
    assert!(refusal.out.lines().count() < 20);

    fs::write(&file, b"# ok\nx: caf\xe9\n").unwrap();
    site.saltern(&["check"]).exits(1).says("site.conf:2: the file is in another encoding");
    fs::remove_file(&file).unwrap();
    nix::unistd::mkfifo(&file, nix::sys::stat::Mode::S_IRWXU).unwrap();
    site.saltern(&["check"]).exits(1).says("not a regular file");
}

#[test]
fn the_series_of_the_stock_commands_is_detected() {
    let site = Site::new("");
    for stock in [Stock::V3006, Stock::V3008] {
        let master =
            saltern_tests::Master::spawn(&site, site.command(&["master"]).env("PATH", stock.bin()))
                .ready();
        assert_eq!(master.addresses().salt_version.number(), stock.series);
        master.apply(&format!(
            "timeout: 1\nsaltern: {{python: {}}}",
            Stock::V3006.bin().join("python").display()
        ));
        assert_eq!(master.addresses().salt_version.number(), 3006);
        site.configure("");
    }
}

#[test]
fn check_reads_the_pillar_files_of_every_environment() {
    let site = Site::new("pillar_roots: {__env__: [$ROOT/pillar/__env__]}");
    site.write("pillar/dev/code.sls", "#!py\n");
    site.saltern(&["check"]).says("pillar/dev/code.sls:1");
}

#[test]
fn a_sites_own_copy_of_a_module_that_is_served_natively_is_named() {
    for (settings, dir) in
        [("", "var/cache/salt/master/extmods"), ("extension_modules: /own", "own")]
    {
        let site = Site::new(settings);
        site.write(&format!("{dir}/cache/localfs.py"), "");
        site.saltern(&["check"])
            .ok()
            .says(&format!("{dir}/cache/localfs.py: saltern stores grains"));
    }
}
