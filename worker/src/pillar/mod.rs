//! A minion fetches its pillar, and in doing so tells us its grains.
//!
//! A request begins in the lane `pillars`, where nothing may block. If it meets a secret that is
//! not known yet, it begins again in the lane `secrets`. If it meets a piece for Python, it asks
//! the master for a process, and begins again in the lane `mixed_pillars`. Nothing has run by then.

mod cache;
mod compile;
mod gpg;
mod session;
mod trees;

use anyhow::{Context as _, Result, anyhow};
use saltern_common::ipc::{CallKind, Effect, Lane, PIECES_CALL};
use saltern_common::text::shortened;
use saltern_common::{Map, MinionId, Value, map, python};
use saltern_config::Config;
use saltern_render::{Compiled, Request};

use compile::{Compiler, GpgWanted};
pub use compile::{Outcome, PieceCost, compile_pillar, compile_with_pieces};
pub(crate) use compile::{compile_without_side_effects, top_matches};
use session::Session;
use trees::Trees;

use crate::context::{Context, Deferred};
use crate::session::Caller;

/// How many processes of the plug-in host one request may ask for. It needs another after a
/// worker's death, a reload, or a new release of the files.
const MAX_SESSIONS: usize = 8;

pub(crate) fn serve(context: &mut Context<'_>, caller: &Caller, mut load: Map) -> Result<Value> {
    let config = context.config;
    let mut grains = load.take("grains").into_map().context("the request has no grains")?;
    // All other grains are the minion's own claims.
    grains.set("id", &caller.id);
    let grains = Value::Map(grains);
    let overrides = load.take("pillar_override").into_map().unwrap_or_default();
    let environment = |key| load.get(key).filter(|name| name.is_truthy()).map(python::str);
    let saltenv = environment("saltenv");
    let pillarenv = environment("pillarenv");
    let request = Request {
        minion: &caller.id,
        grains: &grains,
        saltenv: saltenv.as_deref(),
        pillarenv: pillarenv.as_deref(),
        overrides: &overrides,
    };

    let local = trees::local_tree(config, &request);
    trees::ensure_no_root_is_away(&context.snapshot.pillar_root_guard, &local, &request)?;
    let pillar = compile_here_or_in_python(context, &request, &load)?;

    if overrides.is_empty() && !load.field("ext").is_truthy() {
        let error = first_error(&pillar);
        context.effects.push(Effect::PillarCompiled { minion: caller.id.clone(), error });
    }
    if config.minion_data_cache {
        cache::remember(context, &request, &load, &pillar);
    }
    Ok(pillar.into())
}

/// The details that follow a colon or a line break are left out, because they may quote a secret.
fn first_error(pillar: &Map) -> Option<String> {
    const MAX_CHARS: usize = 200;

    let first = python::str(pillar.field("_errors").as_list()?.first()?);
    let line = first.lines().next().unwrap_or_default();
    Some(shortened(line.split(": ").next().unwrap_or(line), MAX_CHARS))
}

fn compile_here_or_in_python(
    context: &Context<'_>,
    request: &Request<'_>,
    load: &Map,
) -> Result<Map> {
    if let Some(answer) = context.earlier_answer("pillar") {
        return pillar_in(answer?);
    }

    let config = context.config;
    let on_demand = allowed_on_demand(config, request.minion, load);
    let outcome = match on_demand.first() {
        Some((source, _)) => Outcome::from(Compiled::refused(format!(
            "saltern cannot run the external pillar '{}'",
            python::str(source)
        ))),
        None => compile_here(context, request, load)?,
    };
    let Outcome { compiled, logged, .. } = outcome;
    if !compiled.is_refused() || config.saltern.python.is_none() {
        for (level, line) in logged {
            log::log!(level, "pillar of {}: {line}", request.minion);
        }
        for failure in &compiled.failures {
            log::error!("pillar of {}: {failure}", request.minion);
        }
        return Ok(compiled.pillar);
    }

    let cache = if !on_demand.is_empty() || !request.overrides.is_empty() {
        "avoid"
    } else if load.field("clean_cache").is_truthy() {
        "renew"
    } else {
        "use"
    };
    let mut options = load.pick(&["extra_minion_data"]);
    options.set("ext", on_demand);
    let arguments = pillar_call(config, request, options, cache)?;
    pillar_in(context.ask_host(CallKind::Render, "pillar", "pillar", &arguments)?)
}

