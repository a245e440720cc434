//! A minion starts a job on others, and collects what they return.

use anyhow::Result;
use saltern_common::{Jid, Map, Value, map};
use saltern_config::yaml;

use crate::access::Rights;
use crate::audit;
use crate::context::Context;
use crate::launch::launch;
use crate::session::Caller;

/// An empty map is all that a refused peer is told.
pub(crate) fn publish(context: &mut Context<'_>, caller: &Caller, load: Map) -> Result<Value> {
    let grants = context.config.peer.grants(caller.id.as_str());
    let Some(mut job) = read_job(&load).filter(|_| !grants.is_empty()) else {
        log::warn!("refused a job from {}: `peer` does not allow it", caller.id);
        context.audit_refused_job(&audit::minion(&caller.id), &load, "`peer` does not allow it");
        return Ok(Map::new().into());
    };
    job.extend(map! { "user" => context.own_user(), "kwargs" => map! { "id" => &caller.id } });
    let written = load.field("arg").as_list().filter(|_| job.text("fun").is_some());
    let rights = Rights::OfPeer { grants, written };
    let started = launch(context, &Jid::at(context.stamp), &mut job, &rights)?;
    let peer = audit::minion(&caller.id);
    match &started {
        Ok(reply) => context.audit_job(&peer, &job, reply),
        Err(refusal) => context.audit_refused_job(&peer, &job, refusal),
    }
    match started {
        Ok(reply) if reply.field("jid").is_truthy() => Ok(reply.pick(&["jid", "minions"]).into()),
        _ => Ok(Map::new().into()),
    }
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
