//! External authentication: Salt's plug-ins say who someone is, and which access list they have.

use anyhow::Result;
use saltern_common::audit::{AuditEntry, UNKNOWN_USER};
use saltern_common::ipc::CallKind;
use saltern_common::{Map, Value, map, python};
use saltern_config::acl::Grant;

use crate::context::{Context, Deferred};

pub(crate) struct Login {
    pub(crate) user: String,
    pub(crate) grants: Vec<Grant>,
}

pub(crate) fn is_offered(fields: &Map) -> bool {
    fields.contains_key("token") || fields.contains_key("eauth")
}

/// Returns `None` if the login is refused.
pub(crate) fn check(context: &Context<'_>, fields: &Map) -> Result<Option<Login>> {
    // Beside a token, a name is only a claim, and must not pick the access list.
    let credentials =
        if fields.contains_key("token") { token(fields) } else { password(context, fields) };
    let arguments = credentials.map(|credentials| map! { "credentials" => credentials });
    let verdict = ask(context, "authenticate", arguments)?;
    let Some(user) = verdict.as_map().map(|verdict| python::str(verdict.field("user"))) else {
        return Ok(None);
    };
    let grants = read_grants(context, &user, verdict.field("acl"));
    Ok(Some(Login { user, grants }))
}

/// Reads an access list that comes with a request. `saltern check` may never have seen it, so its
/// flaws are logged here.
pub(crate) fn read_grants(context: &Context<'_>, user: &str, list: &Value) -> Vec<Grant> {
    let (grants, flaw) = Grant::parse_unchecked_list(list);
    if let Some(flaw) = flaw {
        log::log!(context.rate_limited_level(), "the access list of {user:.64}: {flaw:.300}");
    }
    grants
}

pub(crate) fn make_token(context: &mut Context<'_>, load: Map) -> Result<Value> {
    let credentials = password(context, &load).map(|mut credentials| {
        credentials.extend(load.pick(&["token_expire"]));
        map! { "credentials" => credentials }
    });
    let token = ask(context, "mk_token", credentials)?;
    let details = map! { "name" => load.text("username"), "eauth" => load.text("eauth") };
    context.audit(match token.field("name").as_str() {
        Some(user) => AuditEntry::new(user, "login", details),
        None => AuditEntry::refusal(UNKNOWN_USER, "login", details, "not authenticated"),
    });
    Ok(if token.is_truthy() { token } else { "".into() })
}

pub(crate) fn read_token(context: &mut Context<'_>, load: Map) -> Result<Value> {
    if !load.contains_key("token") {
        return Ok(false.into());
    }
    Ok(ask(context, "get_token", token(&load))?.into_map().unwrap_or_default().into())
}

/// Returns the plug-in host's answer, or nil if there is none. A host that fails lets nobody in.
fn ask(context: &Context<'_>, function: &str, arguments: Option<Map>) -> Result<Value> {
    let Some(arguments) = arguments.filter(|_| context.config.plugins.has("external_auth")) else {
        return Ok(Value::Nil);
    };
    match context.ask_host(CallKind::Login, "login", function, &arguments) {
        Err(error) if !error.is::<Deferred>() => {
            log::log!(context.rate_limited_level(), "cannot check a login: {error:#}");
            Ok(Value::Nil)
        }
        answer => answer,
    }
}

/// A token becomes the name of a file, so it may hold only hex digits.
fn token(fields: &Map) -> Option<Map> {
    let is_plain = |token: &&str| {
        (1..=128).contains(&token.len()) && token.bytes().all(|byte| byte.is_ascii_hexdigit())
    };
    fields.text("token").filter(is_plain).map(|token| map! { "token" => token })
}

fn password(context: &Context<'_>, fields: &Map) -> Option<Map> {
    let systems = context.snapshot.settings.field("external_auth").as_map()?;
    systems
        .contains_key(fields.text("eauth")?)
        .then(|| fields.pick(&["eauth", "username", "password"]))
}
