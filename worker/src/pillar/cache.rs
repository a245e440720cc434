//! What a pillar request leaves behind: the grains and the pillar that targets are matched against.

use saltern_common::ipc::Effect;
use saltern_common::{Map, MinionId, Series, map};
use saltern_render::Request;
use saltern_store::{Environments, KeyState, MinionData, disk};

use crate::context::Context;

pub(crate) fn remember(context: &mut Context<'_>, request: &Request<'_>, load: &Map, pillar: &Map) {
    let minion = request.minion;
    let store = context.minion_data();
    let (_, pillarenv) = request.environments(context.config);
    let paths = || store.pillar_files(minion, pillarenv);
    let is_refresh = load.field("clean_cache").is_truthy();
    match context.sharing_changes(paths, is_refresh, |context| save(context, request, load, pillar))
    {
        Err(error) => log::error!("cannot cache the grains and pillar of {minion}: {error}"),
        Ok(()) if context.config.minion_data_cache_events => context.fire(
            format!("minion/refresh/{minion}"),
            map! { "Minion data cache refresh" => minion },
        ),
        Ok(()) => {}
    }
}

fn save(
    context: &mut Context<'_>,
    request: &Request<'_>,
    load: &Map,
    pillar: &Map,
) -> disk::Result<()> {
    let config = context.config;
    let store = context.minion_data();
    let minion = request.minion;
    let Some(grains) = request.grains.as_map() else { return Ok(()) };
    // What one command line overrode or added says nothing about the minion, and may be secret.
    if !request.overrides.is_empty() || load.field("ext").is_truthy() {
        return store.save_grains(minion, grains);
    }
    if let (_, Some(pillarenv)) = request.environments(config)
        && config.saltern.salt_version == Series::V3008
    {
        save_under_pillarenv(context, minion, pillarenv, pillar)?;
        if !is_own_pillarenv(context, request, load) {
            return store.save_grains(minion, grains);
        }
    }
    let has_changed = || !store.pillar(minion).is_ok_and(|known| known.as_map() == Some(pillar));
    if !config.saltern.services.0.is_empty() && has_changed() {
        context.effects.push(Effect::PillarChanged(minion.clone()));
    }
    store.save(minion, grains, pillar)?;
    let asked = Environments {
        saltenv: request.saltenv.map(Into::into),
        pillarenv: request.pillarenv.map(Into::into),
    };
    store.save_environments(minion, &asked)
}

/// The minion chooses the name, so it must not make a path, or the id of another minion.
fn save_under_pillarenv(
    context: &Context<'_>,
    minion: &MinionId,
    pillarenv: &str,
    pillar: &Map,
) -> disk::Result<()> {
    let Some(key) = MinionData::pillar_key(minion, pillarenv) else { return Ok(()) };
    if context.key_store().read(KeyState::Accepted, &key)?.is_some() {
        return Ok(());
    }
    context.minion_data().save_under_pillarenv(minion, pillarenv, pillar)
}

/// Whether the minion runs with this `pillarenv`, as opposed to one command having named it.
///
/// A request does not say which. But a minion's first request is for its own pillar, and so is
/// `saltutil.refresh_pillar`, which alone sets `clean_cache`.
fn is_own_pillarenv(context: &Context<'_>, request: &Request<'_>, load: &Map) -> bool {
    let config = context.config;
    let store = context.minion_data();
    let named = |saltenv: Option<&str>, pillarenv: Option<&str>| {
        pillarenv.or(saltenv.filter(|_| config.pillarenv_from_saltenv)).map(String::from)
    };
    let asked = named(request.saltenv, request.pillarenv);
    let is_as_before =
        |own: Environments| named(own.saltenv.as_deref(), own.pillarenv.as_deref()) == asked;
    asked.is_none()
        || load.field("clean_cache").is_truthy()
        || store.environments(request.minion).is_ok_and(is_as_before)
        || !store.has_had_pillar(request.minion)
}
