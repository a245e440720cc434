//! A `cache` other than `localfs`, as stock commands see it.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use nix::sys::signal::Signal;
use saltern_common::map;
use saltern_tests::{
    Cluster, FakeMinion, Master, REDIS, Site, Stock, has, on_both_series, run, signal, start_redis,
    wait_until,
};
use serde_json::{Value as Json, json};

on_both_series!(
    runners_read_and_clear_redis_and_its_outage_loses_nothing,
    what_salt_master_left_in_redis_is_served
);

fn report(minion: &mut FakeMinion, role: &str) {
    minion.pillar(map! { "role" => role });
    minion.ask("_mine", map! { "data" => map! { "role" => role } });
}

fn mine_of(minion: &mut FakeMinion) -> Json {
    minion.ask("_mine_get", map! { "tgt" => "*", "fun" => "role" }).to_json()
}

/// Has the keeper compare the two sides, and waits until it has.
fn check_now(site: &Site) {
    // It takes each request only when it has done with the one before.
    for _ in 0..2 {
        site.write("cache/saltern/cache/v1/check", "");
        wait_until("the check", || !site.path("cache/saltern/cache/v1/check").exists());
    }
}

fn is_cached(stock: Stock, site: &Site, role: &str) -> bool {
    stock.runner(site, "cache.mine web")["web"]["role"] == role
        && stock.runner(site, "cache.grains web")["web"]["role"] == role
}

/// Follows a minion's data from its first report to a runner that clears it.
fn fill_and_clear(stock: Stock, site: &Site, master: &Master<'_>, settings: &str) -> FakeMinion {
    site.write("pillar/top.sls", "base: {'*': [a]}");
    site.write("pillar/a.sls", "word: one");
    let mut web = master.minion("web");
    report(&mut web, "shop");
    master.apply(settings);
    wait_until("what was there before the reload", || is_cached(stock, site, "shop"));
    assert_eq!(stock.runner(site, "cache.pillar web")["web"]["word"], "one");

    stock.runner(site, "cache.clear_mine web");
    wait_until("the mine to be cleared", || mine_of(&mut web) == json!({}));
    stock.runner(site, "cache.clear_grains web");
    wait_until("the grains to be cleared", || {
        site.json(&["members", "-G", "role:shop"])["members"] == json!([])
    });
    report(&mut web, "shop");
    wait_until("the same data again", || is_cached(stock, site, "shop"));
    web
}

fn runners_read_and_clear_redis_and_its_outage_loses_nothing(stock: Stock) {
    if !has(&["redis-server"]) {
        return;
    }
    let site = stock.plugin_site("");
    let redis = start_redis(&site);
    let master = site.start();
    let mut web = fill_and_clear(stock, &site, &master, REDIS);

    drop(redis);
    report(&mut web, "blog");
    assert_eq!(mine_of(&mut web), json!({ "web": "blog" }));
    wait_until("the complaint", || site.saltern(&["health"]).out.contains("cache redis has ended"));
    let _redis = start_redis(&site);
    wait_until("what changed meanwhile", || is_cached(stock, &site, "blog"));
    wait_until("health", || site.saltern(&["health"]).code == 0);

    let mut emptying = Command::new("redis-cli");
    run(emptying.args(site.expand("-h $HOST -p 24579 flushall").split(' '))).ok();
    check_now(&site);
    assert!(is_cached(stock, &site, "blog"), "a cache that has lost its data is filled again");

    site.saltern(&["key", "delete", "--yes", "web"]).ok();
    let place = if stock.series == 3006 { "minions/web mine" } else { "mine web" };
    wait_until("the data to go with the key", || {
        stock.runner(&site, &format!("cache.fetch {place}")) == json!({})
    });
}

fn what_salt_master_left_in_redis_is_served(stock: Stock) {
    if !has(&["redis-server"]) {
        return;
    }
    let site = stock.plugin_site(&format!("{REDIS}auto_accept: true"));
    let _redis = start_redis(&site);
    let mut stock_master = stock.serving_master(&site);
    let mut web = FakeMinion::connect(site.request_address(), "web", 0);
    web.sign_in();
    report(&mut web, "shop");
    assert!(is_cached(stock, &site, "shop"));
    stock_master.end(Signal::SIGTERM);
    drop(stock_master);

    let master = site.start();
    let mut other = master.minion("other");
    wait_until("the mine", || mine_of(&mut other) == json!({ "web": "shop" }));
}

