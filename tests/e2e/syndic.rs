//! saltern above and below the stock `salt-syndic`. Only that of 3006 is used, since the syndic of
//! 3008 stalls beside any master.

use saltern_common::{Map, Value, map};
use saltern_tests::{Cluster, Daemon, Site, Stock, on_both_series, wait_until};
use serde_json::json;

on_both_series!(jobs_go_down_and_returns_and_events_come_up);

/// Starts a syndic with the id `etc`.
fn start_syndic(below: &Site) -> Daemon {
    let stock = Stock::V3006;
    stock.configure_minion(below, "etc", "syndic_event_forward_timeout: 0.1");
    let mut command = stock.command("salt-syndic");
    Daemon::start(command.arg("-c").arg(below.path("etc")), &below.path("syndic.out"))
}

fn settings_below(above: &Site) -> String {
    format!(
        "auto_accept: true\nsyndic_master: {}\nsyndic_master_port: {}\n\
         syndic_log_file: $ROOT/syndic.log\nsyndic_pidfile: $ROOT/syndic.pid",
        above.host,
        above.request_address().port(),
    )
}

fn jobs_go_down_and_returns_and_events_come_up(stock: Stock) {
    let settings = "order_masters: true\nauto_accept: true\nzmq_filtering: true\nsyndic_wait: 2\n\
        external_auth: {auto: {ann: [{'m*': [test.ping]}, {'db*': [test.echo]}]}}\n";
    let above = stock.plugin_site(settings);
    above.saltern(&["check"]).says("`saltern.syndics`");
    let master = above.start();
    let below = Stock::V3006.site(&(settings_below(&above) + "\nzmq_filtering: true"));
    let _stock_master = Stock::V3006.serving_master(&below);
    let _minion = stock.minion(&below, "m1", "grains: {role: shop}\nzmq_filtering: true");
    let _syndic = start_syndic(&below);
    let _direct = stock.minion(&above, "direct", "");
    master.wait_for_presence("direct", "alive");
    wait_until("a return that is not taken", || {
        above.saltern(&["run", "m*", "test.ping"]);
        master.daemon.output().contains("dropped the returns of etc")
    });

    master.apply(&format!("{settings}saltern: {{syndics: [etc]}}"));
    let answers = |arguments: &[&str]| stock.salt(&above, arguments);
    assert_eq!(answers(&["*", "test.ping"]), json!({ "direct": true, "m1": true }));
    assert_eq!(above.json(&["run", "-G", "role:shop", "test.echo", "a"]), json!({ "m1": "a" }));
    assert_eq!(
        above.json(&["jobs", "list", "--function=test.echo"])["jobs"][0]["succeeded"],
        json!(["m1"])
    );
    assert_eq!(above.json(&["run", "-t", "1", "-L", "etc,m1", "test.ping"]), json!({ "m1": true }));
    above.saltern(&["run", "none*", "test.ping"]).exits(1).says("none of `saltern.syndics`");

    let events = master.events();
    below.write("states/broken.sls", "broken: test.fail_without_changes");
    above.saltern(&["run", "m1", "state.sls", "broken"]).exits(1);
    events.next("salt/job/*/sub/m1/error/*");
    answers(&["m1", "event.send", "hello"]);
    events.next("syndic/etc/hello");
    let as_ann = ["-a", "auto", "--username=ann", "--password=any", "m1"];
    assert_eq!(answers(&[&as_ann[..], &["test.ping"]].concat()), json!({ "m1": true }));
    stock.run(&above, "salt", &[&as_ann[..], &["--async", "test.echo", "hello"]].concat());
    assert_eq!(events.next("syndic/etc/salt/job/*/error").data.text("fun"), Some("test.echo"));

    let jobs_below = Stock::V3006.run(&below, "salt-run", &["jobs.list_jobs"]).ok().out;
    assert!(jobs_below.contains("test.ping") && !jobs_below.contains("probe-"), "{jobs_below}");
}

