//! What workers do for the member table, which is the master's.

use anyhow::Result;
use saltern_common::ipc::{Effect, Notice};
use saltern_common::target::{Dialect, Target};
use saltern_common::{Map, Value, duration, map, python};

use crate::context::Context;
use crate::session::Caller;

/// True, or the reason why not. A minion can speak only for itself.
pub(crate) fn leave(context: &mut Context<'_>, caller: &Caller, load: Map) -> Result<Value> {
    let length = Some(load.field("for"))
        .filter(|length| !length.is_nil())
        .map(|length| duration::parse(&python::str(length)));
    let seconds = match length.transpose() {
        Ok(length) => length.map(|length| length.as_secs_f64()),
        Err(cause) => return Ok(format!("the duration {cause}").into()),
    };
    let notice = Notice {
        seconds,
        reason: load.text("reason").map(Into::into),
        permanent: load.field("permanent").is_truthy(),
    };
    // A request that is sent again has a new `ts`, but keeps this.
    let announced =
        if let Value::Float(time) = load.field("announced") { *time as i64 } else { caller.clock };
    context.effects.push(Effect::Leave { minion: caller.id.clone(), notice, clock: announced });
    Ok(true.into())
}

/// The master asks for the accepted minions of each of `targets`.
pub(crate) fn select(context: &mut Context<'_>, load: Map) -> Result<Value> {
    let of_target = |target: &Value| {
        let kind = target.field("kind").as_str().unwrap_or("glob");
        let target =
            Target::parse(kind, target.field("target"), Dialect::new(&context.config.nodegroups))?;
        anyhow::Ok(context.fleet.select(context.config, &target)?.iter().collect::<Value>())
    };
    let selected = load.field("targets").as_list().unwrap_or_default().iter().map(of_target);
    Ok(map! { "minions" => selected.collect::<Result<Vec<_>>>()? }.into())
}
