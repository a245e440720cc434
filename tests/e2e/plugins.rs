//! Salt's own plug-ins, and a site's, behind saltern.

use indoc::{formatdoc, indoc};
use saltern_common::{Map, Value, map};
use saltern_tests::on_both_series;
use saltern_tests::{Keyring, Repository, Site, Stock, has, is_alive, wait_for, wait_until};
use serde_json::json;

on_both_series!(
    pillars_outside_the_subset_are_salts,
    secrets_come_from_gpg_and_sdb,
    tops_the_pillar_cache_and_peer_runners_work,
    reactions_run_orchestrations_that_outlive_a_reload_and_an_upgrade,
    engines_and_the_schedule_restart_only_for_their_own_settings,
);

fn pillars_outside_the_subset_are_salts(stock: Stock) {
    let site = stock.plugin_site("");
    site.write("pillar/top.sls", "base: {'*': [plain], 'py*': [code, call]}");
    site.write("pillar/plain.sls", "plain: {{ grains.os }}");
    site.write(
        "pillar/code.sls",
        indoc! {"
            #!py
            def run():
                return {'code': [__grains__['id'], 1.5, None, 'é']}"},
    );
    site.write("pillar/call.sls", "call: {{ salt['cmd.run']('echo hello') }}");
    site.write(
        "modules/pillar/own.py",
        "def ext_pillar(minion, pillar, word):\n    return {word: sorted(pillar)}",
    );
    Repository::new(
        &site,
        "repo",
        &[("top.sls", "base: {'*': [git]}"), ("git.sls", "git: {{ grains.os }}")],
    );
    let master = site.start();
    let [mut native, mut python] = ["native1", "py1"].map(|id| master.minion(id));
    let grains = || map! { "os" => "Debian" };
    let stock_pillar = |id: &str| {
        let question = json!({
            "ask": "pillar",
            "directory": site.path("etc"),
            "minion": id,
            "grains": grains().to_json(),
        });
        stock.ask(&[question]).remove(0)
    };

    assert_eq!(native.pillar(grains()).to_json(), json!({ "plain": "Debian" }));
    assert_eq!(master.status().python.host, None, "no Python runs until a file needs it");
    let pillar = python.pillar(grains()).to_json();
    assert_eq!(pillar, stock_pillar("py1"));
    assert_eq!(pillar["call"], json!("hello"));
    assert_eq!(site.json(&["pillar", "show", "py1"])["renderer"], "python");
    let verified = site.json(&["pillar", "verify"]);
    assert_eq!(verified["same"], json!(["native1", "py1"]));
    assert_eq!(verified["python"], json!({ "code.sls: saltern cannot render with `py`": ["py1"] }));

    // A site's module takes the place of saltern's, as it would of Salt's.
    site.write("pillar/plain.sls", "plain: {{ salt['grains.get']('os') }}");
    site.write("modules/modules/grains.py", "def get(key):\n    return 'other'");
    assert_eq!(native.pillar(grains()).to_json(), json!({ "plain": "other" }));
    site.write("pillar/call.sls", "call: {{ salt['random.rand_int'](1, 1000000000000000) }}");
    site.saltern(&["pillar", "verify", "py*"]).exits(1).says("py1 differs in: call");

    master.apply(
        "ext_pillar: [{cmd_yaml: 'echo \"id: %s\"'}, {git: ['master file://$ROOT/repo']}, \
         {own: seen}]",
    );
    let pillar = native.pillar(grains()).to_json();
    assert_eq!(pillar, stock_pillar("native1"));
    assert_eq!(pillar["seen"], json!(["git", "id", "plain"]));
}

fn secrets_come_from_gpg_and_sdb(stock: Stock) {
    if !has(&["gpg"]) {
        return;
    }
    let site = stock.plugin_site("");
    let keyring = Keyring::new(&site, "etc/gpgkeys", "future-default");
    let sealed = keyring.encrypt("hunter2");
    site.write("pillar/top.sls", "base: {'*': [a, b, c]}");
    site.write("pillar/a.sls", &format!("#!yaml|gpg\nshebang: {sealed}"));
    site.write("pillar/b.sls", &format!("later: {{inner: {sealed}}}"));
    site.write("pillar/c.sls", "looked_up: {{ opts['site_word'] }}");
    site.write("vault.yaml", "word: swordfish");
    let master = site.start();
    let mut minion = master.minion("web1");
    let sdb = "vault: {driver: yaml, files: [$ROOT/vault.yaml]}\nsite_word: sdb://vault/word\n";
    site.configure(&format!("decrypt_pillar: [later]\n{sdb}master_id: sdb://vault/word"));
    let shown = [&["reload"][..], &["config", "show", "--all"], &["config", "history"]]
        .map(|command| site.saltern(command).ok().out);
    let expected =
        json!({ "shebang": "hunter2", "later": { "inner": "hunter2" }, "looked_up": "swordfish" });
    assert_eq!(minion.pillar(Map::new()).to_json(), expected);
    let mut jobs = minion.subscribe("");
    master.ping("*");
    assert_eq!(
        saltern_tests::block_on(jobs.next_job()).unwrap().text("master_id"),
        Some("swordfish")
    );
    assert!(!(shown.concat() + &master.daemon.output()).contains("swordfish"));

    master.apply(&format!("decrypt_pillar: [later]\n{sdb}"));
    site.write("vault.yaml", "word: rotated");
    site.saltern(&["reload"]).ok().says("site_word: ******** -> ********");
    assert_eq!(minion.pillar(Map::new()).field("looked_up"), &"rotated".into());
    site.configure(&format!("{sdb}master_id: sdb://vault/missing"));
    site.saltern(&["reload"]).exits(1).says("`master_id`: this `sdb://` value was not found");
}

fn tops_the_pillar_cache_and_peer_runners_work(stock: Stock) {
    let site = stock.plugin_site(indoc! {"
        master_tops: {own: true}
        ext_pillar: [own: null]
        pillar_cache: true
        peer_run: {web1: [test.arg]}"});
    site.write(
        "modules/tops/own.py",
        "def top(opts, grains):\n    return {'base': [opts['id'], grains['role']]}",
    );
    site.write(
        "modules/pillar/own.py",
        "def ext_pillar(minion, pillar, _):\n    return {'n': open('$ROOT/n').read()}",
    );
    let master = site.start();
    let [mut web, mut db] = ["web1", "db1"].map(|id| master.minion(id));
    let claims = map! { "opts" => map! { "id" => "db1", "grains" => map! { "role" => "front" } } };
    assert_eq!(web.ask("_master_tops", claims).to_json(), json!({ "base": ["web1", "front"] }));

    let mut fetch = |number: &str, clean_cache: bool| {
        site.write("n", number);
        let load = map! { "grains" => Map::new(), "clean_cache" => clean_cache };
        web.ask("_pillar", load).to_json()["n"].take()
    };
    assert_eq!([fetch("1", false), fetch("2", false), fetch("3", true)], ["1", "1", "3"]);
    stock.run(&site, "salt-run", &["pillar.clear_pillar_cache"]).ok();
    assert_eq!(fetch("4", false), "4");

    let call = |function: &str| map! { "fun" => function, "arg" => Value::from_iter(["1", "k=v"]) };
    assert_eq!(
        web.ask("minion_runner", call("test.arg")).to_json(),
        json!({ "args": [1], "kwargs": { "k": "v" } })
    );
    assert_eq!(
        [web.ask("minion_runner", call("salt.cmd")), db.ask("minion_runner", call("test.arg"))],
        [Map::new().into(), Map::new().into()]
    );
}

fn reactions_run_orchestrations_that_outlive_a_reload_and_an_upgrade(stock: Stock) {
    let settings = "auto_accept: true\n\
        reactor: [{app/up: [$ROOT/up.sls]}, {app/py: [$ROOT/py.sls]}, \
        {app/say: [$ROOT/say.sls]}]\n";
    let site = stock.plugin_site(settings);
    site.write(
        "up.sls",
        "x: {runner.state.orchestrate: [args: [mods: orch, \
         pillar: {to: {{ data.data.to | json }} }]]}",
    );
    site.write(
        "py.sls",
        indoc! {"
            #!py
            def run():
                return {'x': {'wheel.key.list': [{'match': 'accepted'}]}}"},
    );
    site.write(
        "say.sls",
        "x: {local.test.echo: [tgt: m1, arg: [{{ salt['test.echo'](data.data.text) }}]]}",
    );
    site.write(
        "states/orch.sls",
        "wait: {cmd.run: [name: 'echo > $ROOT/began; \
         until [ -e $ROOT/go ]; do sleep 0.1; done', shell: /bin/sh]}\n\
         test.ping: {salt.function: [tgt: {{ pillar.to }}, require: [wait]]}",
    );
    let master = site.start();
    let _swarm = master.swarm(1, None);
    let mut web = master.minion("web1");
    let events = master.events();

    web.fire("app/py", Map::new());
    assert_eq!(
        events.next("salt/wheel/*/ret").data.field("return").to_json(),
        json!({ "minions": ["m1", "web1"] })
    );
    web.fire("app/say", map! { "text" => "plain" });
    assert_eq!(events.next("salt/job/*/new").data.field("arg").to_json(), json!(["plain"]));
    web.fire("app/say", map! { "text" => "a], tgt: '*', z: [" });
    let next_error = || events.next("saltern/reactor/error").data.text("error").unwrap().to_owned();
    assert!(next_error().contains("would be read as YAML"));

    site.write("say.sls", "x: {runner.state.orchestrate: [mod: typo]}");
    web.fire("app/say", Map::new());
    assert!(next_error().contains("takes at least 1 argument"));

    web.fire("app/up", map! { "to" => "m1" });
    wait_until("the orchestration to begin", || site.path("began").exists());
    let old_host = master.status().python.host.unwrap() as i32;
    master.apply(&format!("{settings}timeout: 7"));
    assert_ne!(master.status().python.host, Some(old_host as u32));
    master.upgrade();
    site.write("etc/master", "broken: [");
    site.write("go", "");
    let result = events.next("salt/run/*/ret").data;
    assert_eq!(result.field("return").field("retcode"), &0.into(), "{}", result.to_json());
    wait_until("the old host to drain", || !is_alive(old_host));
}

fn engines_and_the_schedule_restart_only_for_their_own_settings(stock: Stock) {
    let settings = |word: &str| {
        formatdoc! {"
            engines: [{{a: {{engine_module: own, word: {word}}}}}, {{own: {{word: fixed}}}}]
            schedule: {{tick: {{function: own.say, seconds: 1}}}}
            site_word: {word}"}
    };
    let site = stock.plugin_site(&settings("one"));
    let fire = "salt.utils.event.get_master_event(__opts__, __opts__['sock_dir'], \
        listen=False).fire_event";
    site.write(
        "modules/runners/own.py",
        &formatdoc! {"
            import salt.utils.event
            def say():
                {fire}({{}}, 'said/' + __opts__['site_word'])"},
    );
    site.write(
        "modules/engines/own.py",
        &formatdoc! {"
            import time, salt.utils.event
            def start(word):
                while True:
                    {fire}({{}}, 'engine/' + word)
                    time.sleep(0.5)"},
    );
    let master = site.start();
    let events = master.events();
    let pid = |name: &str| {
        wait_for(name, || {
            master.status().python.services.iter().find(|service| service.name == name)?.pid
        }) as i32
    };
    for tag in ["engine/one", "engine/fixed", "said/one"] {
        events.next(tag);
    }
    let before = ["engine a", "engine own", "schedule"].map(pid);

    master.apply(&settings("two"));
    for tag in ["engine/two", "said/two"] {
        events.next(tag);
    }
    assert_eq!(before.map(is_alive), [false, true, true]);
    assert_eq!(pid("engine own"), before[1]);

    saltern_tests::signal(before[1], nix::sys::signal::Signal::SIGKILL);
    wait_until("the engine to be replaced", || pid("engine own") != before[1]);
    let last = pid("engine own");
    drop(master);
    wait_until("the engine to go with the master", || !is_alive(last));
}

#[test]
fn without_python_check_names_the_setting_or_file_and_the_remedy() {
    let site = Site::new("external_auth: {pam: {ann: [test.*]}}");
    site.saltern(&["check"])
        .exits(1)
        .says("`external_auth` needs Salt's Python, and there is none; install Salt");
    site.configure("engines: [x]\nevent_return: y\nschedule: {a: {function: b.c, seconds: 1}}");
    site.start().wait_for_log("`engines` needs Salt's Python");
    site.configure("reactor: [{a: ['salt://r.sls']}]");
    site.write("states/r.sls", "x:\n  runner.jobs.active: []");
    site.write(
        "pillar/a/init.sls",
        "a: {{ salt['grains.get']('a') }}\nb: {{ salt['mine.get']('*', 'b') }}",
    );
    site.saltern(&["check"])
        .exits(1)
        .says("r.sls:2: `runner.jobs.active` needs")
        .says("init.sls:2: `salt['mine.get']` needs");
    site.configure("peer_run: {a: [b]}\nsaltern: {python: /bin/false}");
    site.saltern(&["check"]).exits(1).says("`saltern.python` must be a Python that has Salt");
}

#[test]
fn an_engine_is_on_the_bus_before_the_first_minion_is_served() {
    let site = Stock::V3008.plugin_site("engines: [listener]");
    site.write(
        "modules/engines/listener.py",
        indoc! {"
            import signal, socket, time
            def start():
                time.sleep(0.5)
                bus = socket.socket(socket.AF_UNIX)
                bus.connect('$ROOT/run/master_event_pub.ipc')
                signal.pause()
        "},
    );
    assert_eq!(site.start().status().event_readers, 1);
}
