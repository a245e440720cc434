//! The mine: what minions publish about themselves for others to read.
//!
//! The master sends one minion's updates one at a time, so none is lost between read and write.

use anyhow::{Context as _, Result};
use saltern_common::target::{ParseOptions, Target};
use saltern_common::{Map, MinionId, Value, map, python};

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

fn save(context: &Context<'_>, caller: &Caller, mine: &Map) -> Result<Value> {
    if is_kept(context) {
        context.minion_data().save_mine(&caller.id, mine)?;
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

    for id in context.fleet.select(context.config, &target)? {
        let mine = stored(context, &id);
        for function in &functions {
            let Some(value) =
                mine.get(function.as_str()).and_then(|entry| visible(context, caller, entry))
            else {
                continue;
            };
            let mut entry = map! { &id => value };
            if by_function {
                entry = map! { function => entry };
            }
            found.merge(entry, false);
        }
    }
    Ok(found.into())
}

/// Returns the value of an entry, if the caller may read it.
fn visible<'a>(context: &Context<'_>, caller: &Caller, entry: &'a Value) -> Option<&'a Value> {
    let Some(guard) = entry.as_map().filter(|entry| entry.contains_key(GUARDED)) else {
        return Some(entry);
    };
    if let Some(readers) = guard.get("allow_tgt") {
        // Wildcards would let the owner probe a reader's pillar, so they do not work here either.
        let options =
            ParseOptions { exact_pillar: true, ..ParseOptions::new(&context.config.nodegroups) };
        let readers =
            Target::parse(guard.text("allow_tgt_type").unwrap_or("glob"), readers, options).ok()?;
        let caller = std::slice::from_ref(&caller.id);
        if context.fleet.select_among(context.config, &readers, caller).is_empty() {
            return None;
        }
    }
    Some(guard.field("__data__"))
}
