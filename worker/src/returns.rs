//! A minion reports the result of a job.

use anyhow::Result;
use bytes::Bytes;
use saltern_common::event::TRIMMED;
use saltern_common::ipc::Copies;
use saltern_common::ipc::{Effect, ROLLOUT_USER};
use saltern_common::msgpack::PackedMap;
use saltern_common::{Jid, Map, MinionId, Value, map, msgpack, probe};

use crate::context::Context;
use crate::failed_states;
use crate::session::Caller;

/// The jid of a job that the minion started by itself.
const NO_JID: &str = "req";
/// The jid of every scheduled job that is to be announced and not stored.
const NOT_KEPT: &str = "nocache";
/// A rollout keeps no larger result of its function than this.
const MAX_ROLLOUT_RETURN: usize = 64 << 10;

/// An error means that the return is not stored, and so must not be acknowledged.
pub(crate) fn store(
    context: &mut Context<'_>,
    caller: &Caller,
    mut load: PackedMap,
) -> Result<Value> {
    if !check_signature(context, caller, &mut load) {
        return Ok(false.into());
    }
    let job = load.pick(&["jid", "fun", "user", "metadata"]).unpack();
    if probe::is_probe(&job) {
        note_probe_answer(context, caller, &load.unpack());
        return Ok(Value::Nil);
    }
    if job.text("user") == Some(ROLLOUT_USER) {
        let load = report_of(load.unpack());
        context.effects.push(Effect::Report { minion: caller.id.clone(), load });
        return Ok(Value::Nil);
    }

    // We know of no resources, so nobody is entitled to speak for one.
    load.take("resource_id");
    if context.is_in_cluster() && load.contains_key("schedule") {
        let same_in_each = load.pick(&["jid", "fun", "fun_args", "schedule", "pid", "return"]);
        context.mark_as_sent_to_each(&caller.id, &same_in_each, false);
    }
    if job.text("jid") == Some(NO_JID) {
        describe_own_job(context, caller, &mut load);
    }
    let jid = load.field("jid").as_str().and_then(Jid::parse);
    let Some(jid) = jid.filter(|_| load.contains_key("return")) else {
        log::warn!("dropped a return from {} that has no valid jid, or no result", caller.id);
        return Ok(false.into());
    };

    let about_failures = failed_states::events(context, &caller.id, &load);
    let events = |context: &Context<'_>, load| {
        let own = context.pack_data(&format!("salt/job/{jid}/ret/{}", caller.id), load);
        [vec![own], about_failures].concat()
    };
    if jid.as_str() == NOT_KEPT {
        let events = events(context, load);
        context.effects.extend(events.into_iter().map(Effect::Fire));
    } else {
        announce_and_keep(context, &jid, &caller.id, load, events)?;
    }
    Ok(Value::Nil)
}

/// Adds what the master's record of a job would say, for a job that the minion started by itself.
fn describe_own_job(context: &Context<'_>, caller: &Caller, load: &mut PackedMap) {
    let key = ["arg", "fun_args"].into_iter().find(|key| load.contains_key(key));
    let arguments = key.map_or(Value::List(Vec::new()), |key| load.field(key));
    load.set("jid", Jid::at(context.stamp).as_str());
    load.set("arg", arguments);
    load.set("tgt_type", "glob");
    load.set("tgt", &caller.id);
}

/// Returns what a rollout needs of a return. The result of its function is packed on its own, so
/// that the master can keep it without unpacking it.
fn report_of(mut load: Map) -> Bytes {
    let mut answer = load.take("return");
    if let Value::Map(answer) = &mut answer {
        let mut result = msgpack::encode(answer.field("return"));
        if result.len() > MAX_ROLLOUT_RETURN {
            result = msgpack::encode(&TRIMMED.into());
        }
        answer.set("return", result);
    }
    msgpack::encode_map(&map! { "metadata" => load.take("metadata"), "return" => answer }).into()
}

/// The answer to a probe tells the master which minion a connection belongs to.
fn note_probe_answer(context: &mut Context<'_>, caller: &Caller, load: &Map) {
    let minion = caller.id.clone();
    context.effects.push(Effect::KeySeen { minion: minion.clone(), digest: caller.key_digest() });

    let nonce = probe::nonce(load).unwrap_or_default().into();
    let clock = caller.clock;
    context.effects.push(if probe::is_from_proxy(load) {
        Effect::IdentifyProxy { minion, nonce, clock }
    } else {
        Effect::Identify { minion, nonce, clock }
    });
}

/// Puts the result of `minion` in the job caches, and fires the events that `events` makes of it.
pub(crate) fn announce_and_keep(
    context: &mut Context<'_>,
    jid: &Jid,
    minion: &MinionId,
    load: PackedMap,
    events: impl FnOnce(&Context<'_>, PackedMap) -> Vec<Bytes>,
) -> Result<()> {
    let plugins = &context.config.plugins;
    let is_recorded = context.config.job_cache
        && plugins.master_job_cache.is_some()
        && plugins.ext_job_cache.is_none();
    let record = is_recorded.then(|| load.nested_under("load").encode().into());
    let saved = context.config.job_cache.then(|| save(context, jid, minion, &load));

    // The events fire in any case, so that whoever waits has the result even if the disk is full.
    let events = events(context, load);
    context.effects.push(Effect::FireReturn {
        jid: jid.clone(),
        minion: minion.clone(),
        events,
        record,
    });
    if let Some(saved) = saved {
        context.effects.push(Effect::Stored(saved.as_ref().err().map(ToString::to_string)));
        saved?;
    }
    Ok(())
}

fn save(
    context: &mut Context<'_>,
    jid: &Jid,
    minion: &MinionId,
    load: &PackedMap,
) -> saltern_store::Result<()> {
    let jobs = context.jobs();
    if !jobs.has(jid)? {
        jobs.save_stand_in(jid, &load.unpack(), minion)?;
        context.share(Copies::None, || jobs.job_files(jid))?;
    }
    jobs.save_packed_return(jid, minion, load)?;
    if context.config.job_cache_store_endtime {
        jobs.save_end_time(jid, &context.stamp.strftime("%Y, %b %d %H:%M:%S.%6f").to_string())?;
    }
    context.share(Copies::One, || jobs.return_files(jid, minion))
}

/// Takes the signature out of `load`, and returns whether the settings let the return be kept.
pub(crate) fn check_signature(
    context: &Context<'_>,
    caller: &Caller,
    load: &mut PackedMap,
) -> bool {
    let config = context.config;
    let signature = load.take("sig");
    let is_valid = |signature: &[u8]| {
        // A minion signs the shortest msgpack of its load, and sends an older kind.
        let signed = msgpack::encode_map(&load.unpack());
        caller.public_key().is_ok_and(|key| key.verifies(&signed, signature, caller.signing))
    };
    let (complaint, is_dropped) = match signature.as_bytes() {
        None if config.require_minion_sign_messages => ("is not signed", true),
        Some(signature) if !is_valid(signature) => {
            ("has a wrong signature", config.drop_messages_signature_fail)
        }
        _ => return true,
    };
    let fate = if is_dropped { "dropped" } else { "kept" };
    log::warn!("a return from {} {complaint}, and is {fate}", caller.id);
    !is_dropped
}
