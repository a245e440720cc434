//! The host stays warm, and still nothing of one pillar reaches another.

use std::thread;

use indoc::indoc;
use nix::sys::signal::Signal;
use saltern_common::{Map, map};
use saltern_tests::{Stock, is_alive, on_both_series, signal, wait_for, wait_until};
use serde_json::json;

on_both_series!(no_state_of_a_plugin_reaches_the_next_minion_and_an_edit_counts_at_once);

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
    // For a returner, the host itself runs the master's grains, and so imports the helper.
    let site = stock.plugin_site(indoc! {"
        site_list: []
        ext_pillar: [hoarder: {in_arguments: []}]
        event_return: nowhere
    "});
    site.write("modules/returners/nowhere.py", "def event_return(events):\n    pass");
    site.write("modules/grains/own.py", "import helper\ndef own():\n    return {}");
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

/// On Python 3.14, Salt's own use of `multiprocessing` starts such a helper.
#[test]
fn a_host_ends_although_a_helper_of_a_library_waits_for_it() {
    let site = Stock::V3006.plugin_site("event_return: nowhere");
    site.write("modules/returners/nowhere.py", "def event_return(events):\n    pass");
    site.write(
        "modules/grains/own.py",
        indoc! {"
            import builtins, subprocess
            builtins.helper = subprocess.Popen(['/bin/cat'], stdin=subprocess.PIPE)
        "},
    );
    let master = site.start();
    let host = wait_for("the host", || master.status().python.host);
    master.apply("");
    wait_until("the old host to end", || !is_alive(host as i32));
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
