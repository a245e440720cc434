//! Stock minions that reload, with the extension that the master serves.

use indoc::{formatdoc, indoc};
use nix::sys::signal::Signal;
use saltern_common::map;
use saltern_tests::{Events, Site, Stock, on_both_series, signal, wait_until};
use serde_json::{Value as Json, json};

on_both_series!(
    a_running_minion_takes_new_settings_and_refuses_broken_ones,
    it_works_in_a_first_highstate_and_after_a_restart_with_cached_grains_and_no_keepalive,
    on_an_unknown_salt_the_extension_does_nothing,
);

/// Sends SIGHUP to the minion, and returns the report of its reload.
fn hang_up(events: &Events, pid: i32) -> Json {
    signal(pid, Signal::SIGHUP);
    events.next("salt/minion/web1/reload").data.field("data").to_json()
}

#[expect(clippy::too_many_lines, reason = "one long scenario")]
fn a_running_minion_takes_new_settings_and_refuses_broken_ones(stock: Stock) {
    let site = stock.site("auto_accept: true");
    let settings = |word: &str, more: &str| {
        let schedule = format!(
            "{{kept: {{function: test.true, hours: 1}}, \
             edited: {{function: test.echo, args: [{word}], seconds: 2}}}}"
        );
        let all = formatdoc! {"
            grains: {{word: {word}}}
            schedule: {schedule}
            return: rawfile_json
            rawfile_json.filename: $ROOT/{word}.json
            {more}"};
        site.write("web1/minion.d/site.conf", &all);
    };
    settings("one", "mine_functions: {test.ping: []}");
    let master = site.start();
    let events = master.events();
    let minion = stock.minion(&site, "web1", "");
    master.wait_for_presence("web1", "alive");
    let call =
        |arguments: &[&str]| site.json(&[&["run", "web1"], arguments].concat())["web1"].take();
    call(&["saltutil.sync_all"]);
    let pid = call(&["grains.get", "pid"]);
    assert_eq!(site.json(&["minion", "reload", "web1"])["web1"]["result"], "unchanged");
    let script = site.expand("until [ -e $ROOT/go ]; do sleep 0.1; done; echo done");
    let long_job = master.publish("glob", "web1", "cmd.run", vec![script.into()]);
    events.until_now();

    settings(
        "two",
        indoc! {"
            mine_functions: {test.version: []}
            mine_interval: 5
            log_level: info
            beacons: {memusage: [percent: 0%, interval: 2]}
            master_tries: 9"},
    );
    let report = hang_up(&events, minion.pid());
    let changed = [
        "beacons",
        "grains.word",
        "log_level",
        "mine_functions",
        "mine_interval",
        "rawfile_json.filename",
        "schedule.edited",
    ];
    assert_eq!(report["changed"], json!(changed));
    assert_eq!(report["needs_restart"], json!(["master_tries"]));
    events.next("salt/beacon/web1/memusage/*");
    while events.next("salt/job/*/ret/web1").data.text("return") != Some("two") {}
    assert_eq!(site.json(&["run", "-G", "word:two", "grains.get", "pid"])["web1"], pid);
    wait_until("the new returner file and log level", || {
        site.read("two.json").contains("grains.get") && minion.output().contains("[INFO")
    });
    let mut reader = master.minion("reader");
    wait_until("the mine to follow", || {
        let mine = reader
            .ask("_mine_get", map! { "tgt" => "web1", "fun" => "test.ping,test.version" })
            .to_json();
        mine["test.ping"]["web1"].is_null() && mine["test.version"]["web1"].is_string()
    });
    site.write("go", "");
    assert_eq!(
        events.next(&format!("salt/job/{}/ret/web1", long_job.jid)).data.text("return"),
        Some("done")
    );

    let changes = |settings: &str| {
        site.write("web1/minion.d/values.conf", settings);
        let report = hang_up(&events, minion.pid());
        json!([report["changed"], report["needs_restart"]])
    };
    let falsy = indoc! {"
        redis.db: 0
        systemd.scope: false
        blank: ''
        nothing: null
        nested: {a: [0], b: 1}
        grains: {text: (a)}
        schedule: {job: {function: test.arg, args: [0], hours: 1}}
        ipv6: false"};
    let keys =
        ["blank", "grains.text", "nested", "nothing", "redis.db", "schedule.job", "systemd.scope"];
    assert_eq!(changes(falsy), json!([keys, ["ipv6", "master_tries"]]));
    assert_eq!(call(&["config.get", "systemd.scope", "True"]), false);
    assert_eq!(changes(falsy)[0], json!([]));
    let others = indoc! {"
        redis.db: false
        systemd.scope: null
        blank: []
        nothing: 0
        nested: {a: [false], b: 1}
        grains: {text: '[a]'}
        schedule: {job: {function: test.arg, args: [false], hours: 1}}"};
    assert_eq!(changes(others), json!([keys, ["master_tries"]]));
    assert_eq!(call(&["config.get", "systemd.scope", "gone"]), Json::Null);
    assert_eq!(changes("")[0], json!(keys));
    assert_eq!(call(&["config.get", "systemd.scope", "gone"]), "gone");

    site.write("web1/minion", &(site.read("web1/minion") + "password: 'hunter2"));
    let refusal =
        site.saltern(&["minion", "reload", "web1"]).exits(1).says("web1/minion:").says("rejected");
    assert!(!refusal.out.contains("hunter2"));
    call(&["saltutil.refresh_pillar", "wait=True"]);
    assert_eq!(call(&["grains.get", "word"]), json!("two"));
    assert_eq!(master.presence("web1"), "alive");
    assert_eq!(site.json(&["members", "web1"])["members"][0]["connected"], true);
    for tag in events.tags_until_now() {
        assert!(!tag.ends_with("/start"));
        assert!(!tag.starts_with("saltern/member/web1"));
    }
}

fn it_works_in_a_first_highstate_and_after_a_restart_with_cached_grains_and_no_keepalive(
    stock: Stock,
) {
    let site = stock.site("auto_accept: true");
    site.write("states/top.sls", "base: {'*': [mine]}");
    site.write(
        "states/mine.sls",
        "$ROOT/web1/minion.d/mine.conf: \
         {file.managed: [contents: 'mine_functions: {test.ping: []}']}\n\
         reload: {saltern.reloaded: [onchanges: [file: $ROOT/web1/minion.d/mine.conf]]}",
    );
    let master = site.start();
    let events = master.events();
    stock.configure_minion(&site, "web1", "grains_cache: true\ngrains_cache_expiration: 3600\n");
    let minion = stock.start_minion(&site, "web1", &["--disable-keepalive"]);
    master.wait_for_presence("web1", "alive");
    let states = site.json(&["run", "web1", "state.apply"])["web1"].take();
    assert_eq!(
        states["saltern_|-reload_|-reload_|-reloaded"]["changes"],
        json!({ "reloaded": ["mine_functions"] })
    );
    assert_eq!(
        site.json(&["run", "web1", "mine.get", "*", "test.ping"])["web1"],
        json!({ "web1": true })
    );
    drop(minion);
    master.wait_for_presence("web1", "failed");

    let minion = stock.start_minion(&site, "web1", &["--disable-keepalive"]);
    master.wait_for_presence("web1", "alive");
    events.until_now();
    site.write("web1/minion.d/grains.conf", "grains: {word: new}");
    assert_eq!(hang_up(&events, minion.pid())["changed"], json!(["grains.word"]));
    // The shipped drop-in reloads in this way.
    assert_eq!(stock.call(&site, "web1", &["--local", "saltern.reload"])["result"], "unchanged");
}

fn on_an_unknown_salt_the_extension_does_nothing(stock: Stock) {
    assert_eq!(
        stock.ask(&[json!({ "ask": "extension_on", "series": 3010 })]),
        [json!({ "hooked": false, "functions": false })]
    );
}

#[test]
fn a_sites_file_of_the_same_name_wins_and_a_setting_turns_the_extension_off() {
    let roots = "file_roots: {base: [$ROOT/states], dev: [$ROOT/dev]}\n";
    let site = Site::new(roots);
    site.write("states/_modules/saltern.py", "ours");
    let master = site.start();
    let mut minion = master.minion("web1");
    let mut fetch = |saltenv: &str, path: &str| {
        let chunk =
            minion.ask("_serve_file", map! { "saltenv" => saltenv, "path" => path, "loc" => 0 });
        String::from_utf8_lossy(chunk.field("data").as_bytes().unwrap()).into_owned()
    };
    assert_eq!(
        [fetch("base", "_modules/saltern.py"), fetch("dev", "_modules/saltern.py")],
        ["ours", ""]
    );
    assert!(fetch("dev", "_states/saltern.py").contains("def reloaded"));
    master.apply(&format!("{roots}saltern: {{minion_extension: false}}"));
    assert_eq!(fetch("base", "_states/saltern.py"), "");
}
