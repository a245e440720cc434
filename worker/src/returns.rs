//! A minion reports the result of a job.

use anyhow::Result;
use bytes::Bytes;
use saltern_common::ipc::{Effect, ROLLOUT_USER};
use saltern_common::{Jid, Map, MinionId, Value, map, msgpack, probe};

use crate::context::Context;
use crate::events;
use crate::session::Caller;

/// The jid of a job that the minion started by itself.
const NO_JID: &str = "req";
/// The jid of every scheduled job that is to be announced and not stored.
const NOT_KEPT: &str = "nocache";
/// Each event about a failed state repeats parts of the return, which the minion can make large.
const MAX_FAILURE_BYTES: usize = 16 << 20;
/// The functions of one job whose results are searched for failed states.
const MAX_FUNCTIONS: usize = 100;

/// An error means that the return is not stored, and so must not be acknowledged.
pub(crate) fn store(context: &mut Context<'_>, caller: &Caller, mut load: Map) -> Result<Value> {
    if !is_signed_well_enough(context, caller, &mut load) {
        return Ok(false.into());
    }
    if probe::is_one(&load) {
        let nonce = probe::nonce(&load).unwrap_or_default().into();
        let (minion, clock) = (caller.id.clone(), caller.clock);
        let digest = caller.key_digest();
        context.effects.push(Effect::KeySeen { minion: minion.clone(), digest });
        context.effects.push(if probe::is_from_proxy(&load) {
            Effect::IdentifyProxy { minion, nonce, clock }
        } else {
            Effect::Identify { minion, nonce, clock }
        });
        return Ok(Value::Nil);
    }
    if load.text("user") == Some(ROLLOUT_USER) {
        let load = msgpack::encode_map(&load.pick(&["metadata", "return"])).into();
        context.effects.push(Effect::Report { minion: caller.id.clone(), load });
        return Ok(Value::Nil);
    }
    // We know of no resources, so nobody is entitled to speak for one.
    load.take("resource_id");
    if load.text("jid") == Some(NO_JID) {
        let arguments =
            load.get("arg").or(load.get("fun_args")).cloned().unwrap_or(Value::List(Vec::new()));
        load.extend(map! { "jid" => Jid::at(context.stamp).as_str(), "arg" => arguments, "tgt_type" => "glob", "tgt" => &caller.id });
    }
    let Some(jid) = load.text("jid").and_then(Jid::parse).filter(|_| load.contains_key("return"))
    else {
        log::warn!("dropped a return from {} that has no valid jid, or no result", caller.id);
        return Ok(false.into());
    };

    let mut fired = vec![context.pack(format!("salt/job/{jid}/ret/{}", caller.id), load.clone())];
    fired.extend(failed_states(context, caller, &load));
    if jid.as_str() == NOT_KEPT {
        context.effects.extend(fired.into_iter().map(Effect::Fire));
        return Ok(Value::Nil);
    }
    announce_and_keep(context, &jid, &caller.id, &load, fired)?;
    Ok(Value::Nil)
}

/// Fires `events`, and puts the result of `minion` in the job caches.
pub(crate) fn announce_and_keep(
    context: &mut Context<'_>,
    jid: &Jid,
    minion: &MinionId,
    load: &Map,
    events: Vec<Bytes>,
) -> Result<()> {
    let plugins = &context.config.plugins;
    let is_recorded = context.config.job_cache
        && plugins.master_job_cache.is_some()
        && plugins.ext_job_cache.is_none();
    // Before it is saved: whoever waits for the result should have it even if the disk is full.
    context.effects.push(Effect::FireReturn {
        jid: jid.clone(),
        minion: minion.clone(),
        events,
        record: is_recorded.then(|| msgpack::encode_map(&map! { "load" => load.clone() }).into()),
    });

    if context.config.job_cache {
        let saved = save(context, jid, minion, load);
        context.effects.push(Effect::Stored(saved.as_ref().err().map(ToString::to_string)));
        saved?;
    }
    Ok(())
}

