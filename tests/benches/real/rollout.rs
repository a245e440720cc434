//! A rollout whose `max_parallel` is more than `min_alive` allows, and the sign-ins before it.

use std::time::Instant;

use saltern_tests::{Master, Site};

use super::{fleet_sizes, site, turns};
use crate::contender::Contender;
use crate::fleet::start_swarm;
use crate::measure::{first_thread_cpu, milliseconds};

pub(super) const SETTINGS: &str =
    "nodegroups: {all: 'm*'}\nsaltern: {availability: {all: {min_alive: 90%}}}";

/// Each turn takes a second.
pub(super) fn held_back(site: &Site, master: &Master<'_>, members: usize) {
    let began = Instant::now();
    let arguments = ["rollout", "run", "--max-parallel", "25%", "m*", "test.sleep", "1"];
    let (turns, status) = turns::longest_during(master, || site.json(&arguments));
    assert_eq!(status["members"].as_array().unwrap().len(), members);
    println!("  a rollout that is held back takes {:.0?}; {turns}", began.elapsed());
}

pub(crate) fn run() {
    for members in fleet_sizes(3000) {
        println!("{members} members");
        let site = site::of(Contender::Saltern, SETTINGS);
        let master = site.start();
        let (turns, _swarm) =
            turns::longest_during(&master, || start_swarm(&site, &master, members, "real"));
        let each = milliseconds(first_thread_cpu(master.pid())) / members as f64;
        println!("  each minion's start takes the I/O thread {each:.2} ms; {turns}");
        held_back(&site, &master, members);
    }
}
