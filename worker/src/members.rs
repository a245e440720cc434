//! What workers do for the member table, which is the master's.

use anyhow::Result;
use saltern_common::ipc::{Effect, Notice};
use saltern_common::target::{DataKeys, ParseOptions, Target, traverse};
use saltern_common::text::shortened;
use saltern_common::{Map, MinionId, Value, duration, map, python};
use saltern_store::Kind;

use crate::context::Context;
use crate::session::Caller;

/// Announces a leave of the caller, and of no other minion. The reply is true, or else the reason
/// for a refusal.
pub(crate) fn leave(context: &mut Context<'_>, caller: &Caller, load: Map) -> Result<Value> {
    let seconds = match load.field("for") {
        Value::Nil => None,
        length => match duration::parse(&python::str(length)) {
            Ok(length) => Some(length.as_secs_f64()),
            Err(cause) => return Ok(format!("the duration {cause}").into()),
        },
    };
    let notice = Notice {
        seconds,
        reason: load.text("reason").map(Into::into),
        permanent: load.field("permanent").is_truthy(),
    };
    // A request that is sent again has a new `ts`, but keeps its `announced`.
    let announced =
        if let Value::Float(time) = load.field("announced") { *time as i64 } else { caller.clock };
    context.effects.push(Effect::Leave { minion: caller.id.clone(), notice, clock: announced });
    Ok(true.into())
}

/// The master asks for the accepted minions of each of `targets`. Where it has sent the `digest` of
/// the matches that it knows, and they are still the same, the list is left out.
pub(crate) fn select(context: &mut Context<'_>, load: Map) -> Result<Value> {
    let config = context.config;
    let mut selections = Vec::new();
    for asked in load.field("targets").as_list().unwrap_or_default() {
        let kind = asked.field("kind").as_str().unwrap_or("glob");
        let target =
            Target::parse(kind, asked.field("target"), ParseOptions::new(&config.nodegroups))?;
        let selection = context.fleet.select(config, &target)?;
        let mut answer = map! { "digest" => selection.digest() };
        if asked.field("digest").as_str() != Some(selection.digest()) {
            answer.set("minions", selection.ids.iter().collect::<Value>());
        }
        selections.push(answer.into());
    }
    Ok(map! { "selections" => Value::List(selections) }.into())
}

/// The master asks for one cached grain of each of `minions`, as text, or nil if it has none.
pub(crate) fn grain(context: &mut Context<'_>, load: Map) -> Result<Value> {
    const MAX_CHARS: usize = 256;

    let path = load.text("name").unwrap_or_default();
    let top = path.split(':').next().unwrap_or_default();
    let keys = DataKeys::These([top.into()].into());
    let value_of = |id: &Value| {
        let id = MinionId::parse(id.as_str()?).ok()?;
        let grains = context.minion_data().read_part(Kind::Grains, &id, &keys).ok()?;
        let value = traverse(&grains, path, ":").filter(|value| !value.is_nil())?;
        Some(shortened(&python::str(value), MAX_CHARS))
    };
    let minions = load.field("minions").as_list().unwrap_or_default();
    Ok(map! { "values" => minions.iter().map(value_of).collect::<Value>() }.into())
}
