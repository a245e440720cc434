//! The `publish` command: a user, or the master itself, asks for a job.

use anyhow::{Context as _, Result};
use saltern_common::audit::{UNKNOWN_USER, user_of_job};
use saltern_common::{Jid, Map, Value, map, python};

use crate::access::{self, Rights};
use crate::context::Context;
use crate::launch::{Refusal, launch, queue_time};
use crate::{audit, logins};

pub(crate) fn publish(context: &mut Context<'_>, mut load: Map) -> Result<Value> {
    // This lets a login read the job's returns, and a stranger may choose the jid of any job.
    if let Some(Value::Map(options)) = load.get_mut("kwargs")
        && let Some(Value::Map(own)) = options.get_mut("saltern")
    {
        own.take("login");
    }
    for_front(context, load)
}

/// The master passes on a request of the HTTP API, whose rights are checked like any other's.
pub(crate) fn for_front(context: &mut Context<'_>, mut load: Map) -> Result<Value> {
    let options = load.field("kwargs").as_map().cloned().unwrap_or_default();
    let login = logins::check(context, &options)?;
    let Some((user, mut rights)) = access::identify(context, login.as_ref(), &options, &load)
    else {
        log::log!(
            context.rate_limited_level(),
            "refused a job from {:.64}: not authenticated",
            load.text("user").unwrap_or("nobody")
        );
        let claimed = options.text("username").or(load.text("user")).unwrap_or("nobody");
        let cause = format!("not authenticated as {claimed:.64}");
        context.audit_refused_job(UNKNOWN_USER, &load, cause);
        return Ok(Refusal::NotAuthenticated.reply());
    };
    // Only the master's own user is believed about the person behind it, as about `user`.
    let person = load.take("saltern_person");
    let person = person.as_str().filter(|_| matches!(rights, Rights::Everything));
    // The plug-in host publishes for a peer with the master's key.
    let peer = options
        .text("id")
        .filter(|_| matches!(rights, Rights::Everything))
        .map(|id| format!("minion {id}"));
    let publisher = audit::publisher(&user, person.or(peer.as_deref()));
    // Beside a login, `user` is still the name under which the command runs.
    let blacklist = &context.config.publisher_acl_blacklist;
    if let Some(barred) = load.text("user").filter(|name| blacklist.has_user(name)) {
        log::warn!("refused a job from {barred:.64}: `publisher_acl_blacklist` has that user");
        context.audit_refused_job(&publisher, &load, "`publisher_acl_blacklist` has the user");
        return Ok(Refusal::NotAuthorized.reply());
    }
    let has_masters_key = matches!(rights, Rights::Everything);
    let from_syndic = access::grants_from_syndic(context, &load);
    if let Some(grants) = &from_syndic {
        rights = Rights::Only(grants.iter().collect());
    }

    let is_restricted = !matches!(rights, Rights::Everything);
    load.take("key");
    load.set("user", user);
    if let Some(Value::Map(options)) = load.get_mut("kwargs") {
        // Those who sign for minions trust `id`, so a user who is held to an ACL cannot set it.
        options.retain(|name, _| match name.as_str() {
            Some("key" | "password" | "token" | "auth_list") => false,
            Some("id") => has_masters_key,
            _ => true,
        });
    }

    if queue_time(&options).is_some() && !context.config.saltern.probes {
        let cause = "a job can be queued only while `saltern.probes` is on";
        return Ok(Refusal::Invalid(cause.into()).reply());
    }
    let jid = match load.text("jid") {
        None | Some("") => Some(Jid::at(context.stamp)),
        Some(chosen) => Jid::parse(chosen),
    };
    let Some(jid) = jid else {
        let cause = "a jid has up to 128 letters, digits, `_` and `-`";
        return Ok(Refusal::Invalid(cause.into()).reply());
    };

    let launched = launch(context, &jid, &mut load, &rights).unwrap_or_else(|error| {
        log::error!("cannot start a job: {error:#}");
        Err(Refusal::Invalid(format!("it cannot be stored: {error:#}")))
    });
    match launched {
        Ok(mut reply) => {
            context.audit_job(&publisher, &load, &reply);
            if reply.field("jid").is_nil() {
                let target = python::str(load.field("tgt"));
                reply.set("error", format!("Master could not resolve minions for target {target}"));
            }
            Ok(map! { "enc" => "clear", "load" => reply }.into())
        }
        Err(refusal) => {
            context.audit_refused_job(&publisher, &load, &refusal);
            if is_restricted && matches!(refusal, Refusal::NotAuthorized) {
                announce_refusal(context, load, &refusal);
            }
            Ok(refusal.reply())
        }
    }
}

/// A syndic ignores the reply, so this event is how the user above learns of it.
fn announce_refusal(context: &mut Context<'_>, mut load: Map, refusal: &Refusal) {
    let tag = match load.text("jid") {
        None => return,
        Some("") => "salt/job/error".into(),
        Some(jid) => format!("salt/job/{jid}/error"),
    };
    load.set("error", refusal.reply().field("error"));
    context.fire(tag, load);
}

/// The master starts a job of its own, under the jid that it names. After an error it may try
/// again, but a reply with `refused` is final.
pub(crate) fn for_master(context: &mut Context<'_>, mut load: Map) -> Result<Value> {
    let jid = load.text("jid").and_then(Jid::parse).context("it has no jid")?;
    let asker = load.text("user").map(user_of_job);
    let asker = asker.unwrap_or_else(|| audit::publisher(context.own_user(), Some("saltern")));
    load.set("user", context.own_user());
    let launched = launch(context, &jid, &mut load, &Rights::Everything)?;
    match &launched {
        Ok(reply) => context.audit_job(&asker, &load, reply),
        Err(refusal) => context.audit_refused_job(&asker, &load, refusal),
    }
    Ok(launched.unwrap_or_else(|refusal| map! { "refused" => refusal.to_string() }).into())
}

/// The master has not sent a job after all, so the job cache must not list it.
pub(crate) fn withdraw(context: &mut Context<'_>, load: Map) -> Result<Value> {
    let jid = load.text("jid").and_then(Jid::parse).context("it has no jid")?;
    context.jobs().remove(&jid)?;
    Ok(Map::new().into())
}
