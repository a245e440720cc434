//! A `cache` and a backend of the file server that are Salt's plug-ins.

use std::fs;
use std::time::{Duration, Instant, SystemTime};

use saltern_common::{Value, map};
use saltern_tests::{REDIS, Site, Stock, start_redis, wait_until};

use super::{contenders, scales, site};
use crate::contender::Contender;
use crate::measure::{cpu_of_others, milliseconds, timed};

const MINIONS: usize = 1000;
const TURN: Duration = Duration::from_secs(2);
const LONGEST_CHECK: Duration = Duration::from_secs(600);

/// Returns when the keeper began the last check that it has finished.
fn last_check(site: &Site) -> Option<SystemTime> {
    let mut entries = fs::read_dir(site.path("cache/saltern/cache/v1")).ok()?.flatten();
    let file = entries.find(|entry| entry.file_name().to_string_lossy().starts_with("checked-"))?;
    file.metadata().ok()?.modified().ok()
}

fn wait_for_check(site: &Site, since: SystemTime) {
    let began = Instant::now();
    while last_check(site) < Some(since) {
        assert!(began.elapsed() < LONGEST_CHECK, "the keeper does not finish");
        std::thread::sleep(Duration::from_millis(10));
    }
}

fn check(site: &Site) {
    let asked = SystemTime::now();
    site.write("cache/saltern/cache/v1/check", "");
    wait_for_check(site, asked);
}

fn cache(stock: Stock, minions: usize) {
    let site = stock.plugin_site(&format!("saltern: {{salt_version: {}}}", stock.series));
    site::accept_with_data(&site, minions);
    site.configure(REDIS);
    let _redis = start_redis(&site);
    let _master = site.start();
    let filling = timed(|| wait_for_check(&site, SystemTime::UNIX_EPOCH));
    println!("  Redis with Salt {}: filled in {:.1} s", stock.series, filling.as_secs_f64());

    // The checks that follow a change read what it has stored.
    for _ in 0..2 {
        std::thread::sleep(Duration::from_secs(3));
        check(&site);
    }
    let (cpu, took) = cpu_of_others(|| timed(|| check(&site)));
    println!("    a check: {:.2} s, with {:.2} s of CPU", took.as_secs_f64(), cpu.as_secs_f64());

    let mut minion = site::minion(&site, "m1");
    let marks = ["changed", "storing"].map(|it| format!("cache/saltern/cache/v1/{it}/mine/m1"));
    let storing = timed(|| {
        minion.ask("_mine", map! { "data" => map! { "new" => true } });
        wait_until("the keeper", || marks.iter().all(|mark| !site.path(mark).exists()));
    });
    assert_eq!(stock.runner(&site, "cache.mine m1")["m1"]["new"], true);
    println!("    a change is in Redis after {:.0} ms", milliseconds(storing));
}

fn files(contender: Contender, backends: &str, paths: &[&str]) {
    let settings = format!("file_recv: true\nfileserver_backend: {backends}");
    let site = match contender {
        Contender::Saltern => Stock::V3008.plugin_site(&format!("auto_accept: true\n{settings}")),
        Contender::Stock(_) => contender.site(&settings),
    };
    site.write("states/motd", "Welcome.\n");
    let _master = contender.start(&site);
    let mut minion = site::minion(&site, "m1");
    let pushed = map! { "path" => Value::from_iter(["motd"]), "loc" => 0, "data" => b"a".to_vec() };
    minion.ask("_file_recv", pushed);

    for path in paths {
        let mut take_turn = || {
            let end = Instant::now() + TURN;
            let mut requests = 0;
            while Instant::now() < end {
                let hash = minion.ask("_file_hash", map! { "path" => *path, "saltenv" => "base" });
                assert!(hash.field("hsum").is_truthy());
                requests += 1;
            }
            requests
        };
        // The first requests make Salt import its modules.
        take_turn();
        let (cpu, requests) = cpu_of_others(take_turn);
        let each = milliseconds(cpu / requests);
        println!("  {}, {backends}: {each:.3} ms of CPU for the hash of {path}", contender.name());
    }
}

pub(crate) fn run() {
    files(Contender::Saltern, "[roots]", &["motd"]);
    for contender in contenders(1) {
        files(*contender, "[roots, minionfs]", &["motd", "m1/motd"]);
    }
    for scale in scales() {
        println!("{} minions", MINIONS * scale);
        for stock in [Stock::V3006, Stock::V3008] {
            cache(stock, MINIONS * scale);
        }
    }
}
