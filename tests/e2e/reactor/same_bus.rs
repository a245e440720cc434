//! A minion's whole life puts the same events on the bus under the stock master and under saltern.

use std::collections::BTreeSet;
use std::time::Duration;

use saltern::client::bus::{self, EventReader};
use saltern::client::control;
use saltern::client::publisher::{Job, Publisher};
use saltern_common::event::Event;
use saltern_common::{Map, Value, glob, map, python};
use saltern_master::control::protocol;
use saltern_tests::{
    FakeMinion, Site, Stock, block_on, identity, on_both_series, wait_for, wait_until,
};

on_both_series!(a_minions_life_fires_the_same_events);

const SETTINGS: &str = "loop_interval: 1\nreactor: $ROOT/map.yaml\n";
const MAP: &str = "
- admit: [$ROOT/accept.sls]
- app/up: [$ROOT/up.sls]
- app/*: [$ROOT/up.sls]
- salt/run/*/ret: [$ROOT/again.sls]
- salt/wheel/*: [$ROOT/again.sls]
- retire: [$ROOT/retire.sls]
";
const FILES: [(&str, &str); 7] = [
    ("map.yaml", MAP),
    ("accept.sls", "x: {wheel.key.accept: [match: {{ data.id }}]}"),
    (
        "up.sls",
        "job: {local.test.echo: [tgt: web1, arg: [\"{{ data.data.msg }}\"], \
         module_executors: [direct_call]]}\n\
         run: runner.test.arg",
    ),
    ("again.sls", "x: {runner.test.sleep: [args: [s_time: 0]]}"),
    ("retire.sls", "x: {wheel.key.delete_dict: [args: [match: {minions: [web1]}]]}"),
    ("states/top.sls", "base: {'*': [fail]}"),
    ("states/fail.sls", "broken: test.fail_without_changes"),
];
/// The fields whose values are the same from one run to the next, and so are compared too.
const STEADY: [&str; 11] = [
    "act",
    "arg",
    "autosign_grains",
    "fun",
    "fun_args",
    "id",
    "minions",
    "result",
    "retcode",
    "success",
    "user",
];
/// saltern does not support resources, so it has no cache of them to announce.
const NOT_FIRED: [&str; 1] = ["resource/refresh/*"];

struct Recording {
    addresses: protocol::Site,
    reader: EventReader,
    events: Vec<Event>,
}

impl Recording {
    fn start(site: &Site) -> Self {
        let addresses = control::site(&site.path("etc")).unwrap();
        let reader = wait_for("the bus", || block_on(EventReader::connect(&addresses)).ok());
        Self { addresses, reader, events: Vec::new() }
    }

    /// Reads until the bus is quiet for a moment, or has had such an event.
    fn has_seen(&mut self, tag: &str, function: Option<&Value>) -> bool {
        let is_wanted = |event: &Event| {
            glob::matches(tag, &event.tag)
                && function.is_none_or(|function| event.data.field("fun") == function)
        };
        while !self.events.iter().any(is_wanted) {
            let next =
                async { tokio::time::timeout(Duration::from_secs(2), self.reader.next()).await };
            let Ok(event) = block_on(next) else { return false };
            self.events.push(event.unwrap());
        }
        true
    }

    fn wait_for(&mut self, tag: &str) {
        wait_until(tag, || self.has_seen(tag, None));
    }

    fn wait_for_result(&mut self, tag: &str, function: &Value) {
        wait_until(&python::str(function), || self.has_seen(tag, Some(function)));
    }

    fn publish(&self, function: &Value, arguments: &str) {
        let arguments = saltern_config::yaml::parse(arguments).unwrap().as_list().unwrap().into();
        let job =
            Job { kind: "glob", target: "web1".into(), function: function.clone(), arguments };
        block_on(async { Publisher::connect(&self.addresses).await?.publish(job).await }).unwrap();
    }

    fn admit(&self, id: &str) {
        bus::fire(&self.addresses, [Event::new("admit", map! { "id" => id })]).unwrap();
    }

    fn run(&mut self, function: impl Into<Value>, arguments: &str) {
        let function = function.into();
        self.publish(&function, arguments);
        self.wait_for_result("salt/job/*/ret/web1", &function);
    }
}

/// Returns the tag without its jid, the keys of the data, and those values that are steady.
fn outline(event: &Event) -> String {
    let is_jid = |step: &str| step.len() == 20 && step.bytes().all(|byte| byte.is_ascii_digit());
    let steps = event.tag.split('/').map(|step| if is_jid(step) { "JID" } else { step });
    let is_steady = |key: &str| {
        STEADY.contains(&key) || (key == "return" && event.tag.starts_with("salt/wheel"))
    };
    let field = |(key, value): (&Value, &Value)| match python::str(key) {
        key if is_steady(&key) => {
            let mut json = value.to_json();
            json.sort_all_objects();
            format!("{key}={json}")
        }
        key => key,
    };
    let fields: BTreeSet<_> = event.data.iter().map(field).collect();
    format!("{} {}", Vec::from_iter(steps).join("/"), Vec::from_iter(fields).join(" "))
}

