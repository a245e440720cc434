//! Runner and wheel functions, for local users, for logins and for minions.

use anyhow::Result;
use saltern_common::ipc::{Call, Effect, Errand};
use saltern_common::{Jid, Map, Value, map};

use crate::access::{self, Rights};
use crate::context::{Context, Deferred};
use crate::logins;
use crate::session::Caller;

const CREDENTIALS: [&str; 6] = ["cmd", "key", "token", "eauth", "username", "password"];

/// Answers at once. The result is an event.
pub(crate) fn runner(context: &mut Context<'_>, load: Map) -> Result<Value> {
    let jid = Jid::at(context.stamp);
    Ok(authorize(context, "runner", &jid, load)?.map_or_else(
        |refusal| refusal,
        |arguments| {
            context
                .effects
                .push(Effect::Run { jid: jid.clone(), call: Call::new("runner", &arguments) });
            map! { "tag" => format!("salt/run/{jid}"), "jid" => jid.as_str() }.into()
        },
    ))
}

pub(crate) fn wheel(context: &mut Context<'_>, load: Map) -> Result<Value> {
    let (jid, function) = (Jid::at(context.stamp), load.text("fun").unwrap_or_default().to_owned());
    let done = match context.recall("wheel") {
        Some(done) => done,
        None => match authorize(context, "wheel", &jid, load)? {
            Ok(arguments) => context.ask(Errand::Run, "wheel", "wheel", &arguments),
            Err(refusal) => return Ok(refusal),
        },
    };
    let tag = format!("salt/wheel/{jid}");
    let mut data =
        map! { "fun" => format!("wheel.{function}"), "jid" => jid.as_str(), "tag" => &tag };
    match done {
        Ok(done) => data.extend(done.into_map().unwrap_or_default()),
        Err(error) if error.is::<Deferred>() => return Err(error),
        Err(error) => {
            data.extend(map! { "return" => format!("{error:#}"), "success" => false });
            context.fire(format!("{tag}/ret"), data.clone());
        }
    }
    Ok(map! { "tag" => tag, "data" => data }.into())
}

pub(crate) fn for_peer(context: &mut Context<'_>, caller: &Caller, load: Map) -> Result<Value> {
    if let Some(done) = context.recall("peer_run") {
        return done;
    }
    if !load.text("fun").is_some_and(|function| {
        context.config.plugins.peer_run.allows(caller.id.as_str(), function)
    }) {
        log::warn!("refused a runner to {}: `peer_run` does not allow it", caller.id);
        return Ok(Map::new().into());
    }
    let load = load.pick(&["id", "fun", "arg", "no_parse"]);
    context.ask(Errand::Run, "peer_run", "peer_run", &map! { "load" => load })
}

/// The arguments for the host, or else the reply that refuses.
fn authorize(
    context: &Context<'_>,
    client: &str,
    jid: &Jid,
    mut load: Map,
) -> Result<Result<Map, Value>> {
    // Stock commands and salt-api go by these names.
    let failure = match ["token", "eauth"].map(|name| load.field(name).is_truthy()) {
        [true, _] => "TokenAuthenticationError",
        [_, true] => "EauthAuthenticationError",
        _ => "UserAuthenticationError",
    };
    let login = logins::check(context, &load)?;
    let identity = access::identify(context, login.as_ref(), &load, &load);
    let function = load.take("fun").as_str().unwrap_or_default().to_owned();
    CREDENTIALS.iter().for_each(|name| _ = load.take(name));
    let low =
        if client == "runner" { load.take("kwarg").into_map().unwrap_or_default() } else { load };
    let is_allowed = |(user, rights): &(String, Rights<'_>)| {
        !context.config.publisher_acl_blacklist.has_user(user)
            && rights.permit_on_master(client, &function, as_called(&low))
    };
    let Some((user, _)) = identity.filter(is_allowed) else {
        log::log!(context.level_for_strangers(), "refused the {client} function {function:.64}");
        let message = "this user is not known, or an access list does not allow it";
        return Ok(
            Err(map! { "error" => map! { "name" => failure, "message" => message } }.into()),
        );
    };
    Ok(Ok(map! { "function" => function, "low" => low, "jid" => jid.as_str(), "user" => user }))
}

/// The arguments that Salt will call with. Unless both `arg` and `kwarg` are there, it takes any field for one.
fn as_called(low: &Map) -> (&[Value], &Map) {
    match (low.field("arg").as_list(), low.field("kwarg").as_map()) {
        (Some(positional), Some(named)) => (positional, named),
        _ => (&[], low),
    }
}
