//! saltern below a stock master, by way of the stock `salt-syndic`. Only 3006 is tested, since the
//! syndic of 3008 stalls beside any master.

use saltern_tests::{Daemon, Site, Stock, wait_until};
use serde_json::json;

#[test]
fn a_user_who_is_restricted_above_is_restricted_below() {
    let stock = Stock::V3006;
    // The master above does not know `m1`, so it leaves the decision to the one below.
    let above = stock.plugin_site(
        "{order_masters: true, auto_accept: true, worker_threads: 1, \
         external_auth: {auto: {ann: [{'m*': [test.ping]}, {'db*': [test.echo]}]}}}",
    );
    std::fs::remove_file(above.path("pki/master.pem")).unwrap();
    let _stock_master = stock.master(&above);
    let below = Site::new("");
    let settings = format!(
        "{{auto_accept: true, saltern: {{salt_version: 3006}}, syndic_master: {}, \
         syndic_master_port: {}, syndic_log_file: $ROOT/syndic.log, \
         syndic_pidfile: $ROOT/syndic.pid}}",
        above.host,
        above.request_address().port(),
    );
    below.configure(&settings);
    stock.configure_minion(&below, "etc", "syndic_event_forward_timeout: 0.1");
    let master = below.start();
    let _swarm = master.swarm(1, None);
    let events = master.events();
    let _syndic = Daemon::start(
        stock.command("salt-syndic").arg("-c").arg(below.path("etc")),
        &below.path("syndic.out"),
    );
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
