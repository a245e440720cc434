//! The order in which Salt starts the reactions to one event: by `order`, and then by name.

use anyhow::anyhow;
use saltern_common::{Series, Value, glob, python};

use super::Failure;
use super::compile::Reaction;

/// How far `order: last` is behind the reactions that have no order.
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

struct Waiting {
    reaction: Reaction,
    order: f64,
    /// Its order, or a lower one that is given to a reaction that requires it.
    urgency: f64,
    label: String,
    /// The places, as declared, of those that it comes after.
    after: Vec<usize>,
}

pub(super) fn sort(reactions: Vec<Reaction>, series: Series) -> Result<Vec<Reaction>, Failure> {
    let default = default_order(&reactions);
    let mut waiting = Vec::new();
    for reaction in &reactions {
        let after = match series {
            Series::V3006 => Vec::new(),
            Series::V3008 => required(reaction, &reactions)?,
        };
        let order = order(reaction, default);
        let name = python::str(reaction.options.field("name"));
        let label = format!("{}{name}{}", reaction.client, reaction.function);
        waiting.push(Waiting { reaction: reaction.clone(), order, urgency: order, label, after });
    }
    for (place, later) in reactions.iter().enumerate() {
        if later.options.contains_key("order") {
            for earlier in waiting[place].after.clone() {
                waiting[earlier].urgency =
                    waiting[earlier].urgency.min(given_order(later, default));
            }
        }
    }

    let mut waiting: Vec<_> = waiting.into_iter().enumerate().collect();
    waiting.sort_by(|(_, a), (_, b)| {
        let by_order = a.urgency.total_cmp(&b.urgency).then(a.order.total_cmp(&b.order));
        by_order.then_with(|| a.label.cmp(&b.label)).then_with(|| match series {
            Series::V3006 => std::cmp::Ordering::Equal,
            Series::V3008 => a.reaction.id.cmp(&b.reaction.id),
        })
    });
    let mut is_placed = vec![false; waiting.len()];
    let mut sorted = Vec::new();
    while let Some((_, first)) = waiting.first() {
        let is_ready = |(_, item): &(usize, Waiting)| item.after.iter().all(|at| is_placed[*at]);
        let Some(next) = waiting.iter().position(is_ready) else {
            return Err((
                first.reaction.origin.clone(),
                anyhow!("requisites go round in a circle"),
            ));
        };
        let (place, item) = waiting.remove(next);
        is_placed[place] = true;
        sorted.push(item.reaction);
    }
    Ok(sorted)
}

/// That of a reaction with no `order`, which is above every whole number that is given.
fn default_order(reactions: &[Reaction]) -> f64 {
    let given = reactions.iter().filter_map(|reaction| reaction.options.field("order").as_int());
    given.fold(
        1,
        |default, order: i64| if order >= default { order.saturating_add(100) } else { default },
    ) as f64
}

fn given_order(reaction: &Reaction, default: f64) -> f64 {
    match reaction.options.get("order") {
        Some(Value::Int(number)) => *number as f64,
        Some(Value::Float(number)) => *number,
        Some(Value::Bool(flag)) => f64::from(*flag),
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

fn required(reaction: &Reaction, all: &[Reaction]) -> Result<Vec<usize>, Failure> {
    let lists = REQUISITES.iter().filter_map(|key| reaction.options.field(key).as_list());
    let mut places = Vec::new();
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
            return Err((reaction.origin.clone(), error));
        }
        places.extend(found);
    }
    Ok(places)
}
