//! What each kind of request costs each master, with the same client.
//!
//! The masters take short turns, so that a machine whose speed drifts is fair to all of them.
//! Answers are checked between turns. A minion's RSA takes as long as saltern's, and on the same
//! cores it would keep only the slower masters busy.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use saltern::client::minion::{Exchange, Minion, SignIn};
use saltern::swarm::{Plan, Swarm};
use saltern_common::crypto::Encryption;
use saltern_common::{Jid, Map, map};
use saltern_master::control::protocol;
use saltern_store::JobCache;
use saltern_tests::{Daemon, Site, block_on, identity, wait_until};
use tokio::task::JoinSet;

use crate::contender::{Contender, file_request};
use crate::floors;
use crate::measure::{Sorted, cpu_of, memory_of, milliseconds, timed};

pub(crate) const MINIONS: usize = 200;
pub(crate) const AT_ONCE: usize = 20;
const TURNS: usize = 10;
const TURN: Duration = Duration::from_millis(300);
/// The number of jobs, which is more than one minion can return to in all turns.
const JOBS: u32 = 1000;
const MEASURES: [&str; 8] = [
    "CPU per sign-in, ms",
    "CPU per pillar with new grains, ms",
    "CPU per pillar, ms",
    "CPU per _file_hash, ms",
    "CPU per return, ms",
    "memory, MiB",
    "start, ms",
    "`saltern run` or `salt`, ms",
];

#[derive(Clone, Copy, PartialEq)]
enum Request {
    SignIn,
    PillarWithNewGrains,
    Pillar,
    FileHash,
    Return,
}

struct Client {
    minion: Minion,
    number: u32,
    grains_edition: u32,
    returns: u32,
    /// The exchanges of this turn, whose answers are checked after it.
    unchecked: Vec<Exchange>,
}

/// The requests of one kind that a master has served, and the CPU time that they took.
#[derive(Clone, Copy, Default)]
struct Total {
    cpu: Duration,
    requests: usize,
}

/// A running master, with its clients and its totals so far.
struct Candidate {
    contender: Contender,
    master: Daemon,
    addresses: protocol::Site,
    /// The clients of one lane take turns.
    lanes: Vec<VecDeque<Client>>,
    /// The total for each kind of request.
    totals: [Total; Request::ALL.len()],
    site: Site,
}

impl Request {
    const ALL: [Self; 5] =
        [Self::SignIn, Self::PillarWithNewGrains, Self::Pillar, Self::FileHash, Self::Return];
}

impl Client {
    async fn make(&mut self, request: Request) {
        let minion = &mut self.minion;
        let (command, fields) = match request {
            Request::SignIn => {
                // A minion that knows its master's key sends a token.
                let token = minion
                    .session()
                    .ok()
                    .map(|session| session.master.wrap(b"token", Encryption::OaepSha1).unwrap());
                let extra = token.map_or_else(Map::new, |token| map! { "token" => token });
                self.unchecked.push(minion.offer_key(extra).await.unwrap());
                return;
            }
            Request::Pillar | Request::PillarWithNewGrains => {
                if request == Request::PillarWithNewGrains {
                    self.grains_edition += 1;
                }
                let grains = map! {
                    "id" => &minion.id,
                    "number" => self.number,
                    "edition" => self.grains_edition,
                };
                ("_pillar", map! { "grains" => grains, "saltenv" => "base", "ver" => "2" })
            }
            Request::FileHash => ("_file_hash", file_request()),
            Request::Return => {
                let fields = map! {
                    "jid" => jid(self.returns).as_str(),
                    "fun" => "test.ping",
                    "return" => true,
                    "retcode" => 0,
                    "success" => true,
                };
                self.returns += 1;
                ("_return", fields)
            }
        };
        let load = minion.load(command, fields).unwrap();
        self.unchecked.push(minion.exchange(&load).await.unwrap());
    }

    /// Every answer is checked, so that no master is timed at refusing.
    fn check(&mut self, request: Request) {
        for exchange in std::mem::take(&mut self.unchecked) {
            if request == Request::SignIn {
                assert_eq!(self.minion.finish_sign_in(&exchange).unwrap(), SignIn::Accepted);
                continue;
            }
            let answer = self.minion.open(&exchange).unwrap();
            match request {
                Request::Pillar | Request::PillarWithNewGrains => {
                    assert_eq!(
                        answer.field("app").field("port").as_int(),
                        Some(8000 + self.number)
                    );
                }
                Request::FileHash => assert!(answer.field("hsum").is_truthy()),
                // Returns are counted on the disk, at the end.
                Request::SignIn | Request::Return => {}
            }
        }
    }
}

fn jid(number: u32) -> Jid {
    Jid::parse(&format!("20300101000000{number:06}")).unwrap()
}

