//! Which minions a change of settings touches. It runs in a process of its own, since it compiles
//! every minion's pillar more than once.

use std::collections::BTreeSet;
use std::io::{Read, Write};

use anyhow::{Result, anyhow};
use saltern_common::impact::{Impact, Membership, Question};
use saltern_common::target::{Dialect, Subject, Target};
use saltern_common::{Map, MinionId, Value, ipc, msgpack, python};
use saltern_config::Config;
use saltern_render::Request;

use crate::fleet::Fleet;
use crate::pillar::compile_pillar;
use crate::process::follow;

/// Reads a [`Question`] on standard input, and writes an [`Impact`].
pub fn assess_impact(master_pid: i32) -> Result<()> {
    follow(master_pid)?;
    let mut input = Vec::new();
    std::io::stdin().read_to_end(&mut input)?;
    let question = ipc::decode(&input)?;
    let assessing = std::thread::Builder::new()
        .stack_size(saltern_render::STACK_SIZE)
        .spawn(move || assess(&question))?;
    let impact = assessing.join().map_err(|_| anyhow!("the renderer panicked"))??;
    Ok(std::io::stdout().write_all(&ipc::encode(&impact))?)
}

struct Side {
    config: Config,
    settings: Map,
}

fn assess(question: &Question) -> Result<Impact> {
    let side = |packed: &bytes::Bytes| {
        let settings = msgpack::decode_map(packed)?;
        anyhow::Ok(Side { config: Config::from_resolved(&settings)?, settings })
    };
    let (after, earlier) =
        (side(&question.after)?, question.before.iter().map(side).collect::<Result<Vec<_>>>()?);
    let (fleet, mut impact) = (Fleet::default(), Impact::default());
    let ids = fleet.accepted(&after.config)?;
    let groups = earlier
        .first()
        .map(|before| changed_groups(&before.config, &after.config))
        .unwrap_or_default();
    for id in ids.iter() {
        let minion = fleet.known(&after.config, id);
        for (name, targets) in &groups {
            let [was_in, is_in] = targets
                .each_ref()
                .map(|target| target.as_ref().is_some_and(|target| target.matches(&minion)));
            if was_in != is_in {
                let Membership { joined, left } =
                    impact.nodegroups.entry(name.clone()).or_default();
                if is_in { joined } else { left }.push(id.clone());
            }
        }
        // Without grains we cannot say what its pillar is.
        if minion.grains().is_nil() {
            impact.unknown.push(id.clone());
            continue;
        }
        let (new, mut keys) = (after.pillar(id, minion.grains()), BTreeSet::new());
        earlier.iter().for_each(|before| {
            changed_keys("", &before.pillar(id, minion.grains()), &new, &mut keys)
        });
        impact.pillar.extend((!keys.is_empty()).then(|| (id.clone(), keys.into_iter().collect())));
    }
    Ok(impact)
}

impl Side {
    fn pillar(&self, minion: &MinionId, grains: &Value) -> Map {
        let request =
            Request { minion, grains, saltenv: None, pillarenv: None, overrides: &Map::new() };
        compile_pillar(&self.config, &self.settings, &request).pillar
    }
}

fn changed_groups(before: &Config, after: &Config) -> Vec<(String, [Option<Target>; 2])> {
    let sides = [&before.nodegroups, &after.nodegroups];
    let names: BTreeSet<_> = sides.iter().flat_map(|groups| groups.names()).collect();
    let differs = |name: &&str| {
        sides[0].expand("nodegroup", &(*name).into()).ok()
            != sides[1].expand("nodegroup", &(*name).into()).ok()
    };
    let targets = |name: &str| {
        sides.map(|groups| Target::parse("nodegroup", &name.into(), Dialect::new(groups)).ok())
    };
    names.into_iter().filter(differs).map(|name| (name.into(), targets(name))).collect()
}

/// Names only, since the values are the secrets.
fn changed_keys(prefix: &str, old: &Map, new: &Map, keys: &mut BTreeSet<String>) {
    for key in old.keys().chain(new.keys().filter(|key| !old.contains_key(*key))) {
        let path = format!("{prefix}{}", python::str(key));
        match (old.get(key), new.get(key)) {
            (Some(Value::Map(old)), Some(Value::Map(new))) => {
                changed_keys(&format!("{path}:"), old, new, keys)
            }
            (old, new) => keys.extend((old != new).then_some(path)),
        }
    }
}
