//! More pillars than can be rendered in time, and what other requests make of it.

use std::sync::Arc;
use std::time::{Duration, Instant};

use saltern::client::publisher::Job;
use saltern_common::map;
use saltern_tests::{FakeMinion, Site, block_on, send_alone};

use super::returns::{count_successes, send_with_retries};
use super::{contenders, fleet_sizes, scales, site};
use crate::contender::Contender;
use crate::measure::{milliseconds, timed};

/// This is far below a minion's own, so that the case is over sooner.
const TIMEOUT: Duration = Duration::from_secs(5);
/// This takes Salt about a fifth of a second, and saltern some milliseconds.
const SLOW_PILLAR: &str = "{% for n in range(12000) %}\nkey{{ n }}: {{ grains['id'] }}{% endfor %}";
const IDLE_LOOP: &str = "{% for n in range(90000) %}{% set square = n * n %}{% endfor %}";

fn slow_site(contender: Contender) -> Site {
    let site = site::of(contender, "");
    site.write("pillar/app.sls", SLOW_PILLAR);
    site
}

/// Returns how many pillars a second are delivered to so many minions, each of which asks `rounds`
/// times.
fn delivered(site: &Site, minions: usize, rounds: usize) -> (usize, f64) {
    let request = Arc::new(site::minion(site, "m1").message("_pillar", site::pillar_request()));
    let address = site.request_address();
    let began = Instant::now();
    let served = count_successes((0..minions).map(|_| {
        let request = Arc::clone(&request);
        async move {
            let mut has_succeeded = true;
            for _ in 0..rounds {
                has_succeeded &= send_with_retries(address, &request, TIMEOUT).await;
            }
            has_succeeded
        }
    }));
    (served, (served * rounds) as f64 / began.elapsed().as_secs_f64())
}

fn goodput(contender: Contender, minions: usize) {
    let site = slow_site(contender);
    let _master = contender.start(&site);
    let rounds = if let Contender::Saltern = contender { 30 } else { 3 };
    let (_, capacity) = delivered(&site, 4, rounds);
    let (served, rate) = delivered(&site, minions, 1);
    println!(
        "  {:<10} {served} served, at {rate:.1} a second; {:.0}% of its capacity",
        contender.name(),
        rate / capacity * 100.0
    );
}

fn time_others(site: &Site, minion: &mut FakeMinion) -> String {
    let mut publisher = site::publisher(site);
    let ping = Job {
        kind: "glob",
        target: "m2".into(),
        function: "test.ping".into(),
        arguments: Vec::new(),
    };
    let times = [
        timed(|| {
            minion.ask("_return", map! { "jid" => "req", "fun" => "test.ping", "return" => true })
        }),
        timed(|| block_on(publisher.publish(ping)).unwrap()),
        timed(|| {
            minion.ask("_serve_file", map! { "path" => "motd", "saltenv" => "base", "loc" => 0 })
        }),
    ];
    let [stored, published, served] = times.map(milliseconds);
    format!("a return {stored:.0} ms, publish {published:.0} ms, a file {served:.0} ms")
}

fn neighbours(contender: Contender, pillars: usize) {
    let site = site::of(contender, "");
    // Stock Salt would not get through slow pillars before a client gives up.
    if let Contender::Saltern = contender {
        // The queue must outlast the upgrade below, even on a fast machine.
        site.write("pillar/app.sls", &format!("{IDLE_LOOP}{SLOW_PILLAR}"));
    }
    let _master = contender.start(&site);
    let mut minion = site::minion(&site, "m2");
    let request = site::minion(&site, "m1").message("_pillar", site::pillar_request());
    let _waiting =
        Vec::from_iter((0..pillars).map(|_| send_alone(site.request_address(), &request)));
    println!("  {:<10} {}", contender.name(), time_others(&site, &mut minion));
    if let Contender::Saltern = contender {
        let members = milliseconds(timed(|| site.json(&["members"])));
        site.json(&["upgrade"]);
        println!(
            "  `members` {members:.0} ms; after an upgrade, {}",
            time_others(&site, &mut minion)
        );
        // A new binary knows no sessions yet, so the requests pass through the lane `general`.
        let queued = site.json(&["status"])["queued"].take();
        assert!(["general", "pillars"].iter().any(|lane| queued[lane].as_u64() > Some(0)));
    }
}

pub(crate) fn run() {
    for (scale, minions) in scales().into_iter().zip(fleet_sizes(1000)) {
        println!("{minions} minions each try three times for {TIMEOUT:?}");
        for contender in contenders(scale) {
            goodput(*contender, minions);
        }
        println!("{} pillars are queued", 400 * scale);
        for contender in contenders(scale) {
            neighbours(*contender, 400 * scale);
        }
    }
}
