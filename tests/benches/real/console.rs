//! What the console asks of a master with a large fleet.

use std::io::{Read, Write};
use std::net::TcpStream;

use saltern_tests::{Daemon, Site};

use super::highstate::count_until;
use crate::fleet::largest_fleet;
use crate::measure::{Sorted, timed};

const PORT: u16 = 24590;
const PATHS: [&str; 6] = [
    "members?limit=50",
    "members?limit=50&target=m12*",
    "members?limit=50&status=failed",
    "keys?limit=50",
    "fleet",
    "status",
];

fn get(site: &Site, token: &str, path: &str) {
    let mut stream = TcpStream::connect((site.host, PORT)).unwrap();
    let head = format!("Host: x\r\nConnection: close\r\nAuthorization: Bearer {token}");
    stream.write_all(format!("GET /v1/{path} HTTP/1.1\r\n{head}\r\n\r\n").as_bytes()).unwrap();
    let mut answer = String::new();
    stream.read_to_string(&mut answer).unwrap();
    assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
}

pub(crate) fn run() {
    let site = Site::new(&format!(
        "auto_accept: true\nnodegroups: {{low: 'm1*', high: 'm9*'}}\n\
         saltern: {{http: {{listen: '$HOST:{PORT}'}}}}"
    ));
    let master = site.start();
    let minions = largest_fleet();
    let mut swarm = site.command(&["swarm", "--prefix", "m", "--duration", "600"]);
    let _swarm = Daemon::start(swarm.args(["-n", &minions.to_string()]), &site.path("swarm.out"));
    assert_eq!(count_until(minions, || master.status().minions_connected), minions);
    saltern_tests::wait_until("all to be alive", || {
        site.json(&["members"])["totals"]["alive"] == minions
    });

    let created = site.json(&["token", "create", "bench", "--role", "viewer"]);
    let token = created["token"].as_str().unwrap();
    println!("{minions} members");
    for path in PATHS {
        let times = Sorted::of((0..20).map(|_| timed(|| get(&site, token, path))));
        println!("  {path:<32} {:.1} ms", times.at(50));
    }
}
