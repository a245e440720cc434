//! Salt's `reactor` runner.

use saltern_common::map;
use saltern_tests::{Site, Stock, on_both_series, wait_until};
use serde_json::json;

on_both_series!(the_runner_answers_as_on_stock_and_its_rules_hold_until_the_setting_changes);

const SETTINGS: &str = "reactor: [{old: [/nowhere.sls]}]";

fn the_runner_answers_as_on_stock_and_its_rules_hold_until_the_setting_changes(stock: Stock) {
    let calls = [
        "add new salt://new.sls",
        "add new b.sls",
        "delete old",
        "delete old",
        "set_leader False",
        "list",
    ];
    let answers = |site: &Site| calls.map(|call| stock.runner(site, &format!("reactor.{call}")));
    let theirs = stock.site(SETTINGS);
    let _stock_master = stock.serving_master(&theirs);
    // Its reactor misses what is fired before it listens.
    wait_until("the reactor", || stock.runner(&theirs, "reactor.is_leader") == true);
    let site = stock.site(SETTINGS);
    site.write("states/new.sls", "echo: {local.test.echo: [tgt: web, arg: [{{ data.data.n }}]]}");
    let master = site.start_installed();
    let events = master.events();
    assert_eq!(answers(&site), answers(&theirs));
    let fired = format!("{:?}", events.until_now());
    assert!(fired.contains("manage/add") && !fired.contains(&site.read("cache/.root_key")));
    site.saltern(&["health"]).exits(1).says("reactions are off");

    let mut web = master.minion("web");
    master.upgrade();
    master.apply(&format!("{SETTINGS}\ntimeout: 9"));
    let events = master.events();
    web.fire("new", map! { "n" => 1 });
    assert_eq!(stock.runner(&site, "reactor.set_leader True"), true);
    web.fire("new", map! { "n" => 2 });
    assert_eq!(events.next("salt/job/*/new").data.field("arg").to_json(), json!([2]));

    web.fire("salt/reactors/manage/delete", map! { "event" => "new" });
    assert_eq!(stock.runner(&site, "reactor.list"), json!([{ "new": ["salt://new.sls"] }]));
    master.apply("reactor: [{other: [/nowhere.sls]}]");
    assert_eq!(stock.runner(&site, "reactor.list"), json!([{ "other": ["/nowhere.sls"] }]));
}
