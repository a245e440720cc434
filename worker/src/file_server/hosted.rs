//! The backends of the file server that are Salt's plug-ins. Each request to them is a call to the
//! plug-in host, so a file that a backend before them has is served without asking.

use anyhow::Result;
use saltern_common::ipc::CallKind;
use saltern_common::{Map, Value, map};
use saltern_config::Config;
use saltern_config::settings::Backend;

use crate::context::Context;
use crate::files::{FoundFile, confine, split_query};

/// Returns what `command` gives for the file, if a plug-in has it before `native` is reached.
pub(super) fn ask_for_file(
    context: &Context<'_>,
    command: &str,
    load: &Map,
    native: Option<&FoundFile>,
) -> Result<Option<Value>> {
    let config = context.config;
    if config.plugins.file_backends.is_empty() {
        return Ok(None);
    }
    let backend = native.map(|found| if found.is_git { Backend::Git } else { Backend::Roots });
    let end = config.fileserver_backend.iter().position(|other| Some(*other) == backend);
    let backends = names(config, |index| end.is_none_or(|end| index < end));
    let path = load.text("path").unwrap_or_default();
    if !backends.is_truthy() || confine(split_query(path).0).is_none() {
        return Ok(None);
    }
    let mut request = load.pick(&["path", "loc", "gzip"]);
    request.set("saltenv", super::environment(load));
    let answer = ask(context, "hosted_file", command, backends, request)?;
    Ok(Some(answer).filter(|answer| !answer.is_nil()))
}

/// Returns all that the plug-ins list for `command`, which is the name of a backend's function.
pub(super) fn list(
    context: &Context<'_>,
    command: &str,
    saltenv: &str,
    prefix: &str,
) -> Result<Vec<String>> {
    let backends = names(context.config, |_| true);
    if !backends.is_truthy() {
        return Ok(Vec::new());
    }
    let request = map! { "saltenv" => saltenv, "prefix" => prefix };
    let answer = ask(context, "hosted_list", command, backends, request)?;
    let items = answer.as_list().unwrap_or_default().iter().filter_map(Value::as_str);
    Ok(items.filter(|item| item.starts_with(prefix)).map(Into::into).collect())
}

/// Salt's list of links is that of the last backend which has one. Returns it, if that is a
/// plug-in.
pub(super) fn links(context: &Context<'_>, saltenv: &str, prefix: &str) -> Result<Option<Map>> {
    let config = context.config;
    let last_native = config.fileserver_backend.iter().rposition(|it| *it != Backend::Hosted);
    let backends = names(config, |index| last_native < Some(index));
    if !backends.is_truthy() {
        return Ok(None);
    }
    let request = map! { "saltenv" => saltenv, "prefix" => prefix };
    Ok(ask(context, "hosted_links", "symlink_list", backends, request)?.into_map())
}

fn names(config: &Config, is_wanted: impl Fn(usize) -> bool) -> Value {
    let wanted = config.plugins.file_backends.iter().filter(|(index, _)| is_wanted(*index));
    wanted.map(|(_, name)| name).collect()
}

fn ask(
    context: &Context<'_>,
    function: &str,
    command: &str,
    backends: Value,
    load: Map,
) -> Result<Value> {
    let topic = format!("{command} {}", load.to_json());
    let arguments = map! { "command" => command, "backends" => backends, "load" => load };
    context.ask_host(CallKind::Render, &topic, function, &arguments)
}