#[test]
fn an_entry_that_a_sites_own_cache_refuses_holds_up_no_other() {
    let site = Stock::V3008.plugin_site("cache: own");
    site.write(
        "modules/cache/own.py",
        indoc::indoc! {"
            def store(bank, key, data):
                if key == 'large':
                    raise ValueError('too large')
                open(f'$ROOT/stored-{bank}-{key}', 'w').close()
            def fetch(bank, key):
                return {}
            def flush(bank, key=None):
                pass
            def contains(bank, key):
                return bank == 'saltern'"},
    );
    let master = site.start();
    report(&mut master.minion("large"), "shop");
    master.wait_for_log("the cache refuses the mine of large");
    report(&mut master.minion("small"), "shop");
    wait_until("the other", || site.path("stored-mine-small").exists());

    // The refusal outlasts its keeper.
    let keeper = master.status().python.services[0].pid.unwrap();
    signal(keeper as i32, Signal::SIGKILL);
    wait_until("another try", || master.daemon.output().matches("refuses the mine").count() > 1);
    check_now(&site);
    assert!(site.path("cache/mine/large.p").exists());
}

#[test]
fn runners_read_and_clear_the_mmap_cache() {
    let stock = Stock::V3008;
    let site = stock.plugin_site("");
    let master = site.start();
    site.configure("cache: mmap_cache");
    site.saltern(&["reload", "--dry-run"]).ok().says("cache: mmap_cache");
    site.configure("cache: none_such");
    site.saltern(&["reload"]).exits(1).says("cannot load `none_such.fetch`");
    fill_and_clear(stock, &site, &master, "cache: mmap_cache\nmmap_cache_size: 1000");
}

#[test]
fn the_masters_of_a_cluster_share_one_redis() {
    let stock = Stock::V3008;
    if !has(&["redis-server"]) {
        return;
    }
    let Some(cluster) = Cluster::new(2, || stock.plugin_site("")) else { return };
    let _redis = start_redis(&cluster.front);
    cluster.configure(&cluster.front.expand(&format!("{REDIS}auto_accept: true")));
    let _masters: [_; 2] = cluster.start_all();
    let mut minions = [(0, "web"), (1, "db")].map(|(index, id)| {
        let mut minion = FakeMinion::connect(cluster.sites[index].request_address(), id, 0);
        minion.sign_in();
        minion
    });
    let mut all_have = |mine: Json| minions.iter_mut().all(|minion| mine_of(minion) == mine);

    let mut web = FakeMinion::connect(cluster.sites[0].request_address(), "web", 0);
    web.sign_in();
    report(&mut web, "shop");
    wait_until("the mine on both", || all_have(json!({ "web": "shop" })));
    wait_until("the cache", || is_cached(stock, &cluster.sites[1], "shop"));
    stock.runner(&cluster.sites[1], "cache.clear_mine web");
    wait_until("the mine to be cleared on both", || all_have(json!({})));
}

#[test]
fn what_the_keeper_could_not_read_or_has_yet_to_read_stays_in_the_cache() {
    let site = Stock::V3006.plugin_site("cache: own");
    site.write(
        "modules/cache/own.py",
        indoc::indoc! {"
            import os
            def store(bank, key, data):
                pass
            def fetch(bank, key):
                if os.path.exists('$ROOT/unreadable'):
                    raise OSError('reset')
                return {'role': 'shop'}
            def flush(bank, key=None):
                if bank != 'saltern':
                    with open('$ROOT/flushed', 'a') as file:
                        print(bank, key, file=file)
            def contains(bank, key):
                return key in ('mine', 'filled')
            def updated(bank, key):
                return 1000"},
    );
    for file in ["unreadable", "flushed", "cache/saltern/cache/v1/changed/data/web"] {
        site.write(file, "");
    }
    site.write("pki/minions/web", &saltern_tests::identity(0).public_pem);
    let master = site.start();
    master.wait_for_log("cannot take the mine of web");
    std::fs::remove_file(site.path("unreadable")).unwrap();
    check_now(&site);

    assert_eq!(site.read("flushed"), "minions/web data\n");
    let taken = std::fs::metadata(site.path("cache/minions/web/mine.p")).unwrap();
    assert_eq!(taken.mtime(), 1000);
}
