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

use saltern_store::{Environments, MinionData};

use crate::fleet::{Fleet, Known};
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
    let Some(oldest) = earlier.first() else { return Ok(impact) };
    let groups = changeable_groups(&oldest.config, &after.config);
    let store = MinionData::new(&after.config.cachedir, after.config.saltern.salt_version);
    for id in ids.iter() {
        let (minion, asked) =
            (fleet.known(&after.config, id), store.environments(id).unwrap_or_default());
        // Without grains we cannot say what its pillar is.
        let compile = |side: &Side| {
            (!minion.grains().is_nil()).then(|| side.pillar(id, minion.grains(), &asked)).flatten()
        };
        let (old, new): (Option<Vec<_>>, _) =
            (earlier.iter().map(compile).collect(), compile(&after));
        let pillars = match old.as_ref().zip(new.as_ref()) {
            Some((old, new)) => {
                let keys: BTreeSet<_> = old.iter().flat_map(|old| changed_keys(old, new)).collect();
                impact
                    .pillar
                    .extend((!keys.is_empty()).then(|| (id.clone(), keys.into_iter().collect())));
                [&old[0], new]
            }
            None => {
                if minion.grains().is_nil() { &mut impact.unknown } else { &mut impact.python }
                    .push(id.clone());
                [minion.pillar(); 2]
            }
        };
        for (name, targets) in &groups {
            let [was_in, is_in] = [0, 1].map(|side| {
                targets[side]
                    .as_ref()
                    .is_some_and(|target| target.matches(&WithPillar(&minion, pillars[side])))
            });
            if was_in != is_in {
                let Membership { joined, left } =
                    impact.nodegroups.entry(name.clone()).or_default();
                if is_in { joined } else { left }.push(id.clone());
            }
        }
    }
    Ok(impact)
}

struct WithPillar<'a>(&'a Known<'a>, &'a Value);

impl Subject for WithPillar<'_> {
    fn id(&self) -> &str {
        self.0.id()
    }

    fn grains(&self) -> &Value {
        self.0.grains()
    }

    fn pillar(&self) -> &Value {
        self.1
    }
}

impl Side {
    /// `None` if only Python can compile it, whose plug-ins a dry run must not set off.
    fn pillar(&self, minion: &MinionId, grains: &Value, asked: &Environments) -> Option<Value> {
        let (saltenv, pillarenv) = (asked.saltenv.as_deref(), asked.pillarenv.as_deref());
        let request = Request { minion, grains, saltenv, pillarenv, overrides: &Map::new() };
        let compiled = compile_pillar(&self.config, &self.settings, &request);
        (!compiled.is_refused() || self.config.saltern.python.is_none())
            .then(|| compiled.pillar.into())
    }
}

/// Those that are written differently, and those that go by pillar.
fn changeable_groups(before: &Config, after: &Config) -> Vec<(String, [Option<Target>; 2])> {
    let sides = [&before.nodegroups, &after.nodegroups];
    let names: BTreeSet<_> = sides.iter().flat_map(|groups| groups.names()).collect();
    let can_change = |name: &&str| {
        let [old, new] = sides.map(|groups| groups.expand("nodegroup", &(*name).into()).ok());
        old != new
            || new
                .into_iter()
                .flatten()
                .any(|word| word.starts_with(['I', 'J']) && word.contains('@'))
    };
    let targets = |name: &str| {
        sides.map(|groups| Target::parse("nodegroup", &name.into(), Dialect::new(groups)).ok())
    };
    names.into_iter().filter(can_change).map(|name| (name.into(), targets(name))).collect()
}

/// Names only, since the values are the secrets.
pub fn changed_keys(old: &Value, new: &Value) -> Vec<String> {
    let (Value::Map(old), Value::Map(new)) = (old, new) else { return Vec::new() };
    let of_key = |key: &Value| match (old.get(key), new.get(key), python::str(key)) {
        (Some(old @ Value::Map(_)), Some(new @ Value::Map(_)), name) => {
            changed_keys(old, new).iter().map(|inner| format!("{name}:{inner}")).collect()
        }
        (old, new, name) => Vec::from_iter((old != new).then_some(name)),
    };
    old.keys().chain(new.keys().filter(|key| !old.contains_key(*key))).flat_map(of_key).collect()
}
