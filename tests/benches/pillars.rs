//! Pillars as real sites have them: with secrets, functions of their own and an external pillar.

use std::time::{Duration, Instant};

use indoc::indoc;
use saltern::client::minion::{Exchange, Minion, SignIn};
use saltern::swarm::Profile;
use saltern_common::{Map, Value, map};
use saltern_tests::{Keyring, Site, Stock, identity};
use tokio::task::JoinSet;

use crate::contender::Contender;
use crate::is_asked;
use crate::measure::{cpu_of_others, milliseconds};

const MINIONS: u32 = 200;
const SECRETS: usize = 5;
/// The files of the large tree. All but fifty of them import its map.
const FILES: usize = 300;
const MAP_BYTES: usize = 100_000;
/// A stock master's last answer to all at once may take this long.
const PATIENCE: Duration = Duration::from_secs(900);

const MODULE: &str = indoc! {"
    import zlib
    def rack(name):
        return zlib.crc32(name.encode()) % 40
    def peers(role, count):
        return [f'{role}{number}.example.com' for number in range(count)]
"};
const EXT_PILLAR: &str = indoc! {"
    def ext_pillar(minion, pillar, site):
        port = pillar['app']['port']
        return {'inventory': {'site': site, 'owner': __grains__['role'], 'port': port}}
"};
const CALLS: &str = indoc! {"
    rack: {{ salt['site.rack'](grains['id']) }}
    peers: {{ salt['site.peers'](grains['role'], 3) | json }}
    digest: {{ salt['hashutil.sha256_digest'](grains['id']) }}
    has_overrides: {{ salt['file.file_exists']('$ROOT/pillar/hosts/' ~ grains['id'] ~ '.sls') }}
"};

#[derive(Clone, Copy, PartialEq)]
enum Case {
    Gpg,
    Mixed,
    LargeTree,
}

struct Figures {
    cpu: Duration,
    took: Duration,
    /// The pillar of the last minion.
    pillar: Value,
}

impl Case {
    fn name(self) -> &'static str {
        match self {
            Self::Gpg => "five secrets",
            Self::Mixed => "five secrets, four calls and an ext_pillar",
            Self::LargeTree => "300 files that import a map of 100 KB",
        }
    }

    fn write(self, site: &Site, keyring: &Keyring) {
        if self == Self::LargeTree {
            return write_large_tree(site);
        }
        let secret =
            |number| format!("secret{number}: {}\n", keyring.encrypt(&format!("word{number}")));
        let secrets: String = (0..SECRETS).map(secret).collect();
        site.write("pillar/secrets.sls", &format!("#!yaml|gpg\n{secrets}"));
        site.write("pillar/top.sls", "base: {'*': [host, users, app, secrets]}");
        if self == Self::Mixed {
            site.write("pillar/top.sls", "base: {'*': [host, users, app, secrets, calls]}");
            site.write("pillar/calls.sls", CALLS);
            site.write("modules/modules/site.py", MODULE);
            site.write("modules/pillar/inventory.py", EXT_PILLAR);
            site.write("etc/master.d/external.conf", "ext_pillar: [inventory: {site: north}]");
        }
    }
}

fn write_large_tree(site: &Site) {
    let service = |number| {
        format!("service{number}:\n  port: {number}\n  user: svc{number}\n  zones: [a, b]\n")
    };
    site.write("pillar/map.yaml", &(0..MAP_BYTES / 57).map(service).collect::<String>());
    for number in 0..FILES {
        let import =
            if number < 50 { "{% set map = {} %}" } else { "{% import_yaml 'map.yaml' as map %}" };
        let data = format!(
            "part{number}:\n  service: {{{{ map.get('service{number}') | json }}}}\n  \
            host: {{{{ grains.id }}}}\n"
        );
        site.write(&format!("pillar/parts/part{number}.sls"), &format!("{import}\n{data}"));
    }
    site.write("pillar/top.sls", "base: {'*': ['parts.*']}");
}

fn request(number: u32) -> Map {
    let mut grains = Profile::Real.grains("m", number);
    grains.set("number", number);
    map! { "grains" => grains, "saltenv" => "base", "ver" => "2" }
}

/// Has all the minions ask at once, and checks the answers afterwards.
async fn ask_all(minions: &mut Vec<(u32, Minion)>) -> Vec<(u32, Minion, Exchange)> {
    let ask = |(number, mut minion): (u32, Minion)| async move {
        let load = minion.load("_pillar", request(number)).unwrap();
        let exchange = minion.exchange(&load).await.unwrap();
        (number, minion, exchange)
    };
    minions.drain(..).map(ask).collect::<JoinSet<_>>().join_all().await
}

fn measure(contender: Contender, case: Case, count: u32) -> Figures {
    let python = Stock::V3006.bin().join("python");
    let site = contender.site("extension_modules: $ROOT/modules\ngpg_keydir: $ROOT/keys");
    site.write("etc/master.d/python.conf", &format!("saltern: {{python: {python:?}}}"));
    let keyring = Keyring::new(&site, "keys", "default");
    case.write(&site, &keyring);
    let _master = contender.start(&site);

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let connect = |number| {
        let id = format!("m{number}");
        let mut minion =
            runtime.block_on(Minion::connect(site.request_address(), &id, identity(0))).unwrap();
        assert_eq!(runtime.block_on(minion.sign_in(Map::new())).unwrap(), SignIn::Accepted);
        (number, minion)
    };
    let mut minions: Vec<_> = (1..=count).map(connect).collect();
    let mut round = || {
        let began = Instant::now();
        let all = async { tokio::time::timeout(PATIENCE, ask_all(&mut minions)).await.unwrap() };
        let (cpu, mut answers) = cpu_of_others(|| runtime.block_on(all));
        let took = began.elapsed();

        answers.sort_by_key(|(number, ..)| *number);
        let mut pillar = Value::Nil;
        for (number, minion, exchange) in answers {
            pillar = minion.open(&exchange).unwrap();
            assert!(pillar.is_truthy() && pillar.field("_errors").is_nil(), "{pillar:?}");
            minions.push((number, minion));
        }
        Figures { cpu: cpu / count, took, pillar }
    };

    // The first round loads what either master loads only once, and lets the keyring settle.
    let warm = Instant::now() + Duration::from_secs(4);
    round();
    while Instant::now() < warm {
        round();
    }
    let mut rounds = vec![round()];
    while rounds.iter().map(|round| round.took).sum::<Duration>() < Duration::from_secs(5) {
        rounds.push(round());
    }
    let mean = |of: fn(&Figures) -> Duration| {
        rounds.iter().map(of).sum::<Duration>() / rounds.len() as u32
    };
    Figures {
        cpu: mean(|round| round.cpu),
        took: mean(|round| round.took),
        pillar: rounds[0].pillar.clone(),
    }
}

pub(crate) fn run() {
    for (case, count) in
        [(Case::Gpg, MINIONS), (Case::Mixed, MINIONS), (Case::LargeTree, 1), (Case::LargeTree, 10)]
    {
        println!("{}, {count} at once", case.name());
        let ours = measure(Contender::Saltern, case, count);
        println!(
            "  saltern    CPU {:8.2} ms each, all in {:.3?}",
            milliseconds(ours.cpu),
            ours.took
        );
        // The large tree shows saltern's caches of parsed files, so it needs no comparison.
        if is_asked("alone") || case == Case::LargeTree {
            continue;
        }
        let stock = measure(Contender::Stock(Stock::V3006), case, count);
        assert_eq!(ours.pillar, stock.pillar);
        println!(
            "  Salt 3006  CPU {:8.2} ms each ({:.1}×), all in {:.3?} ({:.1}×)",
            milliseconds(stock.cpu),
            stock.cpu.div_duration_f64(ours.cpu),
            stock.took,
            stock.took.div_duration_f64(ours.took),
        );
    }
}
