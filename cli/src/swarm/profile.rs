//! How much the simulated minions are like real ones.

use saltern_common::{Map, Value, map, msgpack};

const REAL_GRAINS_BYTES: usize = 20_000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Profile {
    /// Tiny grains and returns; every unanswered request is a failure
    #[default]
    Small,
    /// 20 KB of grains, highstates and rollouts, and a stock minion's timeouts and retries
    Real,
    /// Small highstates and a rollout with some failures, for the demo's console
    #[value(hide = true)]
    Demo,
}

impl Profile {
    /// Returns the grains of a minion. In a real swarm, even numbers have the `role` web, and odd
    /// ones db.
    pub fn grains(self, id: &str, number: u32) -> Map {
        let mut grains = map! {
            "id" => id,
            "os" => "Simulated",
            "number" => number,
            "ipv4" => Value::from_iter(["127.0.0.1"]),
        };
        if self == Self::Real {
            grains.set("role", if number.is_multiple_of(2) { "web" } else { "db" });
            grains.set("interfaces", fill(REAL_GRAINS_BYTES, interface));
        }
        grains
    }
}

fn interface(index: usize) -> (String, Map) {
    let addresses = [format!("10.{}.{}.1", index / 250, index % 250), format!("fe80::{index:x}")];
    let interface = map! {
        "hwaddr" => format!("02:42:ac:11:{:02x}:{:02x}", index / 256, index % 256),
        "addresses" => Value::from_iter(addresses),
        "up" => true,
    };
    (format!("veth{index}"), interface)
}

/// Returns a map of as many entries as it takes to pack to about `bytes`.
pub(super) fn fill(bytes: usize, entry: impl Fn(usize) -> (String, Map)) -> Map {
    let (name, sample) = entry(100);
    let count = bytes / (name.len() + msgpack::encode_map(&sample).len());
    (0..count).map(entry).map(|(name, value)| (name.into(), value.into())).collect()
}
