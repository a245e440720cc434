//! Reactions: what they start, across reloads, and with hostile event data.

use saltern::client::bus;
use saltern_common::event::Event;
use saltern_common::{Map, Value, map, python};
use saltern_tests::{Events, Site, identity, wait_until};

fn site(reaction: &str) -> Site {
    let site = Site::new("reactor: [{'app/*': ['salt://react.sls']}]");
    site.write("states/react.sls", reaction);
    site
}

/// The next job as `minions arguments`, or else the next complaint of the reactor's.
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
    let site = site(
        "old:\n  local.test.arg:\n    - tgt: {{ data.id }}\n    - arg: [{{ tag }}]\n    - kwarg: {n: {{ data.data.n }}}\n\
        new:\n  local.test.arg:\n    - tgt: db1,web1\n    - tgt_type: list\n    - args:\n      - n: 2\n\
        key:\n  wheel.key.accept:\n    - args:\n      - match: 'new*'\n",
    );
    ["new1", "other"]
        .iter()
        .for_each(|id| site.write(&format!("pki/minions_pre/{id}"), &identity(1).public_pem));
    let master = site.start();
    let ([mut web, _db], events) = (["web1", "db1"].map(|id| master.minion(id)), master.events());
    web.fire("app/up", map! { "n" => 1 });
    assert_eq!(outcome(&events), "['web1'] ['app/up', {'n': 1, '__kwarg__': True}]");
    assert_eq!(outcome(&events), "['db1', 'web1'] [{'n': 2, '__kwarg__': True}]");
    assert_eq!(events.next("salt/key").data.text("id"), Some("new1"));
    assert_eq!(site.json(&["key", "list"])["pending"], serde_json::json!(["other"]));
}

#[test]
fn event_data_changes_neither_the_yaml_nor_the_target_unnoticed() {
    let site = site("");
    let master = site.start();
    let ([mut web, _db], events) = (["web1", "db1"].map(|id| master.minion(id)), master.events());
    let mut react = |target: &str, argument: &str, text: &str| {
        let reaction = format!(
            "x:\n  local.test.echo:\n    - tgt: {target}\n    - arg:\n      - {argument}\n"
        );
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
    let (_minion, events, addresses) = (master.minion("web1"), master.events(), master.addresses());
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
    let (_swarm, events) = (master.swarm(1, None), master.events());
    master.ping("m1");
    assert!(events.next("saltern/reactor/loop").data.text("event").unwrap().ends_with("/ret/m1"));
    site.saltern(&["status"]).ok().says("is being slowed");
}

#[test]
fn a_peer_runs_what_it_is_granted_reads_only_its_own_jobs_and_loses_both_at_a_reload() {
    let site = Site::new("peer: {'web.*': [test.ping, {'db*': [pkg.*]}]}");
    let master = site.start();
    let [mut web, mut db] = ["web1", "db1"].map(|id| master.minion(id));
    let job = |target: &str, function: &str| map! { "tgt" => target, "fun" => function, "arg" => Value::List(vec![]) };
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
