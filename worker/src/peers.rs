//! A minion starts a job on others, and collects what they return.

use anyhow::Result;
use saltern_common::ipc::CallKind;
use saltern_common::{Jid, Map, Value, map};
use saltern_config::yaml;

use crate::access::Rights;
use crate::audit;
use crate::context::Context;
use crate::launch::launch;
use crate::session::Caller;

const USUAL_WAIT_SECONDS: u32 = 5;
const LONGEST_WAIT_SECONDS: u32 = 300;

/// An empty map is all that a refused peer is told.
pub(crate) fn publish(context: &mut Context<'_>, caller: &Caller, load: Map) -> Result<Value> {
    let started = start(context, caller, &load, false)?;
    let reply = started.map(|(_, reply)| reply).filter(|reply| reply.field("jid").is_truthy());
    Ok(reply.unwrap_or_default().pick(&["jid", "minions"]).into())
}

/// Answers with the results. The rights are checked here, and Python then publishes to the minions
/// that were checked, because it can wait for them.
pub(crate) fn publish_and_wait(
    context: &mut Context<'_>,
    caller: &Caller,
    load: Map,
) -> Result<Value> {
    if let Some(done) = context.earlier_answer("peer_publish") {
        return done;
    }
    let Some((job, reply)) = start(context, caller, &load, true)? else {
        return Ok(Map::new().into());
    };
    if !reply.field("minions").is_truthy() {
        return Ok(Map::new().into());
    }
    let grants = context.config.peer.grants(caller.id.as_str());
    let wait = ["timeout", "tmo"].iter().find_map(|key| load.field(key).as_int());
    let arguments = map! {
        "peer" => &caller.id,
        "rights" => Value::from_iter(grants.iter().map(|grant| &grant.written)),
        "job" => job.pick(&["fun", "arg", "ret"]),
        "minions" => reply.field("minions"),
        "seconds" => wait.unwrap_or(USUAL_WAIT_SECONDS).min(LONGEST_WAIT_SECONDS),
        "is_full" => load.text("form") == Some("full"),
    };
    context.ask_host(CallKind::Run, "peer_publish", "peer_publish", &arguments)
}

/// Returns the job as it was checked, and what [`launch`] has said, unless it is refused.
fn start(
    context: &mut Context<'_>,
    caller: &Caller,
    load: &Map,
    is_preview: bool,
) -> Result<Option<(Map, Map)>> {
    let peer = audit::minion(&caller.id);
    let grants = context.config.peer.grants(caller.id.as_str());
    let Some(mut job) = read_job(load).filter(|_| !grants.is_empty()) else {
        log::warn!("refused a job from {}: `peer` does not allow it", caller.id);
        context.audit_refused_job(&peer, load, "`peer` does not allow it");
        return Ok(None);
    };
    let mut options = map! { "id" => &caller.id };
    if is_preview {
        options.set("saltern", map! { "preview" => true });
    }
    job.extend(map! { "user" => context.own_user(), "kwargs" => options });

    let written = load.field("arg").as_list().filter(|_| job.text("fun").is_some());
    let rights = Rights::OfPeer { grants, written };
    let started = launch(context, &Jid::at(context.stamp), &mut job, &rights)?;
    match &started {
        Ok(reply) => context.audit_job(&peer, &job, reply),
        Err(refusal) => context.audit_refused_job(&peer, &job, refusal),
    }
    Ok(started.ok().map(|reply| (job, reply)))
}

/// Several functions have commas between them, and each has its arguments as the words of one text.
fn read_job(load: &Map) -> Option<Map> {
    let functions: Vec<_> = load.text("fun")?.split(',').collect();
    // Through `publish.*`, a peer would get the rights of the minion that it runs it on.
    if functions.iter().any(|function| function.starts_with("publish")) {
        return None;
    }
    let written = load.field("arg").as_list()?;
    let mut job = load.pick(&["tgt", "tgt_type", "ret"]);
    if let [function] = functions[..] {
        let verbatim = load.field("no_parse").as_list().unwrap_or_default();
        job.set("fun", function);
        job.set("arg", yaml::job_arguments(written, verbatim));
    } else {
        let words = |text: &Value| Some(Value::from_iter(text.as_str()?.split_whitespace()));
        job.set("fun", Value::from_iter(functions));
        job.set("arg", written.iter().map(words).collect::<Option<Value>>()?);
    }
    Some(job)
}

/// Answers with the results of a job, but only to the minion that started it.
pub(crate) fn returns(context: &mut Context<'_>, caller: &Caller, load: Map) -> Result<Value> {
    let mut returns = Map::new();
    let Some(jid) = load.text("jid").and_then(Jid::parse) else { return Ok(returns.into()) };
    let jobs = context.jobs();
    let request = jobs.request(&jid)?;
    let names_caller = request.field("kwargs").field("id").as_str() == Some(caller.id.as_str());
    // A job that a return created holds that minion's words, and could name anyone.
    let is_from_return = !request.field("cmd").is_nil();
    if !names_caller || is_from_return {
        return Ok(returns.into());
    }

    for id in jobs.returned(&jid)? {
        if let Some(stored) = jobs.return_of(&jid, &id)?.as_map() {
            returns.set(&id, map! { "ret" => stored.field("return") });
        }
    }
    Ok(returns.into())
}
