//! Very many keys on file, while more are being accepted.

use std::time::Duration;

use saltern::client::publisher::Job;
use saltern_tests::{block_on, identity};

use super::records::cost_of_flapping;
use super::{contenders, scales, site};
use crate::contender::Contender;
use crate::measure::{Sorted, timed};

const PAUSE: Duration = Duration::from_millis(100);

pub(crate) fn run() {
    for scale in scales() {
        let keys = 100_000 * scale;
        println!("{keys} keys");
        for contender in contenders(scale) {
            let site = site::of(*contender, "");
            site::accept(&site, keys);
            let master = contender.start(&site);
            let mut publisher = site::publisher(&site);
            let accept_and_publish = |number| {
                std::thread::sleep(PAUSE);
                site.write(&format!("pki/minions/new{number}"), &identity(0).public_pem);
                let job = Job {
                    kind: "glob",
                    target: "m7".into(),
                    function: "test.ping".into(),
                    arguments: Vec::new(),
                };
                timed(|| assert_eq!(block_on(publisher.publish(job)).unwrap().minions, ["m7"]))
            };
            let count = if let Contender::Saltern = contender { 100 } else { 5 };
            let times = Sorted::of((0..count).map(accept_and_publish));
            println!("  {:<10} a job for one id takes {:.1} ms", contender.name(), times.at(50));
            drop(master);

            if let Contender::Saltern = contender {
                let master = site.start();
                site.saltern(&["member", "tag", "m1", "first=save"]).ok();
                println!(
                    "  {:.0} KB/s are written while one member flaps",
                    cost_of_flapping(&master)
                );
            }
        }
    }
}