fn site_with_reactions(stock: Stock) -> Site {
    // 3006 does not have this setting.
    let acts = if stock.series == 3008 { "[pend]" } else { "[]" };
    let site = stock.plugin_site(&format!("{SETTINGS}auth_events_autosign_grains: {acts}"));
    std::fs::remove_file(site.path("pki/master.pem")).unwrap();
    for (path, text) in FILES {
        site.write(path, text);
    }
    site
}

fn record_a_minions_life(stock: Stock, site: &Site) -> Vec<Event> {
    let mut bus = Recording::start(site);
    // The stock reactor starts late, and its threads race if two events name one key.
    wait_until("the reactor", || {
        bus.admit("nobody");
        bus.has_seen("salt/wheel/*/ret", None)
    });
    let minion = stock.minion(site, "web1", "autosign_grains: [kernel]\n");
    bus.wait_for("salt/auth");
    bus.admit("web1");
    bus.wait_for("salt/minion/web1/start");
    // The stock master drops a job that is sent before the minion's subscription has arrived.
    let ping = Value::from("test.ping");
    wait_until("a first job", || {
        bus.publish(&ping, "[]");
        bus.has_seen("salt/job/*/ret/web1", Some(&ping))
    });
    bus.run("state.sls", "[fail]");
    bus.run(Value::from_iter(["test.true", "state.highstate"]), "[[], []]");
    bus.run("mine.send", "[test.ping]");
    bus.run("mine.get", "['*', test.ping]");
    bus.run("event.send", "[app/up, {msg: 'deploy done: ok'}]");
    bus.wait_for_result("salt/job/*/ret/web1", &"test.echo".into());
    bus.wait_for("salt/run/*/ret");
    drop(minion);

    bus::fire(&bus.addresses, [Event::new("retire", Map::new())]).unwrap();
    bus.wait_for_result("salt/wheel/*/ret", &"wheel.key.delete_dict".into());
    bus.wait_for("key");

    site.write("pki/minions/large", &identity(0).public_pem);
    let mut sender = FakeMinion::connect(site.request_address(), "large", 0);
    sender.sign_in();
    let values: Map =
        (0..10_000).map(|n| (format!("k{n}").into(), "x".repeat(100).into())).collect();
    let event = map! { "tag" => "large", "data" => map! { "values" => values } };
    sender.ask("_minion_event", map! { "events" => Value::from_iter([event]) });
    bus.wait_for("large");
    bus.events
}

fn a_minions_life_fires_the_same_events(stock: Stock) {
    let (theirs, ours) = std::thread::scope(|scope| {
        let theirs = scope.spawn(|| {
            let site = site_with_reactions(stock);
            let _master = stock.master(&site);
            record_a_minions_life(stock, &site)
        });
        let site = site_with_reactions(stock);
        let _master = site.start();
        let ours = record_a_minions_life(stock, &site);
        let stored = stock.run(&site, "salt-run", &["--out=json", "jobs.list_jobs"]);
        stored.ok().says("wheel.key.delete_dict");
        (theirs.join().unwrap(), ours)
    });

    for events in [&theirs, &ours] {
        let count = |tag: &str, function: &str| {
            let matching = events.iter().filter(|event| glob::matches(tag, &event.tag));
            matching.filter(|event| event.data.text("fun") == Some(function)).count()
        };
        assert_eq!(count("salt/job/*/new", "test.echo"), 1, "a file that two patterns name");
        assert_eq!(count("salt/run/*/new", "runner.test.sleep"), 0, "a reaction to a reaction");
        assert_eq!(count("salt/job/*/sub/web1/error/*", "state.highstate"), 1);
        let large = events.iter().find(|event| event.tag == "large").unwrap();
        assert_eq!(large.data.field("values").as_map().map(|values| values.len()), Some(10_000));
    }
    let outlines = |events: &[Event], left_out: &[&str]| -> BTreeSet<_> {
        let is_compared =
            |event: &&Event| !left_out.iter().any(|tag| glob::matches(tag, &event.tag));
        events.iter().filter(is_compared).map(outline).collect()
    };
    let theirs = outlines(&theirs, &NOT_FIRED);
    let ours = outlines(&ours, &["saltern/*"]);
    let only_theirs: Vec<_> = theirs.difference(&ours).collect();
    let only_ours: Vec<_> = ours.difference(&theirs).collect();
    assert!(theirs == ours, "only on stock: {only_theirs:#?}\nonly on saltern: {only_ours:#?}");
}