#[test]
fn a_minion_cannot_speak_as_a_syndic() {
    let site = Site::new("order_masters: true\nsaltern: {syndics: [trusted]}");
    let master = site.start();
    let mut speakers = ["trusted", "other"].map(|id| master.minion(id));
    let jid = master.ping("m1").jid;
    let below = map! { "jid" => &jid, "minions" => Value::from_iter(["m2"]) };
    let event = map! { "tag" => "expected", "data" => below };
    speakers[0].ask("_minion_event", map! { "events" => Value::from_iter([event]) });
    assert_eq!(site.json(&["jobs", "show", &jid])["silent"], json!(["m2"]));

    let events = master.events();
    let tags = speakers.each_mut().map(|speaker| {
        let job = map! { "jid" => &jid, "return" => map! { "m1" => map! { "return" => true } } };
        speaker.ask("_syndic_return", map! { "load" => Value::from_iter([job]) });
        speaker.fire("syndic/trusted/word", Map::new());
        events.tags_until_now()
    });
    assert_eq!(
        tags,
        [vec![format!("salt/job/{jid}/ret/m1"), "syndic/trusted/word".into()], Vec::new()]
    );
}

#[test]
fn a_user_who_is_restricted_above_is_restricted_below() {
    let stock = Stock::V3006;
    // The master above does not know `m1`, so it leaves the decision to the one below.
    let above = stock.plugin_site(
        "{order_masters: true, auto_accept: true, worker_threads: 1, \
         external_auth: {auto: {ann: [{'m*': [test.ping]}, {'db*': [test.echo]}]}}}",
    );
    let _stock_master = stock.serving_master(&above);
    let below = Site::new("");
    below.configure(&(settings_below(&above) + "\nsaltern: {salt_version: 3006}"));
    let master = below.start();
    let _swarm = master.swarm(1, None);
    let events = master.events();
    let _syndic = start_syndic(&below);
    wait_until("the syndic to sign in", || above.path("pki/minions/etc").exists());

    let as_ann = |call: &[&str]| {
        let login = ["-a", "auto", "--username=ann", "--password=any", "--out=json", "m1"];
        stock.run(&above, "salt", &[&login[..], call].concat())
    };
    // The syndic subscribes some time after it has signed in.
    wait_until("a return from below", || {
        serde_json::from_str(&as_ann(&["test.ping"]).out).ok() == Some(json!({ "m1": true }))
    });
    events.until_now();
    as_ann(&["--async", "test.echo", "hello"]);
    assert_eq!(events.next("salt/job/*/error").data.text("fun"), Some("test.echo"));
}

#[test]
fn a_job_from_any_master_of_a_cluster_reaches_a_syndic() {
    let Some(cluster) = Cluster::new(2, || Stock::V3006.site("")) else { return };
    cluster.configure("order_masters: true\nauto_accept: true\nsaltern: {syndics: [etc]}");
    let _masters: [_; 2] = cluster.start_all();
    let below = Stock::V3006.site(&settings_below(&cluster.sites[0]));
    let master_below = below.start();
    let _swarm = master_below.swarm(1, None);
    let _syndic = start_syndic(&below);
    wait_until("the syndic to subscribe", || {
        cluster.sites[0].saltern(&["run", "m1", "test.ping"]).code == 0
    });

    assert_eq!(cluster.sites[1].json(&["run", "m*", "test.echo", "a"]), json!({ "m1": "a" }));
    for site in &cluster.sites {
        wait_until("the return on each master", || {
            let listed = site.json(&["jobs", "list", "--function=test.echo"]);
            listed["jobs"][0]["succeeded"] == json!(["m1"])
        });
    }
}

#[test]
fn an_external_job_cache_learns_the_minions_below() {
    let site = Stock::V3008
        .plugin_site("order_masters: true\nmaster_job_cache: own\nsaltern: {syndics: [trusted]}");
    site.write(
        "modules/returners/own.py",
        indoc::indoc! {"
            def save_minions(jid, minions, syndic_id=None):
                with open('$ROOT/below', 'w') as file:
                    file.write(f'{jid} {minions} {syndic_id}')
            def prep_jid(nocache=False, passed_jid=None):
                return passed_jid
            def get_load(jid):
                return {}
            def save_load(jid, load, minions=None):
                pass
            def returner(load):
                pass"},
    );
    site.write("below", "");
    let master = site.start();
    let mut syndic = master.minion("trusted");
    let jid = master.ping("m1").jid;
    let below = map! { "jid" => &jid, "minions" => Value::from_iter(["m2"]) };
    let event = map! { "tag" => "expected", "data" => below };
    syndic.ask("_minion_event", map! { "events" => Value::from_iter([event]) });
    wait_until("the list", || site.read("below") == format!("{jid} ['m2'] trusted"));
}
