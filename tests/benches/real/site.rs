//! The files of a real site, and the data that its master has cached.

use std::fs;

use saltern::client::minion::SignIn;
use saltern::client::publisher::Publisher;
use saltern::swarm::Profile;
use saltern_common::{Map, MinionId, Series, Value, map};
use saltern_config::{Loaded, yaml};
use saltern_master::control::protocol::Site as ClientSettings;
use saltern_store::{Kind, MinionData};
use saltern_tests::{FakeMinion, Site, block_on, identity};

use crate::contender::Contender;

pub(super) const METRICS: &str = "saltern: {metrics: '$HOST:24507'}";
pub(super) const METRICS_PORT: u16 = 24507;
pub(super) const PILLAR_BYTES: usize = 200_000;
/// A file system allows only so many links to one file.
const LINKS_PER_FILE: usize = 50_000;

/// Returns the YAML of accounts that pack to about this size.
fn accounts(bytes: usize) -> String {
    let account = |number| {
        format!(
            "  user{number}:\n    uid: {}\n    home: /home/user{number}\n    shell: /bin/bash\n    \
            groups: [staff, team{}]\n    key: ssh-ed25519 AAAAC3NzaC1lZDI1NTE5{number:048}\n",
            2000 + number,
            number % 40
        )
    };
    format!("accounts:\n{}", (0..bytes / 165).map(account).collect::<String>())
}

/// Adds a file of this size to the three small Jinja files of every minion's pillar.
pub(super) fn write_pillar(site: &Site, bytes: usize) {
    site.write("pillar/accounts.sls", &accounts(bytes));
    site.write("pillar/top.sls", "base: {'*': [host, users, app, accounts], 'N@canaries': [new]}");
    site.write("pillar/new.sls", "new: true");
}

/// Writes 300 files, among them the SLS files and the managed files of a highstate.
pub(super) fn write_states(site: &Site) {
    site.write("states/top.sls", "base: {'*': ['*']}");
    for formula in 0..30 {
        site.write(
            &format!("states/formula{formula}/init.sls"),
            &"# A line of a state.\n".repeat(200),
        );
        for file in 0..9 {
            site.write(
                &format!("states/formula{formula}/files/{file}.conf"),
                &"option = 1\n".repeat(400),
            );
        }
    }
}

/// Accepts the keys of `m1` and the following.
pub(super) fn accept(site: &Site, minions: usize) {
    fs::create_dir_all(site.path("pki/minions")).unwrap();
    for number in 1..=minions {
        let original = format!("key{}", number / LINKS_PER_FILE);
        if !site.path(&original).exists() {
            site.write(&original, &identity(0).public_pem);
        }
        fs::hard_link(site.path(&original), site.path(&format!("pki/minions/m{number}"))).unwrap();
    }
}

/// Accepts minions, and caches their grains, pillar and mine. Even numbers have the role `web`.
pub(super) fn accept_with_data(site: &Site, minions: usize) {
    accept(site, minions);
    let config = Loaded::read(&site.path("etc")).unwrap().config;
    let series = config.saltern.salt_version;
    let store = MinionData::new(&config.cachedir, series);
    let id = |number| MinionId::parse(&format!("m{number}")).unwrap();
    for number in [1, 2] {
        let grains = Profile::Real.grains("m", number as u32);
        let mut pillar = yaml::parse(&accounts(PILLAR_BYTES)).unwrap().into_map().unwrap();
        pillar.set("role", grains.field("role"));
        store.save(&id(number), &grains, &pillar).unwrap();
        let other = map! { "keys" => "x".repeat(10_000) };
        let mine = map! { "other" => other, "network.ip_addrs" => Value::from_iter(["10.0.0.1"]) };
        store.save_mine(&id(number), &mine).unwrap();
    }
    let kinds: &[_] =
        if series == Series::V3006 { &[Kind::Grains, Kind::Mine] } else { &Kind::ALL };
    for number in 3..=minions {
        for kind in kinds {
            let path = store.path(*kind, &id(number));
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::hard_link(store.path(*kind, &id(2 - number % 2)), path).unwrap();
        }
    }
}

/// Makes a site for the contender, whose pillar and states are still small.
pub(super) fn of(contender: Contender, settings: &str) -> Site {
    let site = contender.site("");
    site.write("etc/master.d/case.conf", settings);
    site.write("etc/master.d/metrics.conf", METRICS);
    site
}

pub(super) fn addresses(site: &Site) -> ClientSettings {
    ClientSettings::of(&Loaded::read(&site.path("etc")).unwrap().config)
}

pub(super) fn publisher(site: &Site) -> Publisher {
    block_on(Publisher::connect(&addresses(site))).unwrap()
}

/// Signs a minion in at any master.
pub(super) fn minion(site: &Site, id: &str) -> FakeMinion {
    let mut minion = FakeMinion::connect(site.request_address(), id, 0);
    assert_eq!(minion.sign_in(), SignIn::Accepted);
    minion
}

/// Returns the fields of a pillar request, in a stock minion's order.
pub(super) fn pillar_request() -> Map {
    map! { "grains" => Profile::Real.grains("m", 1), "saltenv" => "base", "ver" => "2" }
}