impl Candidate {
    fn start(contender: Contender) -> Self {
        let site = contender.site("");
        let addresses = site.start().addresses();
        for dir in ["cache", "run"] {
            std::fs::remove_dir_all(site.path(dir)).unwrap();
        }
        let master = contender.start(&site);
        let connect = |number| {
            let id = format!("m{number}");
            let minion = block_on(Minion::connect(site.request_address(), &id, identity(0)));
            let mut client = Client {
                minion: minion.unwrap(),
                number,
                grains_edition: 0,
                returns: 0,
                unchecked: Vec::new(),
            };
            block_on(client.make(Request::SignIn));
            client.check(Request::SignIn);
            client
        };
        let lane = |first| (first..MINIONS as u32).step_by(AT_ONCE).map(connect).collect();
        let lanes = (0..AT_ONCE as u32).map(lane).collect();
        let mut candidate =
            Self { contender, master, addresses, lanes, totals: Default::default(), site };
        // Each job is stored as if it had been published.
        let jobs = candidate.jobs();
        let job = map! { "fun" => "test.ping" };
        for number in 0..JOBS {
            jobs.save_job(&jid(number), &job, &[], true).unwrap();
        }
        // The first request of a kind makes a stock worker import its modules.
        for request in Request::ALL {
            candidate.take_turn(request);
        }
        Self { totals: Default::default(), ..candidate }
    }

    fn jobs(&self) -> JobCache {
        JobCache::new(&self.addresses.cachedir, self.addresses.hash_type)
    }

    fn take_turn(&mut self, request: Request) {
        let lanes = std::mem::take(&mut self.lanes);
        let end = Instant::now() + TURN;
        let keep_asking = |mut lane: VecDeque<Client>| async move {
            let mut count = 0;
            while count == 0 || Instant::now() < end {
                lane[0].make(request).await;
                lane.rotate_left(1);
                count += 1;
            }
            (lane, count)
        };
        let all =
            async { lanes.into_iter().map(keep_asking).collect::<JoinSet<_>>().join_all().await };
        let (cpu, done) = cpu_of(self.master.pid(), || block_on(all));
        let total = &mut self.totals[request as usize];
        total.cpu += cpu;
        for (mut lane, count) in done {
            for client in &mut lane {
                client.check(request);
            }
            total.requests += count;
            self.lanes.push(lane);
        }
    }

    /// Returns the figures in the order of [`MEASURES`].
    fn finish(self) -> Vec<f64> {
        let sent: u32 = self.lanes.iter().flatten().map(|client| client.returns).sum();
        let stored = (0..JOBS).map(|number| self.jobs().returned(&jid(number)).unwrap().len());
        assert_eq!(stored.sum::<usize>(), sent as usize);
        let per_request = |total: Total| milliseconds(total.cpu) / total.requests as f64;
        let mut figures = self.totals.map(per_request).to_vec();
        figures.push(memory_of(self.master.pid()));

        let Self { contender, mut master, addresses, site, .. } = self;
        let mut starts = Vec::new();
        for _ in 0..3 {
            master.end(Signal::SIGTERM);
            drop(master);
            // Without these keys, `*` matches only the minion that is started below.
            std::fs::remove_dir_all(site.path("pki/minions")).unwrap();
            // The first write would otherwise wait for all that the load has left.
            nix::unistd::sync();
            let began = Instant::now();
            master = contender.start(&site);
            starts.push(began.elapsed());
        }
        figures.push(Sorted::of(starts.into_iter()).at(50));

        let plan = Plan { minions: 1, prefix: "s".into(), busy: None };
        let swarm = Swarm::start(&addresses, plan).unwrap();
        wait_until("the minion", || swarm.tally.started.get() == 1);
        let ping = || match contender {
            Contender::Saltern => site.saltern(&["run", "*", "test.ping"]).ok().says("s1"),
            Contender::Stock(stock) => {
                stock.run(&site, "salt", &["*", "test.ping"]).ok().says("True")
            }
        };
        figures.push(Sorted::of((0..5).map(|_| timed(ping))).at(50));
        figures
    }
}

pub(crate) fn run() {
    let mut candidates = Contender::ALL.map(Candidate::start);
    let mut floors = floors::NAMES.map(|_| 0.0);
    for _ in 0..TURNS {
        for request in Request::ALL {
            for candidate in &mut candidates {
                candidate.take_turn(request);
            }
        }
        for (mean, floor) in floors.iter_mut().zip(floors::measure()) {
            *mean += floor / TURNS as f64;
        }
    }

    let [(_, our_figures), stock_figures @ ..] =
        candidates.map(|candidate| (candidate.contender.name(), candidate.finish()));
    for (row, measure) in MEASURES.iter().enumerate() {
        let ours = our_figures[row];
        let others: String = stock_figures
            .iter()
            .map(|(name, theirs)| {
                format!("   {name} {:8.2} ({:5.1}×)", theirs[row], theirs[row] / ours)
            })
            .collect();
        println!("{measure:<35} saltern {ours:7.3}{others}");
    }
    for (name, floor) in floors::NAMES.iter().zip(floors) {
        println!("{name:<35} {floor:15.3}");
    }

    let [private, public, ..] = floors;
    let rsa = 2.0 * private + 3.0 * public;
    println!("a sign-in takes {:.2} times its RSA, which is {rsa:.3} ms", our_figures[0] / rsa);
}