fn save(
    context: &Context<'_>,
    jid: &Jid,
    minion: &MinionId,
    load: &Map,
) -> saltern_store::Result<()> {
    let jobs = context.jobs();
    if !jobs.has(jid)? {
        jobs.save_job(jid, load, std::slice::from_ref(minion), !load.field("nocache").is_truthy())?;
    }
    jobs.save_return(jid, minion, load)?;
    if context.config.job_cache_store_endtime {
        jobs.save_end_time(jid, &context.stamp.strftime("%Y, %b %d %H:%M:%S.%6f").to_string())?;
    }
    Ok(())
}

fn is_signed_well_enough(context: &Context<'_>, caller: &Caller, load: &mut Map) -> bool {
    let (complaint, is_fatal) = match load.take("sig").as_bytes() {
        None if context.config.require_minion_sign_messages => ("is not signed", true),
        Some(signature)
            if !caller.public_key().is_ok_and(|key| {
                key.verifies(&msgpack::encode_map(load), signature, caller.signing)
            }) =>
        {
            ("has a wrong signature", context.config.drop_messages_signature_fail)
        }
        _ => return true,
    };
    log::warn!(
        "a return from {} {complaint}, and is {}",
        caller.id,
        if is_fatal { "dropped" } else { "kept" }
    );
    !is_fatal
}

/// What one function of a job gave.
struct Outcome<'a> {
    function: &'a str,
    result: &'a Value,
    retcode: &'a Value,
}

/// A job of several functions has its results by name, or with `multifunc_ordered` in a list.
fn outcomes(load: &Map) -> Vec<Outcome<'_>> {
    let (result, retcode) = (load.field("return"), load.field("retcode"));
    let Some(functions) = load.field("fun").as_list() else {
        return Vec::from_iter(load.text("fun").map(|function| Outcome {
            function,
            result,
            retcode,
        }));
    };
    let outcome = |(index, function): (usize, &'_ Value)| -> Option<(&Value, &Value)> {
        match retcode.as_list() {
            Some(retcodes) => Some((result.as_list()?.get(index)?, retcodes.get(index)?)),
            None => Some((result.as_map()?.get(function)?, retcode.as_map()?.get(function)?)),
        }
    };
    let outcomes =
        functions.iter().enumerate().take(MAX_FUNCTIONS).filter_map(|(index, function)| {
            let (result, retcode) = outcome((index, function))?;
            Some(Outcome { function: function.as_str()?, result, retcode })
        });
    outcomes.collect()
}

/// Salt fires two more events for each state that failed, and reactors rely on them.
fn failed_states(context: &Context<'_>, caller: &Caller, load: &Map) -> Vec<Bytes> {
    let outcomes = outcomes(load);
    let failures = outcomes
        .iter()
        .filter(|outcome| matches!(outcome.function, "state.highstate" | "state.sls"))
        .filter(|outcome| outcome.retcode.is_truthy())
        .filter_map(|outcome| {
            Some(outcome.result.as_map()?.iter().map(move |state| (outcome, state)))
        })
        .flatten()
        .filter(|(_, (_, state))| state.field("result") == &false.into());
    let jid = load.text("jid").unwrap_or_default();
    let (mut fired, mut bytes) = (Vec::<Bytes>::new(), 0);
    for (outcome, (name, state)) in failures.take(events::MAX_BATCH) {
        let (Some(name), Some(mut data)) = (name.as_str(), state.as_map().cloned()) else {
            continue;
        };
        let kind = format!(
            "{}.{}",
            name.split("_|-").next().unwrap_or(name),
            name.rsplit("_|-").next().unwrap_or(name)
        );
        data.set("retcode", outcome.retcode);
        if events::is_open_to_minions(&kind) && !kind.contains('/') {
            fired.push(context.pack(&kind, data.clone()));
        }
        data.extend(load.pick(&["jid", "id", "user"]));
        data.set("fun", outcome.function);
        data.extend(map! { "success" => false, "return" => format!("Error: {kind}") });
        let tag = format!("salt/job/{jid}/sub/{}/error/{}", caller.id, outcome.function);
        fired.push(context.pack(tag, data));
        bytes += fired.iter().rev().take(2).map(Bytes::len).sum::<usize>();
        if bytes > MAX_FAILURE_BYTES {
            break;
        }
    }
    fired
}
