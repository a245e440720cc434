//! The minions that saltern expects, beside those whose own matchers would take the job.

use std::fs;

use saltern_common::{MinionId, Series, Value, map};
use saltern_store::MinionData;
use saltern_tests::{Dice, Site, Stock, on_both_series, wait_until};
use serde_json::{Value as Json, json};

on_both_series!(the_expected_minions_are_those_that_answer);

const WORDS: [&str; 30] = [
    "m1",
    "m*",
    "m[12]",
    "*.example.com",
    "?3",
    "WEB*",
    "L@m1,m3",
    "L@m2",
    "E@m\\d$",
    "E@web",
    "E@(?!m)",
    "G@os:Debian",
    "G@os:deb*",
    "G@roles:db",
    "G@disks:sda:size:40",
    "G@disks:sdb",
    "G@virtual:true",
    "G@url:http://a:80",
    "G|@disks|sda|size|8",
    "P@os:(deb|red)",
    "P@roles:w.b",
    "I@site:ams",
    "I@users:*",
    "I@users:ann:uid:1*",
    "J@site:^[a-f]",
    "S@10.1.0.0/16",
    "S@10.2.0.3",
    "S@fd00::/8",
    "N@a",
    "N@c",
];

fn minions() -> Json {
    json!([
        {
            "id": "m1",
            "grains": {
                "os": "Debian",
                "roles": ["web", "db"],
                "ipv4": ["10.1.2.3"],
                "ipv6": [],
                "virtual": true,
                "disks": { "sda": { "size": 40 } },
            },
            "pillar": { "site": "ams", "users": { "ann": { "uid": 1000 } } },
        },
        {
            "id": "m2",
            "grains": {
                "os": "RedHat",
                "roles": ["web"],
                "ipv4": ["10.2.0.3"],
                "ipv6": ["fd00::1"],
                "disks": { "sda": { "size": 8 }, "sdb": { "size": 8 } },
            },
            "pillar": { "site": "fra" },
        },
        {
            "id": "m3",
            "grains": { "os": "debian", "ipv4": [], "ipv6": [], "url": "http://a:80" },
            "pillar": { "site": "nyc", "users": {} },
        },
        {
            "id": "web.example.com",
            "grains": { "os": "Windows", "ipv4": ["10.1.9.9"], "ipv6": [], "virtual": false },
            "pillar": {},
        },
    ])
}

fn expression(dice: &mut Dice, depth: u32) -> String {
    let kind = if depth == 0 { 0 } else { dice.below(5) };
    match kind {
        0 => dice.pick(&WORDS).into(),
        1 => format!("not {}", dice.pick(&WORDS)),
        2 => format!("( {} )", expression(dice, depth - 1)),
        _ => {
            let joint = dice.pick(&["and", "or"]);
            format!("{} {joint} {}", expression(dice, depth - 1), expression(dice, depth - 1))
        }
    }
}

fn the_expected_minions_are_those_that_answer(stock: Stock) {
    let mut nodegroups = json!({
        "a": ["m1", "m2"],
        "b": "N@a",
        "c": ["N@a and not m2"],
        "d": ["G@os:Debian", "or", "N@b"],
    });
    let site = stock.site(&format!("nodegroups: {nodegroups}"));
    site.write("pillar/top.sls", "base: {'*': [own]}");
    site.write("pillar/own.sls", "{{ grains.own_pillar | json }}");
    let master = site.start();
    for minion in minions().as_array().unwrap() {
        let mut grains = Value::from_json(&minion["grains"]).into_map().unwrap();
        grains.set("own_pillar", Value::from_json(&minion["pillar"]));
        master.minion(minion["id"].as_str().unwrap()).pillar(grains);
    }
    let written = [
        ("nodegroup", "a"),
        ("nodegroup", "b"),
        ("nodegroup", "c"),
        ("nodegroup", "d"),
        ("compound", "N@b"),
        ("compound", "m* not m1"),
        ("glob", "m?"),
        ("pcre", "m[23]"),
        ("list", "m1,m3"),
        ("grain", "os:debian"),
        ("grain_pcre", "os:.*at"),
        ("pillar", "site:*a*"),
        ("pillar_pcre", "site:a|n"),
        ("pillar_exact", "site:ams"),
        ("pillar_exact", "site:a*"),
        ("ipcidr", "10.0.0.0/8"),
    ];
    let mut dice = Dice(4);
    let generated =
        WORDS.map(String::from).into_iter().chain((0..150).map(|_| expression(&mut dice, 3)));
    let targets: Vec<_> = written
        .map(|(kind, target)| (kind, target.to_owned()))
        .into_iter()
        .chain(generated.map(|target| ("compound", target)))
        .collect();
    // Salt takes an item of a list for one word, and so matches nobody with `c` as it is written.
    nodegroups["c"] = nodegroups["c"][0].take();
    let question = json!({
        "ask": "answering",
        "minions": minions(),
        "nodegroups": nodegroups,
        "targets": targets,
    });
    let theirs = stock.ask(&[question]).remove(0);
    assert_eq!(theirs[1], json!(["m1", "m2"]));
    assert_eq!(theirs[2], json!(["m1"]));
    assert_eq!(theirs[4], theirs[1]);
    for ((kind, target), theirs) in targets.iter().zip(theirs.as_array().unwrap()) {
        let ours = master.publish(kind, target, "test.ping", vec![]).minions;
        assert_eq!(&json!(ours), theirs, "{kind} {target}");
    }
}

#[test]
fn matching_ten_thousand_minions_reads_no_disk_and_still_sees_a_change() {
    let site = Site::new("worker_threads: 1");
    let cachedir = site.path("cache");
    let save = |number: u32, role: &str| {
        let id = MinionId::parse(&format!("m{number}")).unwrap();
        MinionData::new(&cachedir, Series::V3008)
            .save(&id, &map! { "role" => role }, &map! {})
            .unwrap();
    };
    fs::create_dir_all(site.path("pki/minions")).unwrap();
    for number in 0..10_000 {
        fs::write(site.path(&format!("pki/minions/m{number}")), "").unwrap();
        save(number, if number == 7 { "db" } else { "web" });
    }
    let master = site.start();
    let counters = format!("/proc/{}/io", master.workers()[0]);
    let reads = || {
        let counters = fs::read_to_string(&counters).unwrap();
        counters.lines().find_map(|line| line.strip_prefix("syscr: ")?.parse::<u64>().ok()).unwrap()
    };
    let databases = || master.publish("grain", "role:db", "test.ping", vec![]).minions;
    wait_until("a match that reads nothing", || {
        let before = reads();
        assert_eq!(databases(), ["m7"]);
        reads() - before < 20
    });
    save(8, "db");
    assert_eq!(databases(), ["m7", "m8"]);
}
