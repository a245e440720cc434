//! How long a change to the configuration takes: saltern's reload beside stock Salt's restart.

use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use saltern_tests::{Site, Stock, signal};

use crate::contender::Contender;
use crate::measure::{Latencies, Sample, Sorted};
use crate::plot;

const RELOADS: usize = 300;
const AROUND_A_CHANGE: Duration = Duration::from_secs(2);
const CONFIG_LINES: usize = 200;

/// Rewrites the nodegroups, since the master and every worker parse and check each of them.
fn edit(site: &Site, edition: usize) {
    let others = site.read("etc/master").lines().count()
        + site.read("etc/master.d/stock.conf").lines().count();
    let group =
        |number| format!("  group{number}: 'G@role:r{number} and web{edition}* and not L@a,b'\n");
    let groups: String = (others + 1..CONFIG_LINES).map(group).collect();
    site.write("etc/master.d/groups.conf", &format!("nodegroups:\n{groups}"));
}

/// Times reloads from the signal to the event, which comes once all five workers have confirmed.
fn reloads() -> Sorted {
    let site = Stock::V3008.site("worker_threads: 5");
    edit(&site, 0);
    let master = site.start();
    let events = master.events();
    Sorted::of((1..=RELOADS).map(|edition| {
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

/// One minion's requests before, through and after a change.
fn through_a_change(contender: Contender) -> Vec<Sample> {
    let site = contender.site("");
    edit(&site, 0);
    let mut master = contender.start(&site);
    let latencies = Latencies::watch(site.request_address());
    std::thread::sleep(AROUND_A_CHANGE);
    edit(&site, 1);
    if let Contender::Saltern = contender {
        signal(master.pid(), Signal::SIGHUP);
        std::thread::sleep(AROUND_A_CHANGE * 4);
    } else {
        master.end(Signal::SIGTERM);
        master = contender.start(&site);
        std::thread::sleep(AROUND_A_CHANGE);
    }
    let all = latencies.finish();
    drop(master);
    all
}

pub(crate) fn run() {
    let ours = reloads();
    println!(
        "saltern, SIGHUP to `applied`: median {:.1} ms, p99 {:.1} ms",
        ours.at(50),
        ours.at(99)
    );
    let series = Contender::ALL.map(|contender| (contender.name(), through_a_change(contender)));
    for (name, requests) in &series {
        let longest = Sorted::of(requests.iter().map(|request| request.took)).at(100);
        println!("{name}: the longest request across a change took {longest:.1} ms");
    }
    let path = saltern_tests::repository().join("target/latency.svg");
    std::fs::write(&path, plot::latencies(&series, AROUND_A_CHANGE)).unwrap();
    println!("the plot is in {}", path.display());
}
