//! Reactions: what they start, across reloads, and with hostile event data.

mod guard;
mod runner;
mod same_bus;
mod same_order;

use indoc::{formatdoc, indoc};
use saltern::client::bus;
use saltern_common::event::Event;
use saltern_common::{Map, Value, glob, map, python};
use saltern_config::yaml;
use saltern_tests::{Events, Site, Stock, block_on, identity, repository, run, wait_until};

fn site(reaction: &str) -> Site {
    let site = Site::new("reactor: [{'app/*': ['salt://react.sls']}]");
    site.write("states/react.sls", reaction);
    site
}

/// Returns the next job as `minions arguments`, or else the reactor's next error.
fn outcome(events: &Events) -> String {
    loop {
        let Event { tag, data } = events.next("salt*");
        if tag.ends_with("/new") {
            return format!(
                "{} {}",
                python::repr(data.field("minions")),
                python::repr(data.field("arg"))
            );
        }
        if tag == "saltern/reactor/error" {
            return python::str(data.field("error"));
        }
    }
}

#[test]
fn both_argument_styles_start_jobs_and_wheel_moves_keys() {
    let site = site(indoc! {"
        old:
          local.test.arg:
            - tgt: {{ data.id }}
            - arg: [{{ tag }}]
            - kwarg: {n: {{ data.data.n }}}
        new:
          local.test.arg:
            - tgt: db1,web1
            - tgt_type: list
            - args:
              - n: 2
        key:
          wheel.key.accept:
            - args:
              - match: 'new*'
    "});
    for id in ["new1", "other"] {
        site.write(&format!("pki/minions_pre/{id}"), &identity(1).public_pem);
    }
    let master = site.start();
    let [mut web, _db] = ["web1", "db1"].map(|id| master.minion(id));
    let events = master.events();
    web.fire("app/up", map! { "n" => 1 });
    assert_eq!(outcome(&events), "['db1', 'web1'] [{'n': 2, '__kwarg__': True}]");
    assert_eq!(outcome(&events), "['web1'] ['app/up', {'n': 1, '__kwarg__': True}]");
    assert_eq!(events.next("salt/key").data.text("id"), Some("new1"));
    assert_eq!(site.json(&["key", "list"])["pending"], serde_json::json!(["other"]));
}

#[test]
fn event_data_changes_neither_the_yaml_nor_the_target_unnoticed() {
    let site = site("");
    let master = site.start();
    let [mut web, _db] = ["web1", "db1"].map(|id| master.minion(id));
    let events = master.events();
    let mut react = |target: &str, argument: &str, text: &str| {
        let reaction = formatdoc! {"
            x:
              local.test.echo:
                - tgt: {target}
                - arg:
                  - {argument}
        "};
        site.write("states/react.sls", &reaction);
        web.fire("app/up", map! { "text" => text });
        outcome(&events)
    };
    let hostile = "a\n    - tgt: '*'\ny: {\"local.cmd.run\": [\\n, 'é']} # %";
    for filter in ["json", "tojson", "yaml_dquote", "yaml_encode"] {
        let job = react("web1", &format!("{{{{ data.data.text | {filter} }}}}"), hostile);
        assert_eq!(job, format!("['web1'] [{}]", python::quote(hostile)), "{filter}");
    }
    assert_eq!(
        react("web1", "{{ data.data.text | yaml_squote }}", "it's: [x"),
        "['web1'] [\"it's: [x\"]"
    );
    assert_eq!(react("web1", "{{ [data.data.text] | yaml }}", "a: [x"), "['web1'] [['a: [x']]");
    assert_eq!(react("web1", "{{ data.data.text }}", "plain-1.2"), "['web1'] ['plain-1.2']");
    for (argument, text) in [
        ("{{ data.data.text }}", hostile),
        ("'{{ data.data.text }}'", "', '"),
        ("{{ data.data.text }}", "a: b"),
    ] {
        assert!(react("web1", argument, text).contains("react.sls:5: event data"), "{text}");
    }
    for (argument, text) in [
        ("['{{ data.data.text | json }}']", "a', 'b"),
        ("echo {{ data.data.text | yaml_encode }}", "a: b"),
    ] {
        assert!(react("web1", argument, text).contains("in spite of its filter"), "{text}");
    }
    for (kind, target, text) in [
        ("pcre", "| json", "."),
        ("compound", "", "no or E@. "),
        ("compound", "| load_json | json", r#"["no", "or", "db1"]"#),
    ] {
        let target = format!("{{{{ data.data.text {target} }}}}\n    - tgt_type: {kind}");
        assert!(react(&target, "x", text).contains("a pattern in its target"), "{text}");
    }
    assert!(
        react("{{ [data.data.text] | json }}", "x", "[!\\]*").contains("a pattern in its target")
    );
    assert_eq!(react("{% set all = 'web*' %}{{ all }}", "x", "C:\\x"), "['web1'] ['x']");
    assert!(react("{{ data.data.text | json }}", "x", "*").contains("a pattern in its target"));
    assert_eq!(react("{{ data.data.text | json }}", "x", "db1"), "['db1'] ['x']");
}

#[test]
fn harmless_event_data_passes_and_only_the_target_is_judged_as_one() {
    let site = site("");
    let master = site.start();
    let [mut web, _db] = ["web1", "db1"].map(|id| master.minion(id));
    let events = master.events();
    let mut react = |target: &str, text: &str| {
        let reaction = formatdoc! {"
            x:
              local.test.echo:
                - tgt: {target}
                - arg:
                  - \"{{{{ data.data.text }}}}\"
        "};
        site.write("states/react.sls", &reaction);
        web.fire("app/up", map! { "text" => text });
        outcome(&events)
    };
    for text in ["deploy done: ok", "https://example.com/a?b=1&c=[2] #top", "it's {50%}", "*"] {
        assert_eq!(react("'*'", text), format!("['db1', 'web1'] [{}]", python::quote(text)));
    }
    assert!(react("web1", "a\"\n    - tgt: \"*").contains("react.sls:5: event data"));
    for text in ["*", "\\x2a", "[!x]b1"] {
        assert!(
            react("\"{{ data.data.text }}\"", text).contains("a pattern in its target"),
            "{text}"
        );
    }
    let compound = "{{ data.data.text | json }}\n    - tgt_type: compound";
    assert!(react(compound, "no\u{a0}or\u{a0}db1").contains("a pattern in its target"));
}

#[test]
fn a_job_gets_its_executors_and_one_broken_file_of_a_glob_costs_only_itself() {
    let site = Site::new("reactor: [{app/up: $ROOT/react/*.sls}]");
    site.write("react/a.sls", "x: [");
    site.write(
        "react/b.sls",
        "x: {local.test.ping: [tgt: web1, module_executors: [splay], \
         executor_opts: {splaytime: 3}]}",
    );
    let master = site.start();
    let (mut web, mut jobs) = master.member("web1");
    let events = master.events();
    web.fire("app/up", Map::new());
    assert!(outcome(&events).contains("a.sls:1: not valid YAML"));
    let frame = block_on(jobs.socket.receive()).unwrap();
    assert_eq!(
        jobs.open(&frame).unwrap().pick(&["module_executors", "executor_opts"]).to_json(),
        serde_json::json!({ "module_executors": ["splay"], "executor_opts": { "splaytime": 3 } })
    );
}

#[test]
fn the_map_can_be_a_file_whose_edits_need_no_reload() {
    let site = Site::new("reactor: $ROOT/map.yaml");
    for name in ["one", "two"] {
        let reaction = format!("{name}: {{local.test.echo: [tgt: web1, arg: [{name}]]}}");
        site.write(&format!("states/{name}.sls"), &reaction);
    }
    site.write("map.yaml", "\u{feff}# Début\r\n- app/up:\r\n  - salt://one.sls\r\n");
    let master = site.start();
    let mut web = master.minion("web1");
    let events = master.events();
    web.fire("app/up", Map::new());
    assert_eq!(outcome(&events), "['web1'] ['one']");

    site.write("map.yaml", "- app/up: salt://two.sls");
    web.fire("app/up", Map::new());
    assert_eq!(outcome(&events), "['web1'] ['two']");

    site.write("map.yaml", "- app/up: [");
    web.fire("app/up", Map::new());
    assert!(outcome(&events).contains("map.yaml:1: not valid YAML"));
    master.wait_for_log("no event has a reaction until it is mended");

    site.write("map.yaml", "- app/new: salt://one.sls");
    wait_until("the new tag to be seen", || {
        web.fire("app/new", Map::new());
        events.tags_until_now().iter().any(|tag| glob::matches("salt/job/*/new", tag))
    });

    site.configure("reactor: $ROOT/typo.yaml");
    site.saltern(&["reload"]).ok().says("no event will have a reaction");
}

#[test]
fn check_names_missing_files_dead_rules_and_what_could_be_refused() {
    let site =
        Site::new("reactor: [{a: ['salt://react.sls', $ROOT/gone.sls]}, {b: x.sls, c: y.sls}]");
    let reaction = |target: &str, argument: &str| {
        formatdoc! {"
            x:
              local.test.echo:
                - tgt: {target}
                - arg: [{argument}]
        "}
    };
    site.write("states/react.sls", &reaction("{{ data.id }}", "\"{{ data.msg }}\""));
    site.saltern(&["check"])
        .ok()
        .says(&site.expand("there is no reaction file `$ROOT/gone.sls`"))
        .says("has the tags `b`, `c`, so none of them has a reaction")
        .says("react.sls:3: event data is printed into this target")
        .says("react.sls:4: event data is printed here as it is");

    site.configure("reactor: $ROOT/map.yaml");
    site.saltern(&["check"]).exits(1).says("map.yaml: cannot read the reactor's map");
    site.write("map.yaml", "reactor: [a: 'salt://react.sls']");
    site.saltern(&["check"]).exits(1).says("leave out `reactor:`");
    site.write("map.yaml", "[a: 'salt://react.sls']");
    site.write("states/react.sls", &reaction("{{ [data.id] | json }}", "{{ data.msg | json }}"));
    assert!(!site.json(&["check"])["warnings"].to_string().contains("react"));
}

#[test]
fn a_key_reaction_that_salt_would_not_run_moves_no_key() {
    let site = site("");
    site.write("pki/minions_pre/new1", &identity(1).public_pem);
    site.write("pki/minions_pre/new2", "not a key");
    let master = site.start();
    let mut web = master.minion("web1");
    let events = master.events();
    for options in ["arg: [new1]", "args: [match: new1, include_accepted: true]", "args: []"] {
        site.write("states/react.sls", &format!("x: {{wheel.key.accept: [{options}]}}"));
        web.fire("app/up", Map::new());
        assert!(outcome(&events).contains("`args`"), "{options}");
    }
    site.write("states/react.sls", "x: {wheel.key.accept: [match: new*]}");
    web.fire("app/up", Map::new());
    assert_eq!(
        events.next("salt/wheel/*/ret").data.field("return").to_json(),
        serde_json::json!({ "minions": ["new1"], "minions_pre": ["new2"] })
    );
}

#[test]
fn event_data_of_another_shape_deletes_no_other_key() {
    let site = site("x: {wheel.key.delete: [match: {{ data.data.id | json }}]}");
    for id in ["a", "b"] {
        site.write(&format!("pki/minions_pre/{id}"), &identity(1).public_pem);
    }
    let master = site.start();
    let mut web = master.minion("web1");
    let events = master.events();
    for id in ["{k: ',*,'}", "[[a-z]]"] {
        web.fire("app/up", map! { "id" => yaml::parse(id).unwrap() });
        assert!(outcome(&events).contains("`match` must be a glob"), "{id}");
    }
    site.write(
        "states/react.sls",
        "x: {wheel.key.delete_dict: [match: {minions_pre: {{ data.data.id | json }} }]}",
    );
    web.fire("app/up", map! { "id" => "a,b" });
    events.next("salt/wheel/*/ret");
    assert_eq!(site.json(&["key", "list"])["pending"], serde_json::json!(["a", "b"]));
}

#[test]
fn salt_renders_under_allow_undefined_and_is_still_guarded() {
    let site = Stock::V3008
        .plugin_site("allow_undefined: true\nreactor: [{'app/*': ['salt://react.sls']}]");
    site.write(
        "states/react.sls",
        "x: {local.test.echo: [tgt: web1, arg: [\"a{{ data.absent }}: {{ data.data.x }}\"]]}",
    );
    let master = site.start();
    let mut web = master.minion("web1");
    let events = master.events();
    web.fire("app/up", map! { "x" => "b" });
    assert_eq!(outcome(&events), "['web1'] ['a: b']");
    // A key that is not text hides nothing from the guard.
    let hidden = map! { Value::from(vec![0xff_u8]) => "\", \"b" };
    for x in [Value::from("\", \"b"), hidden.into()] {
        web.fire("app/up", map! { "x" => &x });
        assert!(outcome(&events).contains("event data"), "{x:?}");
    }
}

#[test]
fn failed_states_are_announced_when_results_come_in_a_list() {
    let site = Site::new("");
    let master = site.start();
    let mut web = master.minion("web1");
    let events = master.events();
    let load = yaml::parse(
        "{jid: '1', fun: [test.ping, state.sls], retcode: [0, 2], \
         return: [true, {'pkg_|-a_|-a_|-latest': {result: false}}]}",
    );
    web.ask("_return", load.unwrap().into_map().unwrap());
    assert_eq!(events.next("pkg.latest").data.field("retcode"), &2.into());
    assert_eq!(
        events.next("salt/job/1/sub/web1/error/state.sls").data.text("fun"),
        Some("state.sls")
    );
}

#[test]
fn across_reloads_each_event_is_handled_by_exactly_one_generation() {
    let settings = |side: usize| format!("reactor: [{{'app/*': [$ROOT/{side}.sls]}}]");
    let site = Site::new(&settings(0));
    for side in 0..2 {
        site.write(
            &format!("{side}.sls"),
            &format!("x: {{local.test.arg: [tgt: web1, arg: [{{{{ data.n }}}}, {side}]]}}"),
        );
    }
    let master = site.start();
    let _minion = master.minion("web1");
    let events = master.events();
    let addresses = master.addresses();
    for round in 0..20 {
        bus::fire(
            &addresses,
            (0..20).map(|n| Event::new("app/up", map! { "n" => round as u32 * 20 + n })),
        )
        .unwrap();
        master.apply(&settings((round + 1) % 2));
    }
    let argument = |event: &Event, index: usize| {
        event.data.field("arg").as_list().unwrap()[index].as_int::<u32>().unwrap()
    };
    let jobs: Vec<_> = (0..400).map(|_| events.next("salt/job/*/new")).collect();
    let mut numbers: Vec<_> = jobs.iter().map(|job| argument(job, 0)).collect();
    numbers.sort_unstable();
    assert_eq!(numbers, Vec::from_iter(0..400));
    assert!((0..2).all(|side| jobs.iter().any(|job| argument(job, 1) == side)));
    wait_until("the reactor to rest", || master.status().requests_in_flight == 0);
    assert!(!events.tags_until_now().iter().any(|tag| tag.ends_with("/new")));
}

#[test]
fn a_loop_is_slowed_and_reported() {
    let site = Site::new("auto_accept: true\nreactor: [{'salt/job/*/ret/*': [$ROOT/again.sls]}]");
    site.write("again.sls", "x: {local.test.ping: [tgt: m1]}");
    let master = site.start();
    let _swarm = master.swarm(1, None);
    let events = master.events();
    master.ping("m1");
    assert!(events.next("saltern/reactor/loop").data.text("event").unwrap().ends_with("/ret/m1"));
    site.saltern(&["status"]).ok().says("is being slowed");
}

#[test]
fn a_peer_runs_what_it_is_granted_reads_only_its_own_jobs_and_loses_both_at_a_reload() {
    let site = Site::new("peer: {'web.*': [test.ping, {'db*': [pkg.*]}]}");
    let master = site.start();
    let [mut web, mut db] = ["web1", "db1"].map(|id| master.minion(id));
    let job = |target: &str, function: &str| {
        map! {
            "tgt" => target,
            "fun" => function,
            "arg" => Value::List(vec![]),
        }
    };
    let nothing = Value::from(Map::new());
    for (target, function) in
        [("*", "pkg.upgrade"), ("db1", "cmd.run"), ("db1", "saltutil.find_job")]
    {
        assert_eq!(web.ask("minion_pub", job(target, function)), nothing, "{function}");
    }
    assert_eq!(db.ask("minion_pub", job("web1", "test.ping")), nothing);

    let jid = map! { "jid" => web.ask("minion_pub", job("db1", "pkg.upgrade")).field("jid") };
    db.ask("_return", map! { "jid" => jid.field("jid"), "return" => "done" });
    assert_eq!(web.ask("pub_ret", jid.clone()), map! { "db1" => map! { "ret" => "done" } }.into());
    assert_eq!(db.ask("pub_ret", jid), nothing);
    master.apply("");
    assert_eq!(web.ask("minion_pub", job("db1", "test.ping")), nothing);
}

/// Puts questions to `oracle/reactions.py`.
fn ask_salt(stock: Stock, site: &Site, questions: &[serde_json::Value]) -> Vec<serde_json::Value> {
    std::fs::write(site.path("questions"), serde_json::to_vec(questions).unwrap()).unwrap();
    let mut oracle = stock.command("python");
    oracle.arg(repository().join("tests/oracle/reactions.py")).arg(site.path("etc"));
    oracle.stdin(std::fs::File::open(site.path("questions")).unwrap());
    serde_json::from_value(run(&mut oracle).ok().json()).unwrap()
}
