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
    let list = |key| load.field(key).as_list().unwrap_or_default();
    // Through `publish.*`, a peer would get the rights of the minion that it runs it on.
    let Some(function) =
        load.text("fun").filter(|function| !grants.is_empty() && !function.starts_with("publish."))
    else {
        log::warn!("refused a job from {}: `peer` does not allow it", caller.id);
        return Ok(Map::new().into());
    };
    let mut job = load.pick(&["tgt", "tgt_type", "ret"]);
    job.extend(
        map! { "fun" => function, "arg" => yaml::job_arguments(list("arg"), list("no_parse")) },
    );
    job.extend(map! { "user" => context.own_user(), "kwargs" => map! { "id" => &caller.id } });
    let started = publish::launch(context, &Jid::at(context.stamp), job, &Rights::OfPeer(grants))?;
    Ok(started
        .ok()
        .filter(|reply| reply.field("jid").is_truthy())
        .unwrap_or_default()
        .pick(&["jid", "minions"])
        .into())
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
