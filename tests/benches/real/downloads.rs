//! Every minion fetches a chunk of 1 MiB, and together they read 100 Mbit/s.

use std::io::Read;
use std::net::TcpStream;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use saltern_common::map;
use saltern_tests::{Site, send_over_slow_link};

use super::{contenders, fleet_sizes, scales, site};
use crate::contender::Contender;
use crate::measure::peak_memory_of;

const CHUNK_BYTES: usize = 1 << 20;
const BYTES_PER_SECOND: f64 = 12_500_000.0;
const READING_TIME: Duration = Duration::from_secs(15);

/// Shares the link among the connections, and returns how many bytes came over it.
fn read_slowly(links: &mut [TcpStream]) -> usize {
    let began = Instant::now();
    let mut buffer = vec![0; 16 << 10];
    let mut total = 0;
    while began.elapsed() < READING_TIME {
        for link in links.iter_mut() {
            total += link.read(&mut buffer).unwrap_or(0);
            sleep(
                Duration::from_secs_f64(total as f64 / BYTES_PER_SECOND)
                    .saturating_sub(began.elapsed()),
            );
        }
    }
    total
}

fn download(site: &Site, minions: usize, meanwhile: impl FnOnce() + Send) -> usize {
    let fields = map! { "path" => "large", "saltenv" => "base", "loc" => 0 };
    let request = site::minion(site, "m1").message("_serve_file", fields);
    let mut links =
        Vec::from_iter((0..minions).map(|_| send_over_slow_link(site.request_address(), &request)));
    for link in &links {
        link.set_nonblocking(true).unwrap();
    }
    scope(|scope| {
        scope.spawn(|| {
            sleep(READING_TIME / 2);
            meanwhile();
        });
        read_slowly(&mut links)
    })
}

pub(crate) fn run() {
    for (scale, minions) in scales().into_iter().zip(fleet_sizes(1000)) {
        println!("{minions} minions");
        for contender in contenders(scale) {
            let site = site::of(*contender, "");
            site.write("states/large", &"x".repeat(CHUNK_BYTES));
            let master = contender.start(&site);
            let upgrade = || {
                if let Contender::Saltern = contender {
                    println!(
                        "  an upgrade pauses for {:.0} ms",
                        site.json(&["upgrade"])["pause_ms"].as_f64().unwrap()
                    );
                }
            };
            let (peak, bytes) = peak_memory_of(master.pid(), || download(&site, minions, upgrade));
            let rate = bytes as f64 * 8.0 / 1e6 / READING_TIME.as_secs_f64();
            println!("  {:<10} peak {peak:.0} MiB, at {rate:.0} Mbit/s", contender.name());
        }
    }
}
