//! How long a change to the configuration takes: saltern's reload beside stock Salt's restart.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use saltern::client::socket::Socket;
use saltern_common::map;
use saltern_common::zmtp::SocketType;
use saltern_tests::{Site, Stock, block_on, signal, wait_until};

const RELOADS: usize = 300;
const RESTARTS: usize = 3;
const CONFIG_LINES: usize = 200;

/// Nodegroups, since each of those is parsed and checked in the master and in every worker.
fn edit(site: &Site, edition: usize) {
    let others = site.read("etc/master").lines().count()
        + site.read("etc/master.d/stock.conf").lines().count();
    let group =
        |number| format!("  group{number}: 'G@role:r{number} and web{edition}* and not L@a,b'\n");
    site.write(
        "etc/master.d/groups.conf",
        &format!("nodegroups:\n{}", (others + 1..CONFIG_LINES).map(group).collect::<String>()),
    );
}

fn sorted(times: impl Iterator<Item = Duration>) -> Vec<f64> {
    let mut milliseconds: Vec<_> = times.map(|time| time.as_secs_f64() * 1000.0).collect();
    milliseconds.sort_by(f64::total_cmp);
    milliseconds
}

/// From the signal to the event that is fired once all five workers have confirmed.
fn reloads() -> Vec<f64> {
    let site = Stock::V3008.site("worker_threads: 5");
    edit(&site, 0);
    let master = site.start();
    let events = master.events();
    sorted((1..=RELOADS).map(|edition| {
        edit(&site, edition);
        let began = Instant::now();
        signal(master.pid(), Signal::SIGHUP);
        events.next("saltern/reload/applied");
        let took = began.elapsed();
        // This queues behind the tidying that follows a reload, so each one starts from rest.
        master.reload();
        took
    }))
}

/// From the signal to the first answer of the next master.
fn restarts(stock: Stock) -> Vec<f64> {
    let site = stock.site("worker_threads: 5");
    edit(&site, 0);
    let start = || {
        let master = stock.master(&site);
        let ping = map! { "enc" => "clear", "version" => 3, "load" => map! { "cmd" => "ping" } };
        wait_until("an answer", || {
            block_on(async {
                Socket::connect(site.request_address(), SocketType::Req).await?.request(&ping).await
            })
            .is_ok()
        });
        master
    };
    let mut master = start();
    sorted((1..=RESTARTS).map(|edition| {
        edit(&site, edition);
        let began = Instant::now();
        master.end(Signal::SIGTERM);
        master = start();
        began.elapsed()
    }))
}

fn main() {
    let ours = reloads();
    let median = ours[RELOADS / 2];
    println!(
        "saltern reload      median {median:8.1} ms   p99 {:.1} ms   ({RELOADS} reloads)",
        ours[RELOADS * 99 / 100]
    );
    for stock in [Stock::V3006, Stock::V3008] {
        let theirs = restarts(stock)[RESTARTS / 2];
        println!(
            "Salt {} restart   median {theirs:8.1} ms   {:.0} times as long   ({RESTARTS} restarts)",
            stock.series,
            theirs / median
        );
    }
}
