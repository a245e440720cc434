//! The order in which Salt starts the reactions to one event: by `order`, and then by name.

use anyhow::anyhow;
use saltern_common::{Series, Value, glob, python};

use super::Failure;
use super::compile::Reaction;

/// `order: last` is this far behind the reactions that have no order.
const LAST: f64 = 1_000_000.0;
/// In 3008 each of these puts a reaction after those that it names. None waits for a result.
const REQUISITES: [&str; 9] = [
    "require",
    "require_any",
    "watch",
    "watch_any",
    "onchanges",
    "onchanges_any",
    "onfail",
    "onfail_any",
    "onfail_all",
];

/// A reaction, with all that decides when it starts.
struct Ranked {
    reaction: Reaction,
    /// Its index among the reactions as they were declared.
    index: usize,
    order: f64,
    /// Its own order, or the lower one of a reaction that requires it.
    effective_order: f64,
    label: String,
    /// The indexes of the reactions that it comes after.
    after: Vec<usize>,
}

pub(super) fn sort(reactions: Vec<Reaction>, series: Series) -> Result<Vec<Reaction>, Failure> {
    let mut ranked = rank(&reactions, series)?;
    ranked.sort_by(|a, b| {
        let by_order =
            a.effective_order.total_cmp(&b.effective_order).then(a.order.total_cmp(&b.order));
        by_order.then_with(|| a.label.cmp(&b.label)).then_with(|| match series {
            Series::V3006 => std::cmp::Ordering::Equal,
            Series::V3008 => a.reaction.id.cmp(&b.reaction.id),
        })
    });

    // Each round takes the first reaction whose requisites have all been taken.
    let mut is_taken = vec![false; ranked.len()];
    let mut sorted = Vec::new();
    while let Some(first) = ranked.first() {
        let is_ready = |item: &Ranked| item.after.iter().all(|index| is_taken[*index]);
        let Some(next) = ranked.iter().position(is_ready) else {
            let error = anyhow!("requisites go round in a circle");
            return Err(Failure::new(&first.reaction.origin, error));
        };
        let item = ranked.remove(next);
        is_taken[item.index] = true;
        sorted.push(item.reaction);
    }
    Ok(sorted)
}

fn rank(reactions: &[Reaction], series: Series) -> Result<Vec<Ranked>, Failure> {
    let default = default_order(reactions);
    let mut ranked = Vec::new();
    for (index, reaction) in reactions.iter().enumerate() {
        let after = match series {
            Series::V3006 => Vec::new(),
            Series::V3008 => required(reaction, reactions)?,
        };
        let order = order(reaction, default);
        let name = python::str(reaction.options.field("name"));
        let label = format!("{}{name}{}", reaction.client, reaction.function);
        let reaction = reaction.clone();
        ranked.push(Ranked { reaction, index, order, effective_order: order, label, after });
    }

    // A reaction with an `order` pulls forward the reactions that it requires.
    for (index, reaction) in reactions.iter().enumerate() {
        if !reaction.options.contains_key("order") {
            continue;
        }
        let given = given_order(reaction, default);
        for required in ranked[index].after.clone() {
            ranked[required].effective_order = ranked[required].effective_order.min(given);
        }
    }
    Ok(ranked)
}

/// Returns the order of a reaction that has none. It is above every whole number that is given.
fn default_order(reactions: &[Reaction]) -> f64 {
    let mut default: i64 = 1;
    for reaction in reactions {
        if let Some(order) = reaction.options.field("order").as_int::<i64>()
            && order >= default
        {
            default = order.saturating_add(100);
        }
    }
    default as f64
}

fn given_order(reaction: &Reaction, default: f64) -> f64 {
    match reaction.options.get("order") {
        Some(Value::Int(number)) => *number as f64,
        Some(Value::Float(number)) => *number,
        Some(Value::Bool(false)) => 0.0,
        Some(Value::Bool(true)) => 1.0,
        Some(Value::Text(word)) if word == "first" => 0.0,
        Some(Value::Text(word)) if word == "last" => default + LAST,
        _ => default,
    }
}

fn order(reaction: &Reaction, default: f64) -> f64 {
    let order = given_order(reaction, default) + reaction.name_order as f64 / 10_000.0;
    // A negative order counts from the end.
    if order < 0.0 { default + LAST + order } else { order }
}

/// Returns the indexes in `all` of the reactions that the requisites of `reaction` name.
fn required(reaction: &Reaction, all: &[Reaction]) -> Result<Vec<usize>, Failure> {
    let lists = REQUISITES.iter().filter_map(|key| reaction.options.field(key).as_list());
    let mut indexes = Vec::new();
    for requisite in lists.flatten() {
        let (kind, wanted) = match requisite.as_map().and_then(|map| map.first()) {
            Some((kind, wanted)) => (python::str(kind), python::str(wanted)),
            None => ("id".into(), python::str(requisite)),
        };
        let is_wanted = |other: &Reaction| {
            if kind == "sls" {
                return glob::matches(&wanted, &other.file);
            }
            let names = [other.id.as_str(), other.options.text("name").unwrap_or_default()];
            (kind == "id" || kind == other.client)
                && names.iter().any(|name| glob::matches(&wanted, name))
        };
        let found: Vec<_> = (0..all.len()).filter(|at| is_wanted(&all[*at])).collect();
        if found.is_empty() {
            let error = anyhow!("a requisite names `{kind}: {wanted:.100}`, and there is none");
            return Err(Failure::new(&reaction.origin, error));
        }
        indexes.extend(found);
    }
    Ok(indexes)
}
