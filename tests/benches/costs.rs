//! What each kind of request costs each master, with the same client.

use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use saltern::client::minion::{Minion, SignIn};
use saltern::swarm::{Plan, Swarm};
use saltern_common::crypto::Encryption;
use saltern_common::{Jid, Map, map};
use saltern_store::JobCache;
use saltern_tests::{Site, block_on, identity, wait_until};
use tokio::task::JoinSet;

use crate::contender::{Contender, file_request};
use crate::measure::{Sorted, cpu_of, memory_of, milliseconds, timed};

const MINIONS: usize = 200;
const ROUNDS: usize = 200;
const AT_ONCE: usize = 20;
const LONG_ENOUGH: Duration = Duration::from_secs(2);
const MEASURES: [&str; 7] = [
    "CPU per sign-in, ms",
    "CPU per pillar, ms",
    "CPU per _file_hash, ms",
    "CPU per return, ms",
    "memory, MiB",
    "start, ms",
    "`saltern run` or `salt`, ms",
];

#[derive(Clone, Copy)]
enum Request {
    SignIn,
    Pillar,
    FileHash,
    Return,
}

impl Request {
    /// Every answer is checked, so that no master is timed at refusing.
    async fn make(self, minion: &mut Minion, round: usize) {
        match self {
            Self::SignIn => {
                // As a minion that knows its master's key does.
                let token = minion
                    .session()
                    .ok()
                    .map(|session| session.master.wrap(b"token", Encryption::OaepSha1).unwrap());
                let extra = token.map_or_else(Map::new, |token| map! { "token" => token });
                assert_eq!(minion.sign_in(extra).await.unwrap(), SignIn::Accepted);
            }
            Self::Pillar => {
                // A grain changes each time, so that the cache must be written.
                let number: u32 = minion.id[1..].parse().unwrap();
                let fields = map! { "grains" => map! { "id" => &minion.id, "number" => number, "round" => round as u64 }, "saltenv" => "base", "ver" => "2" };
                let pillar = minion.request("_pillar", fields).await.unwrap();
                assert_eq!(pillar.field("app").field("port").as_int(), Some(8000 + number));
            }
            Self::FileHash => assert!(
                minion
                    .request("_file_hash", file_request())
                    .await
                    .unwrap()
                    .field("hsum")
                    .is_truthy()
            ),
            Self::Return => {
                let fields = map! { "jid" => jid(round).as_str(), "fun" => "test.ping", "return" => true, "retcode" => 0, "success" => true };
                minion.request("_return", fields).await.unwrap();
            }
        }
    }

    fn by_all(self, minions: &mut Vec<Minion>, round: usize) {
        let lanes =
            (0..AT_ONCE).rev().map(|left| minions.split_off(minions.len() * left / (left + 1)));
        let in_turn = |mut lane: Vec<Minion>| async move {
            for minion in &mut lane {
                self.make(minion, round).await;
            }
            lane
        };
        let done = block_on(async { lanes.map(in_turn).collect::<JoinSet<_>>().join_all().await });
        minions.extend(done.into_iter().flatten());
    }

    fn cost(self, pid: i32, minions: &mut Vec<Minion>) -> f64 {
        // The first of a kind makes a stock worker import its modules.
        self.by_all(&mut minions.split_off(MINIONS), 0);
        let began = Instant::now();
        let (cpu, rounds) = cpu_of(pid, || {
            (1..ROUNDS)
                .take_while(|_| began.elapsed() < LONG_ENOUGH)
                .inspect(|round| self.by_all(minions, *round))
                .count()
        });
        milliseconds(cpu) / (rounds * MINIONS) as f64
    }
}

fn jid(round: usize) -> Jid {
    Jid::parse(&format!("20300101000000{round:06}")).unwrap()
}

fn connect(site: &Site, numbers: std::ops::Range<usize>) -> Vec<Minion> {
    let connect = |number| {
        block_on(Minion::connect(site.request_address(), &format!("m{number}"), identity(0)))
            .unwrap()
    };
    let mut minions = numbers.map(connect).collect();
    Request::SignIn.by_all(&mut minions, 0);
    minions
}

fn figures(contender: Contender) -> Vec<f64> {
    let site = contender.site("");
    let addresses = site.start().addresses();
    for dir in ["cache", "run"] {
        std::fs::remove_dir_all(site.path(dir)).unwrap();
    }
    let mut master = contender.start(&site);
    let mut minions = connect(&site, 0..MINIONS);
    // As if each had been published.
    let cache = JobCache::new(&addresses.cachedir, addresses.hash_type);
    (0..ROUNDS).for_each(|round| {
        cache.save_job(&jid(round), &map! { "fun" => "test.ping" }, &[], true).unwrap()
    });
    let mut figures: Vec<_> =
        [Request::SignIn, Request::Pillar, Request::FileHash, Request::Return]
            .map(|request| {
                minions.extend(connect(&site, MINIONS..MINIONS + AT_ONCE));
                request.cost(master.pid(), &mut minions)
            })
            .into();
    assert_eq!(cache.returned(&jid(1)).unwrap().len(), MINIONS);
    figures.push(memory_of(master.pid()));

    master.end(Signal::SIGTERM);
    drop(master);
    std::fs::remove_dir_all(site.path("pki/minions")).unwrap();
    let began = Instant::now();
    let _master = contender.start(&site);
    figures.push(milliseconds(began.elapsed()));

    let swarm =
        Swarm::start(&addresses, Plan { minions: 1, prefix: "s".into(), busy: None }).unwrap();
    wait_until("the minion", || swarm.tally.started.get() == 1);
    let ping = || match contender {
        Contender::Saltern => site.saltern(&["run", "*", "test.ping"]).ok().says("s1"),
        Contender::Stock(stock) => stock.run(&site, "salt", &["*", "test.ping"]).ok().says("True"),
    };
    figures.push(Sorted::of((0..5).map(|_| timed(ping))).at(50));
    figures
}

/// A sign-in takes two private operations and three public ones.
fn rsa_milliseconds() -> Option<f64> {
    let output =
        Command::new("openssl").args(["speed", "-mr", "-seconds", "1", "rsa2048"]).output().ok()?;
    let output = String::from_utf8(output.stdout).ok()?;
    let mut rates = output
        .lines()
        .find_map(|line| line.strip_prefix("+F2:"))?
        .split(':')
        .skip(2)
        .map(str::parse::<f64>);
    Some(2000.0 / rates.next()?.ok()? + 3000.0 / rates.next()?.ok()?)
}

pub fn run() {
    let all = Contender::ALL.map(|contender| (contender.name(), figures(contender)));
    for (row, measure) in MEASURES.iter().enumerate() {
        let ours = all[0].1[row];
        let others: String = all[1..]
            .iter()
            .map(|(name, theirs)| {
                format!("   {name} {:8.2} ({:5.1}×)", theirs[row], theirs[row] / ours)
            })
            .collect();
        println!("{measure:<28} saltern {ours:7.3}{others}");
    }
    if let Some(rsa) = rsa_milliseconds() {
        println!(
            "a sign-in's RSA, by `openssl speed`: {rsa:.3} ms; saltern takes {:.2} times that",
            all[0].1[0] / rsa
        );
    }
}
