//! A minion starts a job on others, and collects what they return.

use anyhow::Result;
use saltern_common::{Jid, Map, Value, map};
use saltern_config::yaml;

use crate::access::Rights;
use crate::context::Context;
use crate::publish;
use crate::session::Caller;

/// An empty map is all that a refused peer is told.
pub(crate) fn publish(context: &mut Context<'_>, caller: &Caller, load: Map) -> Result<Value> {
    let grants = context.config.peer.grants(caller.id.as_str());
    let Some(mut job) = read_job(&load).filter(|_| !grants.is_empty()) else {
        log::warn!("refused a job from {}: `peer` does not allow it", caller.id);
        return Ok(Map::new().into());
    };
    job.extend(map! { "user" => context.own_user(), "kwargs" => map! { "id" => &caller.id } });
    let written = load.field("arg").as_list().filter(|_| job.text("fun").is_some());
    let rights = Rights::OfPeer { grants, written };
    let started = publish::launch(context, &Jid::at(context.stamp), job, &rights)?;
    Ok(started
        .ok()
        .filter(|reply| reply.field("jid").is_truthy())
        .unwrap_or_default()
        .pick(&["jid", "minions"])
        .into())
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

/// Only for the minion that started the job.
pub(crate) fn returns(context: &mut Context<'_>, caller: &Caller, load: Map) -> Result<Value> {
    let (jobs, mut returns) = (context.jobs(), Map::new());
    let Some(jid) = load.text("jid").and_then(Jid::parse) else { return Ok(returns.into()) };
    // A job that a return created holds that minion's words, and could name anyone.
    let request = jobs.request(&jid)?;
    if request.field("kwargs").field("id").as_str() == Some(caller.id.as_str())
        && request.field("cmd").is_nil()
    {
        for id in jobs.returned(&jid)? {
            let stored = jobs.return_of(&jid, &id)?;
            returns.extend(
                stored
                    .as_map()
                    .map(|stored| ((&id).into(), map! { "ret" => stored.field("return") }.into())),
            );
        }
    }
    Ok(returns.into())
}
