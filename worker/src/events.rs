//! A minion puts events on the master's bus.

use anyhow::Result;
use saltern_common::text::printable;
use saltern_common::{Map, Value, map};

use crate::context::Context;
use crate::event_rules::{MAX_BATCH, MAX_TAG, is_open_to_minions};
use crate::session::Caller;
use crate::syndics;

pub(crate) fn relay(context: &mut Context<'_>, caller: &Caller, mut load: Map) -> Result<Value> {
    load.take("sig");
    if context.is_in_cluster() {
        // A start event holds the time at which it was sent to that one master.
        let start_tag = format!("salt/minion/{}/start", caller.id);
        let is_start =
            load.text("tag").is_some_and(|tag| tag == "minion_start" || tag == start_tag);
        let keys: &[&str] = if is_start { &["tag"] } else { &["tag", "data", "pretag", "events"] };
        context.mark_as_sent_to_each(&caller.id, &(&load.pick(keys)).into(), is_start);
    }
    let Value::List(batch) = load.take("events") else {
        if load.text("tag") == Some("_salt_error") {
            let message = load.field("data").field("message").as_str().unwrap_or_default();
            log::error!("{} reports an error: {:.500}", caller.id, printable(message));
        }
        if let Some(tag) = load.text("tag").map(String::from) {
            fire(context, caller, tag, load);
        }
        return Ok(Value::Nil);
    };

    if batch.len() > MAX_BATCH {
        log::warn!(
            "{} sent {} events at once; those after {MAX_BATCH} are dropped",
            caller.id,
            batch.len()
        );
    }
    for mut event in batch.into_iter().take(MAX_BATCH).filter_map(Value::into_map) {
        let Some(tag) = event.text("tag").map(String::from) else { continue };
        let data = match event.get("data").is_some().then(|| event.take("data")) {
            Some(Value::Map(data)) => data,
            Some(other) => map! { "data" => other },
            None => event,
        };
        if context.config.is_syndic(&caller.id) {
            syndics::note_minions(context, &caller.id, &data)?;
        }
        if let Some(pretag) = load.text("pretag").filter(|pretag| pretag.len() <= MAX_TAG) {
            let prefixed = if pretag.is_empty() { tag.clone() } else { format!("{pretag}/{tag}") };
            fire(context, caller, prefixed, data.clone());
        }
        fire(context, caller, tag, data);
    }
    Ok(Value::Nil)
}

fn fire(context: &mut Context<'_>, caller: &Caller, tag: String, mut data: Map) {
    let is_syndic = context.config.is_syndic(&caller.id);
    // Above syndics, stock `salt` takes an event under this tag for their word.
    let is_syndics_tag = context.config.order_masters && tag.starts_with("syndic/");
    if !is_open_to_minions(&tag) || (is_syndics_tag && !is_syndic) {
        // A syndic sends up all events of its master, whose reserved tags arrive under its prefix.
        let level = if is_syndic { log::Level::Debug } else { log::Level::Warn };
        log::log!(
            level,
            "dropped an event from {} with the reserved or malformed tag {tag:.100}",
            caller.id
        );
        return;
    }
    // Stock `salt` takes any event under its job's tag for the result of the minion named here.
    if tag.starts_with("salt/job/") && !is_syndic {
        data.set("id", &caller.id);
    }
    context.fire(tag, data);
}
