//! Which minions a change of settings touches. It runs in a process of its own, since it compiles
//! every minion's pillar more than once.

use std::collections::BTreeSet;
use std::io::{Read, Write};

use anyhow::{Result, anyhow};
use saltern_common::impact::{Impact, ImpactQuery};
use saltern_common::target::{MinionView, ParseOptions, Target};
use saltern_common::{Map, MinionId, Value, ipc, msgpack, python};
use saltern_config::Config;
use saltern_render::Request;
use saltern_store::{Environments, MinionData};

use crate::fleet::{CachedMinion, Fleet};
use crate::pillar::compile_pillar;
use crate::process::die_with_master;

/// Reads an [`ImpactQuery`] on standard input, and writes an [`Impact`].
pub fn assess_impact(master_pid: i32) -> Result<()> {
    die_with_master(master_pid)?;
    let mut input = Vec::new();
    std::io::stdin().read_to_end(&mut input)?;
    let query = ipc::decode(&input)?;
    let assessing = std::thread::Builder::new()
        .stack_size(saltern_render::STACK_SIZE)
        .spawn(move || assess(&query))?;
    let impact = assessing.join().map_err(|_| anyhow!("the renderer panicked"))??;
    Ok(std::io::stdout().write_all(&ipc::encode(&impact))?)
}

/// The settings before or after the change.
struct ConfigVersion {
    config: Config,
    settings: Map,
}

/// A nodegroup whose members may differ. It has no target where it is missing or broken.
struct Nodegroup {
    name: String,
    before: Option<Target>,
    after: Option<Target>,
}

/// A minion, as it would be matched if it had this pillar.
struct WithPillar<'a> {
    minion: &'a CachedMinion<'a>,
    pillar: &'a Value,
}

fn assess(query: &ImpactQuery) -> Result<Impact> {
    let after = ConfigVersion::unpack(&query.after)?;
    let earlier = query.before.iter().map(|packed| ConfigVersion::unpack(packed));
    let earlier = earlier.collect::<Result<Vec<_>>>()?;
    let fleet = Fleet::default();
    let ids = fleet.accepted(&after.config)?;
    let mut impact = Impact::default();
    let Some(oldest) = earlier.first() else { return Ok(impact) };
    let groups = changeable_groups(&oldest.config, &after.config);
    let store = MinionData::new(&after.config.cachedir, after.config.saltern.salt_version);

    for id in ids.iter() {
        let minion = fleet.minion(&after.config, id);
        // Without grains we cannot say what its pillar is.
        if minion.grains().is_nil() {
            impact.unknown.push(id.clone());
            note_groups(&mut impact, &groups, id, &minion, [minion.pillar(); 2]);
            continue;
        }

        let asked = store.environments(id).unwrap_or_default();
        let compile = |version: &ConfigVersion| version.pillar(id, minion.grains(), &asked);
        let old: Option<Vec<_>> = earlier.iter().map(compile).collect();
        let (Some(old), Some(new)) = (old, compile(&after)) else {
            impact.python.push(id.clone());
            note_groups(&mut impact, &groups, id, &minion, [minion.pillar(); 2]);
            continue;
        };

        let keys: BTreeSet<_> = old.iter().flat_map(|old| changed_keys(old, &new)).collect();
        if !keys.is_empty() {
            impact.pillar.insert(id.clone(), keys.into_iter().collect());
        }
        note_groups(&mut impact, &groups, id, &minion, [&old[0], &new]);
    }
    Ok(impact)
}

/// Adds to `impact` the nodegroups that the minion joins or leaves.
fn note_groups(
    impact: &mut Impact,
    groups: &[Nodegroup],
    id: &MinionId,
    minion: &CachedMinion<'_>,
    [old_pillar, new_pillar]: [&Value; 2],
) {
    let matches = |target: &Option<Target>, pillar: &Value| {
        target.as_ref().is_some_and(|target| target.matches(&WithPillar { minion, pillar }))
    };
    for group in groups {
        let was_in = matches(&group.before, old_pillar);
        let is_in = matches(&group.after, new_pillar);
        if was_in == is_in {
            continue;
        }
        let membership = impact.nodegroups.entry(group.name.clone()).or_default();
        if is_in {
            membership.joined.push(id.clone());
        } else {
            membership.left.push(id.clone());
        }
    }
}

impl MinionView for WithPillar<'_> {
    fn id(&self) -> &str {
        self.minion.id()
    }

    fn grains(&self) -> &Value {
        self.minion.grains()
    }

    fn pillar(&self) -> &Value {
        self.pillar
    }
}

impl ConfigVersion {
    fn unpack(packed: &[u8]) -> Result<Self> {
        let settings = msgpack::decode_map(packed)?;
        Ok(Self { config: Config::from_resolved(&settings)?, settings })
    }

    /// Returns `None` if only Python can compile the pillar, since a dry run must set off none of
    /// its plug-ins.
    fn pillar(&self, minion: &MinionId, grains: &Value, asked: &Environments) -> Option<Value> {
        let request = Request {
            minion,
            grains,
            saltenv: asked.saltenv.as_deref(),
            pillarenv: asked.pillarenv.as_deref(),
            overrides: &Map::new(),
        };
        let compiled = compile_pillar(&self.config, &self.settings, &request);
        let needs_python = compiled.is_refused() && self.config.saltern.python.is_some();
        (!needs_python).then(|| compiled.pillar.into())
    }
}

/// Returns the nodegroups that are written differently, and those that go by pillar.
fn changeable_groups(before: &Config, after: &Config) -> Vec<Nodegroup> {
    let sides = [&before.nodegroups, &after.nodegroups];
    let names: BTreeSet<_> = sides.iter().flat_map(|groups| groups.names()).collect();
    let matches_pillar = |word: &String| word.starts_with(['I', 'J']) && word.contains('@');
    let mut changeable = Vec::new();
    for name in names {
        let [old, new] = sides.map(|groups| groups.expand("nodegroup", &name.into()).ok());
        if old != new || new.iter().flatten().any(matches_pillar) {
            let [before, after] = sides.map(|groups| {
                Target::parse("nodegroup", &name.into(), ParseOptions::new(groups)).ok()
            });
            changeable.push(Nodegroup { name: name.into(), before, after });
        }
    }
    changeable
}

/// Returns the keys whose values differ, as `outer:inner`. The values are left out, since they are
/// the secrets.
pub fn changed_keys(old: &Value, new: &Value) -> Vec<String> {
    let (Value::Map(old), Value::Map(new)) = (old, new) else { return Vec::new() };
    let added = new.keys().filter(|key| !old.contains_key(*key));
    let mut changed = Vec::new();
    for key in old.keys().chain(added) {
        let name = python::str(key);
        match (old.get(key), new.get(key)) {
            (Some(old @ Value::Map(_)), Some(new @ Value::Map(_))) => {
                let inner_keys = changed_keys(old, new);
                changed.extend(inner_keys.iter().map(|inner| format!("{name}:{inner}")));
            }
            (old, new) if old != new => changed.push(name),
            _ => {}
        }
    }
    changed
}
