//! Targets that go by grains or pillar, and the mine.

use std::time::Duration;

use saltern::client::publisher::Job;
use saltern_common::map;
use saltern_tests::{Site, Stock, block_on};

use super::{contenders, scales, site};
use crate::contender::Contender;
use crate::measure::{cpu_of, idle_cpu_of, milliseconds};

const MINIONS: usize = 1000;
const SERVICES: &str = "saltern: {services: {a: &web {target: 'G@role:web', command: 'true'}, \
    b: *web, c: *web, d: *web, e: *web}}";

/// Returns the master's CPU for the first call and for each later one, in milliseconds.
fn cost(pid: i32, repeats: u32, mut call: impl FnMut()) -> String {
    let (first, ()) = cpu_of(pid, &mut call);
    let (later, ()) = cpu_of(pid, || {
        for _ in 0..repeats {
            call();
        }
    });
    format!("{:.0} ms at first, then {:.1} ms", milliseconds(first), milliseconds(later / repeats))
}

/// `layout` is the series whose layout the cached data has.
fn site_with_data(layout: Stock, minions: usize, settings: &str) -> Site {
    let site = site::of(Contender::Stock(layout), settings);
    site::accept_with_data(&site, minions);
    site
}

fn measure(contender: Contender, layout: Stock, minions: usize) {
    let site = site_with_data(layout, minions, "");
    let master = contender.start(&site);
    let repeats = if let Contender::Saltern = contender { 50 } else { 1 };
    println!("  {}, in the layout of {}", contender.name(), layout.series);
    let mut publisher = site::publisher(&site);
    for kind in ["grain", "pillar"] {
        let publish = || {
            let job = Job {
                kind,
                target: "role:web".into(),
                function: "test.ping".into(),
                arguments: Vec::new(),
            };
            assert_eq!(block_on(publisher.publish(job)).unwrap().minions.len(), minions / 2);
        };
        println!("    a job by {kind}: {}", cost(master.pid(), repeats, publish));
    }
    let mut minion = site::minion(&site, "m1");
    let get = || {
        let mine = minion.ask("_mine_get", map! { "tgt" => "*", "fun" => "network.ip_addrs" });
        assert_eq!(mine.as_map().unwrap().len(), minions);
    };
    println!("    mine.get: {}", cost(master.pid(), repeats, get));
}

fn idle_services(minions: usize) {
    let site = site_with_data(Stock::V3006, minions, SERVICES);
    let master = site.start();
    let status = site.json(&["rollout", "status", "e"]);
    assert_eq!(status["members"].as_array().unwrap().len(), minions / 2);
    std::thread::sleep(Duration::from_secs(5));
    println!(
        "  five idle services take {:.2}% of a core",
        idle_cpu_of(master.pid(), Duration::from_secs(20))
    );
}

/// The master has just started, so it has to read every minion's data.
fn stock_command(minions: usize) {
    let site = site_with_data(Stock::V3006, minions, "");
    let master = site.start();
    let ran = Stock::V3006.run(&site, "salt", &["--async", "-I", "role:web", "test.ping"]);
    let sent = master.metric(site::METRICS_PORT, "saltern_jobs_published_total");
    println!("  stock `salt -I` over {minions} exits with {}, and {sent} job is sent", ran.code);
}

pub(crate) fn run() {
    for scale in scales() {
        println!("{} minions", MINIONS * scale);
        for contender in contenders(scale) {
            let layouts = match contender {
                Contender::Saltern => vec![Stock::V3006, Stock::V3008],
                Contender::Stock(own) => vec![*own],
            };
            for layout in layouts {
                measure(*contender, layout, MINIONS * scale);
            }
        }
        idle_services(MINIONS * scale);
        stock_command(2500 * scale);
    }
}
