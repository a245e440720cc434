//! A process does another pillar only if the last has left nothing in it.

use std::collections::HashSet;

use indoc::indoc;
use saltern_common::map;
use saltern_tests::{Master, Site, Stock, on_both_series, wait_for, wait_until};
use serde_json::{Value as Json, json};

on_both_series!(a_process_serves_again_only_if_nothing_is_left_in_it);

const SETTINGS: &str = "ext_pillar: [own: [{word: given}]]\nsite_list: []";

/// This runs the minion's grain `deed`, and returns `seen` and its process.
const PLUGIN: &str = indoc! {"
    import builtins, json, logging, os, random, re, socket, sys
    had_library = 'wave' in sys.modules
    import helper, wave
    log = logging.getLogger(__name__)
    kept = []
    def ext_pillar(minion, pillar, argument):
        log.debug('for %s', re.sub('[0-9]', '', minion))
        scope = {**globals(), 'minion': minion, 'argument': argument}
        exec(__grains__.get('deed', ''), scope)
        return {'pid': os.getpid(), 'had_library': had_library, 'seen': scope.get('seen')}
"};

/// Each has a way to leave something, and a test for it.
const LEFTOVERS: [(&str, &str); 8] = [
    ("wave.__all__.append(minion)", "'db1' in wave.__all__"),
    ("wave.__all__[0] = minion", "'db1' in wave.__all__"),
    ("json.JSONEncoder.item_separator = minion", "json.JSONEncoder.item_separator == 'db1'"),
    ("builtins.flag = True", "hasattr(builtins, 'flag')"),
    ("wave.open = wave.Error", "wave.open is wave.Error"),
    ("del os.environ['PATH']", "'PATH' not in os.environ"),
    ("os.chdir('/tmp')", "os.getcwd() == '/tmp'"),
    ("socket.setdefaulttimeout(50)", "socket.getdefaulttimeout() == 50"),
];

/// With one render at a time, each pillar waits until the spare is ready again.
fn site_with_deeds(stock: Stock) -> Site {
    let site = stock.plugin_site(&format!("{SETTINGS}\nsaltern: {{python_renders: 1}}"));
    site.write("modules/utils/helper.py", "import logging\nlogging.getLogger(__name__)\nkept = []");
    site.write("modules/pillar/own.py", PLUGIN);
    site
}

fn after_deed(master: &Master<'_>, id: &str, deed: &str) -> Json {
    let pillar = master.minion(id).pillar(map! { "deed" => deed }).to_json();
    assert!(pillar["_errors"].is_null(), "{pillar}");
    pillar
}

/// Returns three pillars of one process, whose next pillar is therefore not traced.
fn three_in_one_process(master: &Master<'_>, deed: &str) -> [Json; 3] {
    wait_for("a process to be used again", || {
        let pillars = ["web1", "web2", "web3"].map(|id| after_deed(master, id, deed));
        pillars.iter().all(|pillar| pillar["pid"] == pillars[0]["pid"]).then_some(pillars)
    })
}

fn a_process_serves_again_only_if_nothing_is_left_in_it(stock: Stock) {
    let site = site_with_deeds(stock);
    let master = site.start();
    assert_eq!(after_deed(&master, "web1", "")["had_library"], false);
    assert_eq!(three_in_one_process(&master, "")[0]["had_library"], true);

    // saltern puts these back, so the process goes on.
    let deed = indoc! {"
        seen = [kept, helper.kept, __opts__['site_list'], __context__.setdefault('a', [])]
        for place in seen: place.append(minion)
        seen.append(argument.pop('word'))
    "};
    let [_, _, third] = three_in_one_process(&master, deed);
    assert_eq!(third["seen"], json!([["web3"], ["web3"], ["web3"], ["web3"], "given"]));
    let [_, second, third] =
        three_in_one_process(&master, "seen = random.random(); random.seed(1)");
    assert_ne!(second["seen"], third["seen"]);

    for (number, (leave, look)) in LEFTOVERS.into_iter().enumerate() {
        wait_until("a spare to do the deed", || {
            let [warm, ..] = three_in_one_process(&master, "");
            after_deed(&master, "db1", leave)["pid"] == warm["pid"]
        });
        let next = after_deed(&master, "db2", &format!("seen = {look}"));
        assert_eq!(next["seen"], false, "{leave}");
        // After a change among the modules, the host starts its next spare at once.
        site.write(&format!("modules/pillar/other{number}.py"), "");
    }
}

#[test]
fn what_a_first_pillar_leaves_is_traced_and_python_reuse_turns_spares_off() {
    let site = site_with_deeds(Stock::V3006);
    site.write("etc/master.d/log.conf", "log_level: debug");
    let master = site.start();
    wait_until("a spare to be found unclean", || {
        let deed = "seen = wave.__all__[0]; wave.__all__[0] = minion";
        assert_ne!(after_deed(&master, "db1", deed)["seen"], "db1");
        master.daemon.output().contains("not used again, because objects are left from")
    });

    site.write("modules/pillar/other.py", "");
    three_in_one_process(&master, "");
    master.apply(&format!("{SETTINGS}\nsaltern: {{python_reuse: false}}"));
    let pids: HashSet<_> = (0..30).map(|_| after_deed(&master, "web1", "")["pid"].take()).collect();
    assert_eq!(pids.len(), 30);
}

/// A library may connect, start a thread or draw a seed as it loads.
#[test]
fn no_two_processes_share_an_import_of_a_library_that_is_not_salts() {
    let site = site_with_deeds(Stock::V3006);
    let master = site.start();
    // The tests' copy of Salt has this installed, and does not load it by itself.
    let deed = "seen = 'psycopg2' in sys.modules; import psycopg2";
    assert_eq!(after_deed(&master, "web1", deed)["seen"], false);
    let [in_spare, ..] = three_in_one_process(&master, deed);
    assert_eq!(in_spare["seen"], true);

    let host = master.status().python.host.unwrap();
    let mapped = std::fs::read_to_string(format!("/proc/{host}/maps")).unwrap();
    assert!(!mapped.contains("psycopg2"));
}
