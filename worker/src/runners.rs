//! Runner and wheel functions, for local users, for logins and for minions.

use anyhow::Result;
use saltern_common::audit::{AuditEntry, UNKNOWN_USER};
use saltern_common::ipc::{Call, CallKind, Effect};
use saltern_common::{Jid, Map, Value, map, python};
use saltern_config::acl::Arguments;
use saltern_config::secrets::describe_call;

use crate::access::{self, Rights};
use crate::context::{Context, Deferred};
use crate::session::Caller;
use crate::{audit, logins};

const CREDENTIALS: [&str; 6] = ["cmd", "key", "token", "eauth", "username", "password"];

/// Starts a runner, and answers at once. The result comes as an event.
pub(crate) fn runner(context: &mut Context<'_>, load: Map) -> Result<Value> {
    let jid = Jid::at(context.stamp);
    let arguments = match authorize(context, "runner", &jid, load)? {
        Ok(arguments) => arguments,
        Err(refusal) => return Ok(refusal),
    };
    context.effects.push(Effect::Run { jid: jid.clone(), call: Call::new("runner", &arguments) });
    Ok(map! { "tag" => format!("salt/run/{jid}"), "jid" => jid.as_str() }.into())
}

/// Calls a wheel function, and answers with its result.
pub(crate) fn wheel(context: &mut Context<'_>, load: Map) -> Result<Value> {
    let jid = Jid::at(context.stamp);
    let function = load.text("fun").unwrap_or_default().to_owned();
    let done = match context.earlier_answer("wheel") {
        Some(done) => done,
        None => match authorize(context, "wheel", &jid, load)? {
            Ok(arguments) => context.ask_host(CallKind::Run, "wheel", "wheel", &arguments),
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

/// Calls a runner for a minion, and answers with its result.
pub(crate) fn for_peer(context: &mut Context<'_>, caller: &Caller, load: Map) -> Result<Value> {
    let peer = audit::minion(&caller.id);
    let details = map! { "call" => describe_call(load.field("fun"), load.field("arg")) };
    if let Some(done) = context.earlier_answer("peer_run") {
        context.audit(AuditEntry::new(&peer, "runner", details));
        return done;
    }
    let peer_run = &context.config.plugins.peer_run;
    if !load.text("fun").is_some_and(|function| peer_run.allows(caller.id.as_str(), function)) {
        log::warn!("refused a runner to {}: `peer_run` does not allow it", caller.id);
        context.audit(AuditEntry::refusal(
            &peer,
            "runner",
            details,
            "`peer_run` does not allow it",
        ));
        return Ok(Map::new().into());
    }
    let load = load.pick(&["id", "fun", "arg", "no_parse"]);
    context.ask_host(CallKind::Run, "peer_run", "peer_run", &map! { "load" => load })
}

/// Returns the arguments for the plug-in host, or else the reply that refuses. Stock commands and
/// salt-api go by the names of the errors, and show their messages.
fn authorize(
    context: &mut Context<'_>,
    client: &str,
    jid: &Jid,
    mut load: Map,
) -> Result<Result<Map, Value>> {
    let function = load.take("fun").as_str().unwrap_or_default().to_owned();
    let refuse = |context: &mut Context<'_>, user: &str, name: &str, message: String| {
        log::log!(context.rate_limited_level(), "refused the {client} function {function:.64}");
        context.audit(AuditEntry::refusal(user, client, map! { "call" => &function }, &message));
        Ok(Err(map! { "error" => map! { "name" => name, "message" => message } }.into()))
    };
    let (kind, error) = if load.contains_key("token") {
        ("token", "TokenAuthenticationError")
    } else if load.contains_key("eauth") {
        ("eauth", "EauthAuthenticationError")
    } else {
        ("user", "UserAuthenticationError")
    };
    let failure = format!("Authentication failure of type \"{kind}\" occurred");

    let login = logins::check(context, &load)?;
    let Some((user, rights)) = access::identify(context, login.as_ref(), &load, &load) else {
        let claimed = load.get("username").map_or_else(|| "UNKNOWN".into(), python::str);
        let message = match kind {
            "token" => format!("{failure}."),
            "eauth" => format!("{failure} for user {claimed}."),
            _ => failure,
        };
        return refuse(context, UNKNOWN_USER, error, message);
    };
    let not_granted = format!("{failure} for user {user}.");
    let has_no_grants = matches!(&rights, Rights::Only(grants) if grants.is_empty());
    if has_no_grants || context.config.publisher_acl_blacklist.has_user(&user) {
        return refuse(context, &user, error, not_granted);
    }

    for name in CREDENTIALS {
        load.take(name);
    }
    let is_well_named = function.split('.').count() == 2 || matches!(rights, Rights::Everything);
    let Some(call) = MasterCall::read(client, load).filter(|_| is_well_named) else {
        let message = "A command invocation error occurred: Check syntax.";
        return refuse(context, &user, "SaltInvocationError", message.into());
    };
    let is_granted = |arguments| rights.permit_on_master(client, &function, arguments);
    if !(is_granted(&call.arguments) && is_granted(&call.as_salt_checks)) {
        return refuse(context, &user, error, not_granted);
    }
    let low = call.into_low();
    Ok(Ok(map! { "function" => function, "low" => low, "jid" => jid.as_str(), "user" => user }))
}

/// The arguments of a runner or wheel function.
struct MasterCall {
    arguments: Arguments,
    /// Whether the arguments came as loose fields, which Salt sorts by the function's signature.
    is_flat: bool,
    /// The arguments that Salt checks, which need not be those that it passes. Both must be
    /// granted.
    as_salt_checks: Arguments,
}

impl MasterCall {
    /// Unless both `arg` and `kwarg` are there, Salt takes every field for a keyword.
    fn read(client: &str, load: Map) -> Option<Self> {
        let inner = match load.get("kwarg") {
            Some(inner) => inner.as_map()?.clone(),
            None => Map::new(),
        };
        let as_salt_checks = arguments_in(&inner)?;
        let low = if client == "runner" { inner } else { load };
        let is_flat = !(low.contains_key("arg") && low.contains_key("kwarg"));
        let arguments = if is_flat {
            Arguments { positional: Vec::new(), named: low }
        } else {
            arguments_in(&low)?
        };
        Some(Self { arguments, is_flat, as_salt_checks })
    }

    /// Returns the call as Salt's `low` data, with nothing in it but what was checked.
    fn into_low(self) -> Map {
        let Arguments { positional, named } = self.arguments;
        if self.is_flat {
            named
        } else {
            map! { "arg" => positional, "kwarg" => named }
        }
    }
}

fn arguments_in(low: &Map) -> Option<Arguments> {
    let given = |key| low.get(key).filter(|value| !value.is_nil() && value.as_str() != Some(""));
    let mut arguments = Arguments::default();
    if let Some(positional) = given("arg") {
        arguments.positional = positional.as_list()?.to_vec();
    }
    if let Some(named) = given("kwarg") {
        arguments.named = named.as_map()?.clone();
    }
    Some(arguments)
}

/// The master asks whose `token` this is, and whether that user may call `function` on the master.
pub(crate) fn rights(context: &mut Context<'_>, load: Map) -> Result<Value> {
    let Some(logins::Login { user, grants }) = logins::check(context, &load)? else {
        return Ok(Map::new().into());
    };
    // Like salt-api, this lets nobody in who may do nothing.
    if grants.is_empty() {
        return Ok(Map::new().into());
    }
    let client = load.text("client").unwrap_or_default();
    let function = load.text("function").unwrap_or_default();
    let named = load.field("arguments").as_map().cloned().unwrap_or_default();
    // A caller of Salt's could give the first argument by its name or by its position.
    let mut others = named.clone();
    let positional = Vec::from_iter(others.shift_remove_index(0).map(|(_, first)| first));
    let forms =
        [Arguments { positional: Vec::new(), named }, Arguments { positional, named: others }];
    let rights = Rights::Only(grants.iter().collect());
    let is_granted = !context.config.publisher_acl_blacklist.has_user(&user)
        && forms.iter().any(|arguments| rights.permit_on_master(client, function, arguments));
    Ok(map! { "user" => user, "is_granted" => is_granted }.into())
}
