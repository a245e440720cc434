//! The mine: what minions publish about themselves for others to read.
//!
//! The master sends one minion's updates one at a time, so none is lost between read and write.

use anyhow::{Context as _, Result};
use saltern_common::target::{Dialect, Target};
use saltern_common::{Map, MinionId, Value, map, python};

use crate::context::Context;

use crate::session::Caller;

/// Marks an entry that holds its value in `__data__`, and may say who can read it.
const GUARDED: &str = "__saltmine_acl__";

pub(crate) fn update(context: &mut Context<'_>, caller: &Caller, mut load: Map) -> Result<Value> {
    let data = load.take("data").into_map().context("the data is not a map")?;
    change(context, caller, load.field("clear").is_truthy(), |mine| mine.extend(data))
}

pub(crate) fn delete(context: &mut Context<'_>, caller: &Caller, load: Map) -> Result<Value> {
    change(context, caller, false, |mine| _ = mine.shift_remove(load.field("fun")))
}

pub(crate) fn flush(context: &mut Context<'_>, caller: &Caller, _: Map) -> Result<Value> {
    change(context, caller, true, |_| {})
}

fn change(
    context: &Context<'_>,
    caller: &Caller,
    from_scratch: bool,
    edit: impl FnOnce(&mut Map),
) -> Result<Value> {
    if context.config.minion_data_cache || context.config.enforce_mine_cache {
        let mut mine = if from_scratch { Map::new() } else { stored(context, &caller.id) };
        edit(&mut mine);
        context.minion_data().save_mine(&caller.id, &mine)?;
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
    let dialect = Dialect { exact_pillar: true, ..Dialect::new(&context.config.nodegroups) };
    let mut found = Map::new();
    let Ok(target) = Target::parse(&kind, load.field("tgt"), dialect)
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
            let entry = map! { &id => value };
            found.merge(
                if by_function {
                    map! { function => entry }
                } else {
                    entry
                },
                false,
            );
        }
    }
    Ok(found.into())
}

fn visible<'a>(context: &Context<'_>, caller: &Caller, entry: &'a Value) -> Option<&'a Value> {
    let Some(guard) = entry.as_map().filter(|entry| entry.contains_key(GUARDED)) else {
        return Some(entry);
    };
    if let Some(readers) = guard.get("allow_tgt") {
        // The owner could learn of a reader's pillar from this, so wildcards do not work here either.
        let dialect = Dialect { exact_pillar: true, ..Dialect::new(&context.config.nodegroups) };
        let readers =
            Target::parse(guard.text("allow_tgt_type").unwrap_or("glob"), readers, dialect).ok()?;
        context.fleet.among(context.config, &readers, std::slice::from_ref(&caller.id)).pop()?;
    }
    Some(guard.field("__data__"))
}
