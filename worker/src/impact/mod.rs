//! Which minions a change of settings touches.
//!
//! That may take each minion's pillar, compiled more than once. So the master deals the minions out
//! to its workers in slices, and [`Reach`] spares those whose pillar cannot have changed.

mod groups;

use std::cell::OnceCell;
use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow};
use saltern_common::impact::Impact;
use saltern_common::target::MinionView;
use saltern_common::{Map, MinionId, Value, ipc, map, python};
use saltern_config::Config;
use saltern_render::Request;
use saltern_store::{Environments, KeyStore, MinionData};

use groups::Nodegroups;

use crate::comparison::{Comparison, ConfigVersion, Reach};
use crate::context::Context;
use crate::parent::die_with_master;
use crate::pillar::{compile_without_side_effects, top_matches};

/// A slice ends after this long, so that the minions' own requests get their turn.
const SLICE_TIME: Duration = Duration::from_millis(250);

/// A minion as the master has cached it. Its pillar is read only if a nodegroup goes by it.
struct CachedMinion<'a> {
    id: &'a MinionId,
    store: Option<MinionData<'a>>,
    grains: Value,
    pillar: OnceCell<Value>,
}

/// The master asks for the impact on some `minions`. The answer covers the first `count` of them.
pub(crate) fn assess_slice(context: &mut Context<'_>, load: Map) -> Result<Value> {
    let number = load.field("number").as_int().context("the comparison has no number")?;
    let query = load.field("query").as_bytes().context("there is no query")?;
    let comparison = context.snapshot.comparison.get(number, query)?;
    let groups = comparison.nodegroups();

    let began = Instant::now();
    let mut impact = Impact::default();
    let mut count = 0_u64;
    for id in load.field("minions").as_list().unwrap_or_default() {
        comparison.assess(&MinionId::parse(&python::str(id))?, &groups, &mut impact);
        count += 1;
        if began.elapsed() >= SLICE_TIME {
            break;
        }
    }
    Ok(map! { "count" => count, "impact" => ipc::encode(&impact).to_vec() }.into())
}

/// Reads an [`ImpactQuery`] on standard input, and writes the [`Impact`] on every minion.
pub fn assess_impact(master_pid: i32) -> Result<()> {
    die_with_master(master_pid)?;
    let mut input = Vec::new();
    std::io::stdin().read_to_end(&mut input)?;
    let assessing = std::thread::Builder::new()
        .stack_size(saltern_render::STACK_SIZE)
        .spawn(move || assess_all(&input))?;
    let impact = assessing.join().map_err(|_| anyhow!("the renderer panicked"))??;
    Ok(std::io::stdout().write_all(&ipc::encode(&impact))?)
}

fn assess_all(query: &[u8]) -> Result<Impact> {
    let comparison = Comparison::unpack(query)?;
    let groups = comparison.nodegroups();
    let mut impact = Impact::default();
    for id in KeyStore::new(&comparison.after.config.pki_dir).accepted()? {
        comparison.assess(&id, &groups, &mut impact);
    }
    Ok(impact)
}

impl Comparison {
    fn nodegroups(&self) -> Nodegroups {
        let oldest = self.before.first().unwrap_or(&self.after);
        Nodegroups::that_may_change(&oldest.config, &self.after.config)
    }

    /// Adds to `impact` what the change does to one minion.
    fn assess(&self, id: &MinionId, groups: &Nodegroups, impact: &mut Impact) {
        let minion = CachedMinion::read(&self.after.config, id);
        match self.pillars(&minion, impact) {
            Some([old, new]) => {
                groups.compare(id, &minion.with_pillar(old), &minion.with_pillar(new), impact);
            }
            None => groups.compare(id, &minion, &minion, impact),
        }
    }

    /// Notes how the minion's pillar changes. Returns its oldest and its new pillar, if those had
    /// to be compiled and could be.
    fn pillars(&self, minion: &CachedMinion<'_>, impact: &mut Impact) -> Option<[Value; 2]> {
        let id = minion.id;
        // Without grains we cannot say what its pillar is.
        let Some(store) = minion.store.filter(|_| !minion.grains.is_nil()) else {
            impact.unknown.push(id.clone());
            return None;
        };
        let Environments { saltenv, pillarenv } = store.environments(id).unwrap_or_default();
        let request = Request {
            minion: id,
            grains: &minion.grains,
            saltenv: saltenv.as_deref(),
            pillarenv: pillarenv.as_deref(),
            overrides: &Map::new(),
        };
        if self.reach == Reach::TopFiles && self.assigns_same_files(&request) {
            return None;
        }

        let old: Option<Vec<_>> = self.before.iter().map(|old| old.pillar(&request)).collect();
        let Some((old, new)) = old.and_then(|old| Some((old, self.after.pillar(&request)?))) else {
            impact.python.push(id.clone());
            return None;
        };
        let keys: BTreeSet<_> = old.iter().flat_map(|old| changed_keys(old, &new)).collect();
        if !keys.is_empty() {
            impact.pillar.insert(id.clone(), keys.into_iter().collect());
        }
        Some([old.into_iter().next()?, new])
    }

    fn assigns_same_files(&self, request: &Request<'_>) -> bool {
        let matches =
            |version: &ConfigVersion| top_matches(&version.config, &version.settings, request);
        let new = matches(&self.after);
        new.is_some() && self.before.iter().all(|old| matches(old) == new)
    }
}

impl ConfigVersion {
    /// Returns `None` if the pillar needs Python or gpg, since a dry run must set off no plug-in.
    fn pillar(&self, request: &Request<'_>) -> Option<Value> {
        let compiled = compile_without_side_effects(&self.config, &self.settings, request)?;
        let needs_python = compiled.is_refused() && self.config.saltern.python.is_some();
        (!needs_python).then(|| compiled.pillar.into())
    }
}

impl<'a> CachedMinion<'a> {
    /// A damaged file counts as a missing one.
    fn read(config: &'a Config, id: &'a MinionId) -> Self {
        let store = config
            .minion_data_cache
            .then(|| MinionData::new(&config.cachedir, config.saltern.salt_version));
        let grains = store.and_then(|store| store.grains(id).ok()).unwrap_or_default();
        Self { id, store, grains, pillar: OnceCell::new() }
    }

    /// Returns the minion as it would be matched if it had this pillar.
    fn with_pillar(&self, pillar: Value) -> Self {
        Self { grains: self.grains.clone(), pillar: pillar.into(), ..*self }
    }
}

impl MinionView for CachedMinion<'_> {
    fn id(&self) -> &str {
        self.id.as_str()
    }

    fn grains(&self) -> &Value {
        &self.grains
    }

    fn pillar(&self) -> &Value {
        let read = || self.store?.pillar(self.id).ok();
        self.pillar.get_or_init(|| read().unwrap_or_default())
    }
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
