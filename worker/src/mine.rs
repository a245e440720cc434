//! The mine: what minions publish about themselves for others to read.
//!
//! The master sends one minion's updates one at a time, so none is lost between read and write.

use std::collections::{HashMap, HashSet};

use anyhow::{Context as _, Result};
use saltern_common::ipc::Copies;
use saltern_common::target::{DataKeys, ParseOptions, Target};
use saltern_common::{Map, MinionId, Value, python};
use saltern_store::Kind;

use crate::context::Context;
use crate::session::Caller;

/// This key marks an entry that holds its value in `__data__`, and may say who can read it.
const GUARDED: &str = "__saltmine_acl__";

pub(crate) fn update(context: &mut Context<'_>, caller: &Caller, mut load: Map) -> Result<Value> {
    let data = load.take("data").into_map().context("the data is not a map")?;
    let mut mine = if load.field("clear").is_truthy() { Map::new() } else { own(context, caller) };
    mine.extend(data);
    save(context, caller, &mine)
}

pub(crate) fn delete(context: &mut Context<'_>, caller: &Caller, load: Map) -> Result<Value> {
    let mut mine = own(context, caller);
    mine.shift_remove(load.field("fun"));
    save(context, caller, &mine)
}

pub(crate) fn flush(context: &mut Context<'_>, caller: &Caller, _: Map) -> Result<Value> {
    save(context, caller, &Map::new())
}

fn is_kept(context: &Context<'_>) -> bool {
    context.config.minion_data_cache || context.config.enforce_mine_cache
}

fn own(context: &Context<'_>, caller: &Caller) -> Map {
    if is_kept(context) { stored(context, &caller.id) } else { Map::new() }
}

fn save(context: &mut Context<'_>, caller: &Caller, mine: &Map) -> Result<Value> {
    if is_kept(context) {
        let store = context.minion_data();
        store.save_mine(&caller.id, mine)?;
        // This is shared even if it is as before, because a runner may have cleared it elsewhere.
        context.share(Copies::All, || Ok(vec![store.path(Kind::Mine, &caller.id)]))?;
    }
    Ok(true.into())
}

fn stored(context: &Context<'_>, id: &MinionId) -> Map {
    context
        .minion_data()
        .mine(id)
        .inspect_err(|error| log::warn!("the mine of {id} counts as empty: {error}"))
        .unwrap_or_default()
}

pub(crate) fn get(context: &mut Context<'_>, caller: &Caller, load: Map) -> Result<Value> {
    // For several functions, the reply has the minions under the name of each.
    let (mut functions, by_function): (Vec<String>, _) = match load.field("fun") {
        Value::List(functions) => (functions.iter().map(python::str).collect(), true),
        Value::Text(names) => {
            let names: Vec<String> = names.split(',').map(Into::into).collect();
            let are_several = names.iter().any(|name| *name != names[0]);
            (names, are_several)
        }
        _ => (Vec::new(), false),
    };
    let mut seen = HashSet::new();
    functions.retain(|function| seen.insert(function.clone()));
    functions.retain(|function| context.config.mine_get.allows(caller.id.as_str(), function));
    let kind = load.text("tgt_type").or(load.text("expr_form")).unwrap_or("glob").to_lowercase();
    let options =
        ParseOptions { exact_pillar: true, ..ParseOptions::new(&context.config.nodegroups) };
    let mut found = Map::new();
    let Ok(target) = Target::parse(&kind, load.field("tgt"), options)
        .inspect_err(|error| log::warn!("mine.get from {}: {error}", caller.id))
    else {
        return Ok(found.into());
    };

    let wanted = DataKeys::These(functions.iter().cloned().collect());
    let mut values = Vec::from_iter(functions.iter().map(|_| Map::new()));
    let mut readers = ReaderCheck { context, caller, verdicts: HashMap::new() };
    for id in &context.fleet.select(context.config, &target)?.ids {
        let mine = context.fleet.excerpt(context.config, id, Kind::Mine, &wanted);
        for (function, values) in functions.iter().zip(&mut values) {
            let entry = mine.value.as_map().and_then(|mine| mine.get(function.as_str()));
            if let Some(value) = entry.and_then(|entry| readers.visible(entry)) {
                values.set(id, value);
            }
        }
    }
    if !by_function {
        return Ok(values.pop().unwrap_or_default().into());
    }
    for (function, values) in functions.iter().zip(values).filter(|(_, found)| !found.is_empty()) {
        found.set(function, values);
    }
    Ok(found.into())
}

/// Decides which guarded entries the caller may read.
struct ReaderCheck<'a> {
    context: &'a Context<'a>,
    caller: &'a Caller,
    /// Whether the caller matches each target and its type. Most minions guard an entry alike.
    verdicts: HashMap<(Value, String), bool>,
}

impl ReaderCheck<'_> {
    /// Returns the value of an entry, if the caller may read it.
    fn visible<'a>(&mut self, entry: &'a Value) -> Option<&'a Value> {
        let Some(guard) = entry.as_map().filter(|entry| entry.contains_key(GUARDED)) else {
            return Some(entry);
        };
        let kind = guard.text("allow_tgt_type").unwrap_or("glob");
        let may_read = guard.get("allow_tgt").is_none_or(|readers| self.is_among(readers, kind));
        may_read.then(|| guard.field("__data__"))
    }

    fn is_among(&mut self, readers: &Value, kind: &str) -> bool {
        let Context { config, fleet, .. } = *self.context;
        *self.verdicts.entry((readers.clone(), kind.into())).or_insert_with(|| {
            // Wildcards would let the owner probe a reader's pillar, so they do not work here.
            let options =
                ParseOptions { exact_pillar: true, ..ParseOptions::new(&config.nodegroups) };
            Target::parse(kind, readers, options).is_ok_and(|readers| {
                !fleet.select_among(config, &readers, [&self.caller.id]).is_empty()
            })
        })
    }
}
