//! Plug-ins that do not load, hang, crash or leak.

use std::thread;

use indoc::indoc;
use nix::sys::signal::Signal;
use saltern_common::{Map, Value, map};
use saltern_config::Problem;
use saltern_tests::{
    FakeMinion, Master, Site, Stock, descendants_of, descriptors_of, is_alive, on_both_series,
    resident_bytes, run, signal, wait_for, wait_until,
};
use serde_json::json;

on_both_series!(
    a_highstate_fails_while_a_top_does_not_load,
    with_an_empty_cache_each_plugin_costs_what_needs_it_until_a_sync
);

/// The minions whose ids begin with `py` get a pillar that does what their `trouble` grain says.
fn site_with_trouble(settings: &str) -> Site {
    let site = Stock::V3008.plugin_site(settings);
    site.write("pillar/top.sls", "base: {'*': [plain], 'py*': [code]}");
    site.write("pillar/plain.sls", "plain: true");
    site.write(
        "pillar/code.sls",
        indoc! {"
            #!py
            import os, re, time
            def run():
                open('$ROOT/pid', 'w').write(str(os.getpid()))
                exec(__grains__.get('trouble', ''))
                return {'word': __opts__.get('site_word')}"},
    );
    site
}

fn has_errors(pillar: &Value) -> bool {
    pillar.field("_errors").is_truthy()
}

#[test]
fn a_plugin_that_does_not_load_rejects_the_reload_by_name() {
    let site = site_with_trouble("");
    site.write("modules/pillar/typo.py", "def ext_pillar(:");
    site.write("modules/engines/fatal.py", "import os\nos._exit(1)");
    let master = site.start();
    for (settings, complaint) in [
        ("ext_pillar: [typo: 1]", "`ext_pillar`: cannot load `typo`"),
        ("engines: [fatal]", "`engines`: cannot load `fatal.start`: its process died"),
        ("event_return: nowhere", "`event_return`: cannot load `nowhere.event_return`"),
    ] {
        site.configure(settings);
        site.saltern(&["reload"]).exits(1).says(complaint);
    }
    assert_eq!(master.status().generation, 1);
    assert_eq!(master.status().python.host, None);
    wait_until("the rejected hosts to go", || descendants_of(master.pid()).len() == 2);
}

fn not_loaded(master: &Master<'_>) -> Vec<String> {
    let name = |problem: Problem| problem.message.split('`').nth(3).unwrap().to_owned();
    master.status().python.not_loaded.into_iter().map(name).collect()
}

fn with_an_empty_cache_each_plugin_costs_what_needs_it_until_a_sync(stock: Stock) {
    let settings = indoc! {"
        ext_pillar: [own: 1]
        master_tops: {own: 1}
        event_return: own
        event_return_whitelist: [app/*]
        engines: [own]
        external_auth: {auto: {ann: ['.*']}}
        eauth_acl_module: own
        schedule: {tick: {function: own.tick, seconds: 3}}
    "};
    let site = stock.plugin_site(settings);
    for (kind, code) in [
        ("utils", "WORD = 'synced'"),
        ("pillar", "import own\ndef ext_pillar(minion, pillar, _):\n    return {'word': own.WORD}"),
        ("runners", "def tick():\n    open('$ROOT/tick', 'w').close()"),
        ("tops", "def top(**_):\n    return {'base': ['web']}"),
        (
            "returners",
            "def event_return(events):\n    open('$ROOT/events', 'a').write(str(events))",
        ),
        (
            "engines",
            indoc! {"
                import time
                def start():
                    open('$ROOT/engine', 'w').close()
                    time.sleep(600)"},
        ),
    ] {
        site.write(&format!("states/_{kind}/own.py"), code);
    }
    let master = site.start_installed();
    let mut minion = master.minion("web1");
    let tops = |minion: &mut FakeMinion| {
        minion.ask("_master_tops", map! { "opts" => Map::new() }).to_json()
    };
    let log_in = || {
        let load =
            map! { "cmd" => "mk_token", "eauth" => "auto", "username" => "ann", "password" => "x" };
        let request = map! { "enc" => "clear", "version" => 3, "load" => load };
        master.minion("web2").send(&request).field("token").is_truthy()
    };
    assert_eq!(
        not_loaded(&master),
        ["own", "own", "own.acl", "own.start", "own.event_return", "own.tick"]
    );
    site.saltern(&["status"]).ok().says("`ext_pillar`: cannot load `own`");
    assert_eq!(
        minion.pillar(Map::new()).to_json(),
        json!({ "_errors": ["The master cannot load the external pillar 'own'"] })
    );
    assert!(tops(&mut minion)["base"][0].as_str().unwrap().starts_with("master_tops-failed"));
    assert!(!log_in(), "the list in the settings must not stand in for the plug-in's");
    minion.fire("app/early", Map::new());

    site.configure(&format!("{settings}timeout: 7"));
    site.saltern(&["reload"]).ok().says("applied").says("cannot load `own.start`");
    if stock.series == 3008 {
        site.configure(&format!("{settings}ext_job_cache: new"));
        let report = master.reload();
        assert!(
            matches!(&report.errors[..], [only] if only.message.contains("`new.save_load`")),
            "{report:?}"
        );
        site.configure(&format!("{settings}timeout: 7"));
        master.upgrade();
        // The new binary logs a recovery only if it has seen the fault.
        wait_until("the plug-ins to be tried again", || not_loaded(&master).len() == 6);
    }

    stock.run(&site, "salt-run", &["saltutil.sync_all"]).ok();
    // The runner has no function for these.
    site.write("modules/auth/own.py", "def acl(username, **_):\n    return ['test.ping']");
    assert_eq!(minion.pillar(Map::new()).to_json(), json!({ "word": "synced" }));
    assert_eq!(tops(&mut minion), json!({ "base": ["web"] }));
    assert!(log_in());
    master.wait_for_log("`own.acl` has loaded");
    // The try that found this plug-in may have begun before the sync had ended.
    wait_until("every plug-in to load", || not_loaded(&master).is_empty());
    wait_until("the event that waited", || site.read("events").contains("app/early"));
    wait_until("the engine", || site.path("engine").exists());
    wait_until("the scheduled job", || site.path("tick").exists());
    assert_eq!(master.status().generation, 2);
}

fn a_highstate_fails_while_a_top_does_not_load(stock: Stock) {
    let site = stock.plugin_site("master_tops: {own: 1}\nauto_accept: true");
    site.write("states/top.sls", "base: {'*': [part]}");
    site.write("states/part.sls", "$ROOT/applied: {file.touch: []}");
    let _master = site.start();
    stock.configure_minion(&site, "web1", "");
    let mut call = stock.command("salt-call");
    let ran = run(call.arg("-c").arg(site.path("web1")).arg("state.highstate"));
    ran.exits(1).says("No matching sls found for 'master_tops-failed");
    assert!(!site.path("applied").exists());
}

#[test]
fn without_its_sdb_driver_a_master_serves_all_that_needs_no_python() {
    let settings = "store: {driver: own}\nsite_word: sdb://store/word\n";
    let site = site_with_trouble(&format!("{settings}master_id: sdb://store/word"));
    site.saltern(&["master"])
        .exits(1)
        .says("`master_id`: cannot look up its `sdb://` value: cannot load `own.get`");
    let git = "ext_pillar: [git: [{'master file:///none': [root: sdb://store/word]}]]";
    site.configure(&format!("{settings}{git}"));
    site.saltern(&["master"]).exits(1).says("`ext_pillar`: cannot look up its `sdb://` value");
    site.configure(settings);
    let master = site.start();
    let [mut python, mut native] = ["py1", "web1"].map(|id| master.minion(id));
    assert_eq!(not_loaded(&master), ["own.get"]);
    assert!(has_errors(&python.pillar(Map::new())) && !has_errors(&native.pillar(Map::new())));

    site.write("modules/sdb/own.py", "def get(key, profile):\n    return 'found'");
    assert_eq!(python.pillar(Map::new()).field("word"), &"found".into());
    wait_until("the status", || not_loaded(&master).is_empty());
}

#[test]
fn plugins_log_at_log_level_and_with_the_cause_of_a_failure() {
    let settings = "ext_pillar: [own: 1]\n";
    let site = site_with_trouble(settings);
    site.write(
        "modules/pillar/own.py",
        indoc! {"
            import logging
            log = logging.getLogger(__name__)
            def ext_pillar(minion, pillar, _):
                log.info('hello %s', minion)
                log.debug('whisper')
                try:
                    {}['deep']
                except KeyError as error:
                    raise ValueError('shallow\\nsecret') from error"},
    );
    let master = site.start();
    assert!(has_errors(&master.minion("web1").pillar(Map::new())));
    master.wait_for_log(&site.expand(
        "'own': (ValueError: shallow at $ROOT/modules/pillar/own.py:9, \
         after KeyError: 'deep' at $ROOT/modules/pillar/own.py:7)",
    ));

    let host = master.status().python.host;
    master.apply(&format!("{settings}log_level: info"));
    master.minion("web2").pillar(Map::new());
    master.wait_for_log("[INFO   ] Salt: hello web2");
    let log = master.daemon.output();
    assert!(!["hello web1", "whisper", "secret"].iter().any(|text| log.contains(text)), "{log}");
    assert_eq!(master.status().python.host, host);
}

#[test]
fn a_hang_a_crash_or_a_dead_host_costs_only_its_own_request() {
    let site = site_with_trouble("saltern: {python_timeout: 8, python_renders: 1}");
    let master = site.start();
    let [mut python, mut stuck, mut native] = ["py1", "py2", "web1"].map(|id| master.minion(id));
    assert!(has_errors(&python.pillar(map! { "trouble" => "os.abort()" })));
    std::fs::remove_file(site.path("pid")).unwrap();

    // This holds Python's lock, so no thread or signal handler in that process could end it.
    let hang = thread::spawn(move || {
        stuck.pillar(map! { "trouble" => "re.match('(a+)+$', 'a' * 99 + 'b')" })
    });
    wait_until("the hang", || !site.read("pid").is_empty());
    assert_eq!(native.pillar(Map::new()).to_json(), json!({ "plain": true }));
    assert!(native.ask("_return", map! { "jid" => "1", "return" => true }).is_nil());
    assert!(has_errors(&hang.join().unwrap()));
    wait_until("it to be killed", || !is_alive(site.read("pid").parse().unwrap()));

    signal(master.status().python.host.unwrap() as i32, Signal::SIGKILL);
    assert!(!has_errors(&python.pillar(map! { "trouble" => "os.environ['LEAK'] = '1'" })));
    assert!(!has_errors(&python.pillar(map! { "trouble" => "assert 'LEAK' not in os.environ" })));
}

#[test]
fn with_one_render_held_open_200_reloads_leave_everything_bounded() {
    // Every tenth round changes a setting that the plug-in host uses.
    let settings = |round: u32| {
        format!(
            "site_word: {}\nzmq_backlog: {}\nsaltern: {{python_timeout: 600}}",
            round / 10,
            1000 + round
        )
    };
    let site = site_with_trouble(&settings(0));
    let master = site.start();
    let mut held = master.minion("py1");
    let mut other = master.minion("py2");
    let trouble = site.expand("while not os.path.exists('$ROOT/go'): time.sleep(0.1)");
    let fields = map! { "grains" => map! { "trouble" => trouble } };
    let load = held.0.load("_pillar", fields).unwrap();
    let request = held.0.envelope(&load).unwrap();
    let frames =
        saltern_common::zmtp::message(&[Vec::new(), saltern_common::msgpack::encode_map(&request)]);
    saltern_tests::block_on(held.0.socket.send(&frames)).unwrap();
    wait_until("the render", || !site.read("pid").is_empty());
    let render: i32 = site.read("pid").parse().unwrap();

    let mut early_descriptors = 0;
    let mut early_memory = 0;
    for round in 1..=200 {
        let host = master.status().python.host;
        master.apply(&settings(round));
        assert_eq!(master.status().python.host == host, round % 10 != 0);
        if round == 20 {
            early_descriptors = descriptors_of(master.pid());
            early_memory = resident_bytes(master.pid());
        }
    }
    assert_eq!(other.pillar(Map::new()).field("word"), &20.into());
    // Two workers are left, this generation's host, and the held render with its own host.
    wait_until("the old hosts to go", || descendants_of(master.pid()).len() == 5);
    assert!(is_alive(render));
    assert!(std::fs::read_dir(site.path("run/saltern/hosts")).unwrap().count() == 2);
    assert!(descriptors_of(master.pid()) <= early_descriptors + 2);
    assert!(resident_bytes(master.pid()) < early_memory + (16 << 20));

    site.write("go", "");
    saltern_tests::block_on(held.0.socket.receive()).unwrap();
    let cached = saltern_store::disk::read_value(&site.path("cache/pillar/py1.p")).unwrap();
    assert_eq!(cached.to_json(), json!({ "plain": true, "word": 0 }));
}

#[test]
fn a_runner_keeps_its_slot_and_its_origin_across_an_upgrade_and_a_reload_adds_slots() {
    let settings = |slots: u32| {
        format!("reactor: [app/go: [$ROOT/go.sls]]\nsaltern: {{python_runs: {slots}}}")
    };
    let site = site_with_trouble(&settings(1));
    site.write("go.sls", "x: {runner.own.hold: [args: [name: {{ data.data.name | json }}]]}");
    site.write(
        "modules/runners/own.py",
        indoc! {"
            import os, time
            def hold(name):
                with open('$ROOT/' + name, 'w') as file: file.write(str(os.getpid()))
                time.sleep(600)"},
    );
    let master = site.start_installed();
    let mut minion = master.minion("web1");
    let events = master.events();
    let pid_of = |name: &str| wait_for(name, || site.read(name).parse::<i32>().ok());
    let wait_for_calls = |calls: (usize, usize)| {
        wait_until("the calls", || {
            let python = master.status().python;
            (python.calls_running, python.calls_waiting) == calls
        });
    };
    minion.fire("app/go", map! { "name" => "first" });
    let first = pid_of("first");
    minion.fire("app/go", map! { "name" => "second" });
    wait_for_calls((1, 1));

    master.upgrade();
    wait_for_calls((1, 1));
    master.apply(&settings(2));
    for runner in [pid_of("second"), first] {
        signal(runner, Signal::SIGKILL);
        events.next("saltern/reactor/error");
    }
    wait_for_calls((0, 0));
}