fn compile_here(context: &Context<'_>, request: &Request<'_>, load: &Map) -> Result<Outcome> {
    let config = context.config;
    let mut waiting = waiting_session(context)?;
    let mut open_session = |arguments: &Map| match waiting.take() {
        Some((session, asked_with)) if asked_with == session::digest(arguments) => Ok(session),
        _ => Err(ask_for_session(context, arguments)),
    };
    let compiler = Compiler {
        config,
        settings: &context.snapshot.settings,
        request,
        extra_minion_data: load.field("extra_minion_data"),
        may_run_gpg: context.lane != Lane::Pillars,
        tries_before: sessions_so_far(context).count().saturating_sub(1),
    };
    match compiler.compile(Some(&mut open_session)) {
        Err(error) if error.is::<GpgWanted>() => Err(Deferred::ToLane(Lane::Secrets).into()),
        outcome => outcome,
    }
}

fn sessions_so_far<'a>(context: &Context<'a>) -> impl Iterator<Item = &'a String> + use<'a> {
    context.answers.keys().filter(|topic| topic.starts_with(PIECES_CALL))
}

/// Connects to the process that the master has started for this request, if there is one. Also
/// returns the digest of the arguments that it was started with.
fn waiting_session(context: &Context<'_>) -> Result<Option<(Session, String)>> {
    let Some(topic) = sessions_so_far(context).last() else { return Ok(None) };
    let Some(address) = context.earlier_answer(topic).transpose()? else { return Ok(None) };
    // A process takes only one worker, so this fails if the request's last worker has died.
    let session = Session::connect(&address, context.config.saltern.python_timeout).ok();
    let is_current = context.answers[topic].host_generation == context.snapshot.host_generation;
    let asked_with = topic.rsplit(' ').next().unwrap_or_default().to_owned();
    Ok(session.filter(|_| is_current).map(|session| (session, asked_with)))
}

fn ask_for_session(context: &Context<'_>, arguments: &Map) -> anyhow::Error {
    let number = sessions_so_far(context).count();
    if number >= MAX_SESSIONS {
        return anyhow!("no process of Python could be used, in {number} tries");
    }
    let topic = format!("{PIECES_CALL} {number} {}", session::digest(arguments));
    context.question(CallKind::Render, &topic, PIECES_CALL, arguments).into()
}

fn pillar_in(answer: Value) -> Result<Map> {
    let pillar = answer.into_map().and_then(|mut answer| answer.take("pillar").into_map());
    pillar.context("Salt gave no pillar")
}

/// Returns the external pillars that the request asks for, and that a minion may ask for.
fn allowed_on_demand(config: &Config, minion: &MinionId, load: &Map) -> Map {
    let mut on_demand = load.field("ext").as_map().cloned().unwrap_or_default();
    on_demand.retain(|source, _| {
        let source = python::str(source);
        let is_allowed = source != "git" && config.on_demand_ext_pillar.contains(&source);
        if !is_allowed {
            log::warn!(
                "{minion} asked for the external pillar {source:.64}, which is not in \
                on_demand_ext_pillar"
            );
        }
        is_allowed
    });
    on_demand
}

/// Returns the arguments of the plug-in host's function `pillar`. `options` go to Salt as they
/// are. `cache` says what to do with Salt's pillar cache: `use`, `renew` or `avoid` it.
pub fn pillar_call(
    config: &Config,
    request: &Request<'_>,
    mut options: Map,
    cache: &str,
) -> Result<Map> {
    let (_, pillarenv) = request.environments(config);
    let git = Trees::of(config, request)?.describe_git(pillarenv);
    options.extend(map! {
        "saltenv" => request.saltenv,
        "pillarenv" => request.pillarenv,
        "pillar_override" => request.overrides.clone(),
    });
    Ok(map! {
        "minion" => request.minion,
        "grains" => request.grains,
        "options" => options,
        "git" => git,
        "cache" => cache,
    })
}
