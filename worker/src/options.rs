//! What a minion asks about the master, and tells it, before a state run.

use anyhow::Result;
use saltern_common::ipc::CallKind;
use saltern_common::{Map, Value, map};

use crate::context::{Context, Deferred};
use crate::file_server;
use crate::session::Caller;

/// A minion takes an error for an empty answer, and would apply a part of its states. An SLS that
/// does not exist stops its highstate instead.
const TOPS_FAILED: &str = "master_tops-failed-see-the-log-of-the-master";
const FOR_TOP_FILES: [&str; 3] = ["top_file_merging_strategy", "env_order", "default_top"];
const FOR_STATES: [&str; 11] = [
    "renderer",
    "failhard",
    "state_top",
    "state_top_saltenv",
    "state_auto_order",
    "state_events",
    "state_aggregate",
    "jinja_env",
    "jinja_sls_env",
    "jinja_lstrip_blocks",
    "jinja_trim_blocks",
];

pub(crate) fn master_opts(context: &mut Context<'_>, _: &Caller, load: Map) -> Result<Value> {
    let settings = &context.snapshot.settings;
    let mut options = settings.pick(&FOR_TOP_FILES);
    let environments = file_server::all_environments(context)?.into_iter();
    let file_roots: Map = environments.map(|name| (name.into(), Value::List(Vec::new()))).collect();
    options.set("file_roots", file_roots);
    if !load.field("env_only").is_truthy() {
        options.extend(settings.pick(&FOR_STATES));
        options.set("nodegroups", context.config.nodegroups.to_map());
    }
    Ok(options.into())
}

pub(crate) fn tops(context: &mut Context<'_>, caller: &Caller, mut load: Map) -> Result<Value> {
    if !context.config.plugins.has("master_tops") {
        return Ok(Map::new().into());
    }
    // Tops go by the id in both places, and some hand it to a command, so it must be the caller's.
    let mut opts = load.take("opts").into_map().unwrap_or_default();
    let mut grains = opts.take("grains").into_map().unwrap_or_default();
    grains.set("id", &caller.id);
    opts.extend(map! { "id" => &caller.id, "grains" => grains });
    let environment = opts.text("saltenv").unwrap_or("base").to_owned();
    let answer = context.earlier_answer("tops").unwrap_or_else(|| {
        context.ask_host(CallKind::Render, "tops", "tops", &map! { "minion_opts" => opts })
    });
    match answer {
        Err(error) if !error.is::<Deferred>() => {
            log::error!("the tops of {} failed: {error:#}", caller.id);
            Ok(map! { environment => Value::from_iter([TOPS_FAILED]) }.into())
        }
        answer => answer,
    }
}

/// Every 3008 minion sends this as it starts, nearly always with nothing in it.
pub(crate) fn register_resources(_: &mut Context<'_>, caller: &Caller, load: Map) -> Result<Value> {
    if load.field("resources").is_truthy() {
        log::warn!(
            "{} manages resources, which saltern does not support; they cannot be targeted",
            caller.id
        );
    }
    Ok(true.into())
}
