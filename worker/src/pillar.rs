//! A minion fetches its pillar, and in doing so tells us its grains.

use anyhow::{Context as _, Result};
use saltern_common::{Map, Value, map, python};
use saltern_config::Config;
use saltern_config::git::Remote;
use saltern_render::{Compiled, Request, merge};

use crate::context::Context;
use crate::files::{Root, Tree};
use crate::session::Caller;

pub(crate) fn serve(context: &mut Context<'_>, caller: &Caller, mut load: Map) -> Result<Value> {
    let config = context.config;
    for source in
        load.field("ext").as_map().into_iter().flat_map(|sources| sources.keys()).map(python::str)
    {
        if config.on_demand_ext_pillar.contains(&source) {
            return Ok(map! { "_errors" => Value::from_iter([format!("saltern cannot run the external pillar '{source}'")]) }.into());
        }
        log::warn!(
            "{} asked for the external pillar {source:.64}, which is not in on_demand_ext_pillar",
            caller.id
        );
    }
    let mut grains = load.take("grains").into_map().context("the request has no grains")?;
    // All other grains are the minion's own claims.
    grains.set("id", &caller.id);
    let (grains, overrides) =
        (Value::Map(grains), load.take("pillar_override").into_map().unwrap_or_default());
    let environment = |key| load.get(key).filter(|name| name.is_truthy()).map(python::str);
    let (saltenv, pillarenv) = (environment("saltenv"), environment("pillarenv"));
    let request = Request {
        minion: &caller.id,
        grains: &grains,
        saltenv: saltenv.as_deref(),
        pillarenv: pillarenv.as_deref(),
        overrides: &overrides,
    };

    let compiled = compile_pillar(config, &context.snapshot.settings, &request);
    compiled.failures.iter().for_each(|failure| log::error!("pillar of {}: {failure}", caller.id));

    // What one command line overrode says nothing about the minion, and may be secret.
    if config.minion_data_cache && overrides.is_empty() {
        match context.minion_data().save(
            &caller.id,
            &grains.into_map().unwrap_or_default(),
            &compiled.pillar,
        ) {
            Err(error) => {
                log::error!("cannot cache the grains and pillar of {}: {error}", caller.id)
            }
            Ok(()) if config.minion_data_cache_events => {
                context.fire(
                    format!("minion/refresh/{}", caller.id),
                    map! { "Minion data cache refresh" => &caller.id },
                );
            }
            Ok(()) => {}
        }
    }
    Ok(compiled.pillar.into())
}

/// From `pillar_roots`, and then from each git remote. `settings` is what templates see as `opts`.
pub fn compile_pillar(config: &Config, settings: &Map, request: &Request<'_>) -> Compiled {
    let (saltenv, pillarenv) = request.environments(config);
    let wanted = pillarenv.or(saltenv).unwrap_or("base");
    let mut compiled =
        saltern_render::compile(config, settings, &local_tree(config, wanted), request);
    let own_errors = compiled.pillar.take("_errors");
    for remotes in &config.git.pillar {
        let mut from_git = Map::new();
        let trees = match git_trees(config, remotes, wanted) {
            Ok(trees) => trees,
            Err(error) => return Compiled::refused(format!("{error:#}")),
        };
        for tree in
            trees.iter().filter(|tree| pillarenv.is_none_or(|only| only == tree.environments[0].0))
        {
            let request = Request {
                saltenv: Some(&tree.environments[0].0),
                pillarenv,
                overrides: &Map::new(),
                ..*request
            };
            let part = saltern_render::compile(config, settings, tree, &request);
            if part.is_refused() {
                return part;
            }
            merge(config, &mut from_git, part.pillar);
            compiled.failures.extend(part.failures);
        }
        if !compiled.is_refused() {
            merge(config, &mut compiled.pillar, from_git);
            merge(config, &mut compiled.pillar, request.overrides.clone());
        }
    }
    compiled.pillar.extend(own_errors.is_truthy().then(|| ("_errors".into(), own_errors)));
    compiled
}

/// `__env__` stands in for the environment that was asked for, and for no other.
fn local_tree<'a>(config: &'a Config, wanted: &str) -> Tree<'a> {
    let roots = &config.pillar_roots;
    let names = roots
        .environments()
        .filter(|name| *name != "__env__")
        .chain(roots.named(wanted).is_none().then_some(wanted));
    let environment = |name: &str| {
        Some((name.into(), roots.of(name)?.into_iter().map(|dir| Root::plain(dir, true)).collect()))
    };
    Tree { config, environments: names.filter_map(environment).collect() }
}

/// One for each remote that has a top file to go by. One with a mountpoint only lends its files.
fn git_trees<'a>(config: &'a Config, remotes: &[Remote], wanted: &str) -> Result<Vec<Tree<'a>>> {
    let mut roots = Vec::new();
    for remote in remotes {
        let (revision, environment, place) = remote.for_pillar(wanted);
        roots.extend(
            Root::of_revision(config, remote, &revision, &place)?.map(|root| (environment, root)),
        );
    }
    let tree = |(environment, own): &(String, Root)| {
        let others = roots.iter().filter(|(other, root)| {
            config.git_pillar_includes && other == environment && root != own
        });
        Tree {
            config,
            environments: vec![(
                environment.clone(),
                [own].into_iter().chain(others.map(|(_, root)| root)).cloned().collect(),
            )],
        }
    };
    Ok(roots.iter().filter(|(_, root)| root.mountpoint.is_empty()).map(tree).collect())
}
