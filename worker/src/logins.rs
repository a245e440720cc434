//! External authentication: Salt's plug-ins say who someone is, and which list binds them.

use anyhow::Result;
use saltern_common::ipc::Errand;
use saltern_common::{Map, Value, map, python};
use saltern_config::acl::Grant;

use crate::context::{Context, Deferred};

pub(crate) struct Login {
    pub(crate) user: String,
    pub(crate) grants: Vec<Grant>,
}

pub(crate) fn is_offered(fields: &Map) -> bool {
    fields.field("token").is_truthy() || fields.field("eauth").is_truthy()
}

/// `None` is a refusal.
pub(crate) fn check(context: &Context<'_>, fields: &Map) -> Result<Option<Login>> {
    // Beside a token, a name is only a claim, and must not pick the access list.
    let credentials =
        if fields.field("token").is_truthy() { token(fields) } else { password(context, fields) };
    let verdict = ask(
        context,
        "authenticate",
        credentials.map(|credentials| map! { "credentials" => credentials }),
    )?;
    let Some(user) = verdict.as_map().map(|verdict| python::str(verdict.field("user"))) else {
        return Ok(None);
    };
    let grants = Grant::parse_list(verdict.field("acl")).unwrap_or_else(|invalid| {
        log::error!("{user} is granted nothing, because their access list is malformed: {invalid}");
        Vec::new()
    });
    Ok(Some(Login { user, grants }))
}

pub(crate) fn make_token(context: &mut Context<'_>, load: Map) -> Result<Value> {
    let credentials = password(context, &load).map(|mut credentials| {
        credentials.extend(load.pick(&["token_expire"]));
        map! { "credentials" => credentials }
    });
    Ok(Some(ask(context, "mk_token", credentials)?)
        .filter(Value::is_truthy)
        .unwrap_or_else(|| "".into()))
}

pub(crate) fn read_token(context: &mut Context<'_>, load: Map) -> Result<Value> {
    Ok(Some(ask(context, "get_token", token(&load))?)
        .filter(Value::is_truthy)
        .unwrap_or(false.into()))
}

/// Nil unless the host says more. A host that fails lets nobody in.
fn ask(context: &Context<'_>, function: &str, arguments: Option<Map>) -> Result<Value> {
    let Some(arguments) = arguments.filter(|_| context.config.plugins.has("external_auth")) else {
        return Ok(Value::Nil);
    };
    match context.ask(Errand::Login, "login", function, &arguments) {
        Err(error) if !error.is::<Deferred>() => {
            log::log!(context.level_for_strangers(), "cannot check a login: {error:#}");
            Ok(Value::Nil)
        }
        answer => answer,
    }
}

/// A token becomes the name of a file.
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
