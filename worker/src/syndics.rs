//! What goes down to a stock `salt-syndic` with each job, and what comes up from it.

use anyhow::Result;
use saltern_common::ipc::{Copies, Effect};
use saltern_common::msgpack::PackedMap;
use saltern_common::{Jid, Map, MinionId, Value, map, msgpack};
use saltern_store::disk::{Draft, SHARED_FILE};

use crate::access::Rights;
use crate::context::Context;
use crate::failed_states;
use crate::returns::{announce_and_keep, check_signature};
use crate::session::Caller;

/// The master below holds the job to `auth_list`, which is empty for a user who may run anything.
pub(crate) fn job_fields(load: &Map, rights: &Rights<'_>) -> Map {
    let grants = match rights {
        Rights::Everything => &[][..],
        Rights::Only(grants) | Rights::OfPeer { grants, .. } => grants,
    };
    let mut fields = map! { "auth_list" => Value::from_iter(grants.iter().map(|it| &it.written)) };
    // A syndic fails on a timeout that is no number.
    if let Some(timeout) = load.field("to").as_int::<i64>() {
        fields.set("to", timeout);
    }
    fields
}

/// An error means that a return is not stored, and so the syndic must send them again.
pub(crate) fn store_returns(
    context: &mut Context<'_>,
    caller: &Caller,
    mut load: PackedMap,
) -> Result<Value> {
    if !context.config.is_syndic(&caller.id) {
        let cause = "it is not in `saltern.syndics`, or `order_masters` is off";
        log::log!(context.rate_limited_level(), "dropped the returns of {}: {cause}", caller.id);
        return Ok(Map::new().into());
    }
    if !check_signature(context, caller, &mut load) {
        return Ok(false.into());
    }
    // Stock `salt` does not wait for a return from an id that has a file here.
    let marker = context.config.cachedir.join("syndics").join(caller.id.as_str());
    if !marker.exists() {
        Draft::new(&marker, b"", SHARED_FILE)?.replace()?;
    }
    let Value::List(jobs) = load.take("load") else { return Ok(Value::Nil) };
    for job in jobs.into_iter().filter_map(Value::into_map) {
        store_job(context, job)?;
    }
    Ok(Value::Nil)
}

fn store_job(context: &mut Context<'_>, mut job: Map) -> Result<()> {
    let Some(jid) = job.text("jid").and_then(Jid::parse) else { return Ok(()) };
    // A job that was started below is new here.
    let jobs = context.jobs();
    if let Value::Map(request) = job.take("load")
        && context.config.job_cache
        && !request.is_empty()
        && !jobs.has(&jid)?
    {
        let request = request.pick(&["jid", "fun", "arg", "tgt", "tgt_type", "user"]);
        jobs.save_job(&jid, &request, &[], true)?;
        record(context, &map! { "load" => request, "minions" => Value::List(Vec::new()) });
        context.share(Copies::None, || jobs.job_files(&jid))?;
    }

    let returns = job.take("return").into_map().unwrap_or_default();
    for (id, result) in returns.iter() {
        let id = id.as_str().and_then(|id| MinionId::parse(id).ok());
        let (Some(id), Some(result)) = (id, result.as_map()) else { continue };
        let mut load = job.pick(&["jid", "fun", "out", "master_id"]);
        load.extend(result.pick(&["return", "retcode", "success", "fun_args"]));
        load.set("id", &id);
        let tag = format!("salt/job/{jid}/ret/{id}");
        let load = PackedMap::from(&load);
        let about_failures = failed_states::events(context, &id, &load);
        let events = |context: &Context<'_>, load| {
            [vec![context.pack_data(&tag, load)], about_failures].concat()
        };
        announce_and_keep(context, &jid, &id, load, events)?;
    }
    Ok(())
}

/// Notes whom a job is for below, if the event says that.
pub(crate) fn note_minions(context: &mut Context<'_>, syndic: &MinionId, data: &Map) -> Result<()> {
    let jobs = context.jobs();
    if let Some(jid) = data.text("jid").and_then(Jid::parse)
        && let Some(minions) = data.field("minions").as_list()
        && jobs.has(&jid)?
    {
        let path = jobs.save_minions_below(&jid, syndic, minions)?;
        context.share(Copies::None, || Ok(vec![path]))?;
        let minions = Value::List(minions.into());
        record(context, &map! { "jid" => jid.as_str(), "minions" => minions, "syndic" => syndic });
    }
    Ok(())
}

/// Passes a record to the external `master_job_cache`, if there is one.
fn record(context: &mut Context<'_>, record: &Map) {
    if context.config.plugins.master_job_cache.is_some() {
        context.effects.push(Effect::Record(msgpack::encode_map(record).into()));
    }
}
