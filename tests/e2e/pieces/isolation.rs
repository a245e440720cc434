//! The host stays warm, and still nothing of one pillar reaches another.

use std::collections::HashSet;
use std::thread;

use indoc::indoc;
use nix::sys::signal::Signal;
use saltern_common::{Map, map};
use saltern_tests::{Master, Site, Stock, on_both_series, signal, wait_for, wait_until};
use serde_json::{Value as Json, json};

on_both_series!(
    no_state_of_a_plugin_reaches_the_next_minion_and_an_edit_counts_at_once,
    a_process_serves_again_only_if_nothing_is_left_in_it
);

const HOARDER: &str = indoc! {"
    import builtins, os, wave
    import helper
    in_global = []

    def keep(place):
        place.append(__grains__['id'])
        return list(place)

    def ext_pillar(minion, pillar, in_arguments, in_default=[]):
        places = [
            in_global,
            in_arguments,
            in_default,
            helper.in_helper,
            __context__.setdefault('kept', []),
            __opts__['site_list'],
            vars(builtins).setdefault('kept', []),
            vars(wave).setdefault('kept', []),
        ]
        return {'kept': [keep(place) for place in places], 'word': helper.WORD + '-edition1'}
"};

fn no_state_of_a_plugin_reaches_the_next_minion_and_an_edit_counts_at_once(stock: Stock) {
    let site = stock.plugin_site("site_list: []\next_pillar: [hoarder: {in_arguments: []}]");
    site.write("modules/pillar/hoarder.py", HOARDER);
    site.write("modules/utils/helper.py", "WORD = 'first'\nin_helper = []");
    site.write("pillar/top.sls", "base: {'*': [a]}");
    site.write("pillar/a.sls", "a: {{ salt['test.echo']('stock') }}");
    let master = site.start();
    let ask = |id: &str| master.minion(id).pillar(Map::new()).to_json();

    thread::scope(|scope| {
        for id in ["web1", "web2", "web3", "web4"] {
            scope.spawn(move || {
                for _ in 0..3 {
                    assert_eq!(ask(id)["kept"], json!(vec![[id]; 8]));
                }
            });
        }
    });

    site.write("modules/pillar/hoarder.py", &HOARDER.replace("edition1", "edition-two"));
    site.write("modules/utils/helper.py", "WORD = 'the second'\nin_helper = []");
    site.write("modules/modules/test.py", "def echo(text):\n    return 'own'");
    let pillar = ask("web1");
    assert_eq!([&pillar["word"], &pillar["a"]], ["the second-edition-two", "own"]);
}

/// The external pillar runs the minion's grain `deed`, and returns `seen` and its process.
fn site_with_deeds(stock: Stock, settings: &str) -> Site {
    let site = stock.plugin_site(&format!("ext_pillar: [own: [[]]]\nsite_list: []\n{settings}"));
    site.write("modules/utils/helper.py", "kept = []");
    site.write(
        "modules/pillar/own.py",
        indoc! {"
            import builtins, logging, os, re, sys
            had_library = 'wave' in sys.modules
            import helper, wave
            log = logging.getLogger(__name__)
            kept = []
            def ext_pillar(minion, pillar, argument):
                log.debug('for %s', re.sub('[0-9]', '', minion))
                scope = {**globals(), 'minion': minion, 'argument': argument}
                exec(__grains__.get('deed', ''), scope)
                return {'pid': os.getpid(), 'had_library': had_library, 'seen': scope.get('seen')}"},
    );
    site
}

fn after_deed(master: &Master<'_>, id: &str, deed: &str) -> Json {
    let pillar = master.minion(id).pillar(map! { "deed" => deed }).to_json();
    assert!(pillar["_errors"].is_null(), "{pillar}");
    pillar
}

fn process_that_is_used_again(master: &Master<'_>) -> Json {
    wait_for("a process to be used again", || {
        // The first two pillars of a process have a stricter test than the later ones.
        let [first, _, third] = ["web1", "web2", "web3"].map(|id| after_deed(master, id, ""));
        (first["pid"] == third["pid"]).then_some(third)
    })
}

fn a_process_serves_again_only_if_nothing_is_left_in_it(stock: Stock) {
    let site = site_with_deeds(stock, "");
    let master = site.start();
    assert_eq!(after_deed(&master, "web1", "")["had_library"], false);
    let warm = process_that_is_used_again(&master);
    assert_eq!(warm["had_library"], true);

    // saltern puts these back, so the process goes on.
    let lists = "kept, helper.kept, __opts__['site_list'], __context__.setdefault('a', [])";
    let deed = format!("seen = [{lists}]\nfor place in seen: place.append(minion)");
    wait_until("one process to have both", || {
        let [first, second] = ["db1", "db2"].map(|id| after_deed(&master, id, &deed));
        assert_eq!(
            [&first["seen"], &second["seen"]],
            [&json!(vec![["db1"]; 4]), &json!(vec![["db2"]; 4])]
        );
        first["pid"] == second["pid"]
    });

    let deed = "import random\nseen = random.random()\nrandom.seed(1)";
    wait_until("one process to draw three numbers", || {
        let [first, second, third] = [(); 3].map(|()| after_deed(&master, "db1", deed));
        assert_ne!(second["seen"], third["seen"]);
        first["pid"] == third["pid"]
    });

    // These stay, so the process ends, whether that was its first pillar or a later one.
    for (leave, look) in [
        ("wave.__all__.append(minion)", "'db1' in wave.__all__"),
        ("builtins.flag = True", "hasattr(builtins, 'flag')"),
        ("wave.WAVE_FORMAT_PCM = 2", "wave.WAVE_FORMAT_PCM == 2"),
        ("os.environ['LEAK'] = minion", "'LEAK' in os.environ"),
        ("os.chdir('/tmp')", "os.getcwd() == '/tmp'"),
        ("wave.Wave_read.last = [minion]", "hasattr(wave.Wave_read, 'last')"),
    ] {
        process_that_is_used_again(&master);
        let deed = format!("seen = {look}\n{leave}");
        let pillars = [(); 3].map(|()| after_deed(&master, "db1", &deed));
        assert!(pillars.iter().all(|pillar| pillar["seen"] == false), "{leave}");
        // After a change among the modules, the host tests its next fork at once.
        site.write(&format!("modules/pillar/{}.py", pillars[0]["pid"]), "");
    }
}

#[test]
fn without_python_reuse_each_pillar_has_a_new_process() {
    let site = site_with_deeds(Stock::V3006, "");
    let master = site.start();
    process_that_is_used_again(&master);
    master.apply("ext_pillar: [own: [[]]]\nsite_list: []\nsaltern: {python_reuse: false}");
    let pids: HashSet<_> = (0..8).map(|_| after_deed(&master, "web1", "")["pid"].take()).collect();
    assert_eq!(pids.len(), 8);
}

#[test]
fn a_pillar_whose_worker_dies_while_it_waits_for_python_is_begun_again() {
    let site = Stock::V3006.plugin_site("ext_pillar: [own: 1]\nsaltern: {python_renders: 2}");
    site.write(
        "modules/pillar/own.py",
        indoc! {"
            import os, time
            def ext_pillar(minion, pillar, _):
                if not os.path.exists('$ROOT/pid'):
                    open('$ROOT/pid', 'w').write(str(os.getpid()))
                    time.sleep(600)
                return {'done': True}"},
    );
    let master = site.start();
    let mut minion = master.minion("web1");
    let asking = thread::spawn(move || minion.pillar(Map::new()));
    wait_for("the plug-in", || site.read("pid").parse::<i32>().ok());
    for worker in master.workers() {
        signal(worker, Signal::SIGKILL);
    }
    assert_eq!(asking.join().unwrap(), map! { "done" => true }.into());
}

#[test]
fn a_sites_own_module_takes_the_place_of_a_native_function() {
    let site = Stock::V3006.plugin_site("");
    site.write("pillar/top.sls", "base: {'*': [a]}");
    site.write(
        "pillar/a.sls",
        "{% do salt.log.error('once\nsecret') %}a: {{ salt.file.file_exists('/') }}",
    );
    let master = site.start();
    let mut minion = master.minion("web1");
    assert_eq!(minion.pillar(Map::new()).to_json(), json!({ "a": false }));
    assert_eq!(master.status().python.host, None);

    site.write("modules/modules/file.py", "def file_exists(path):\n    return 'own'");
    assert_eq!(master.minion("web2").pillar(Map::new()).to_json(), json!({ "a": "own" }));
    master.wait_for_log("pillar of web2: once");
    let log = master.daemon.output();
    assert!(log.matches("once").count() == 2 && !log.contains("secret"), "{log}");
}
