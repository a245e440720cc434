//! A minion fetches its pillar, and in doing so tells us its grains.

use anyhow::{Context as _, Result};
use saltern_common::ipc::Errand;
use saltern_common::{Map, Value, map, python};
use saltern_config::Config;
use saltern_config::git::Remote;
use saltern_render::{Compiled, FileSource, Request, compile_with_git};

use crate::context::Context;
use crate::files::{Root, Tree};
use crate::pillar_cache;
use crate::session::Caller;

pub(crate) fn serve(context: &mut Context<'_>, caller: &Caller, mut load: Map) -> Result<Value> {
    let config = context.config;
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

    // A minion would take a pillar that lacks a whole root for the truth, and run its states on it.
    let (saltenv, pillarenv) = request.environments(config);
    local_tree(config, pillarenv.or(saltenv).unwrap_or("base")).ensure_no_root_is_away()?;
    let pillar = compile_either_way(context, &request, &load)?;

    if config.minion_data_cache {
        pillar_cache::remember(context, &request, &load, &pillar);
    }
    Ok(pillar.into())
}

fn compile_either_way(context: &Context<'_>, request: &Request<'_>, load: &Map) -> Result<Map> {
    let (config, minion) = (context.config, request.minion);
    let of_answer = |answer: Value| {
        answer
            .into_map()
            .and_then(|mut answer| answer.take("pillar").into_map())
            .context("Salt gave no pillar")
    };
    if let Some(answer) = context.recall("pillar") {
        return of_answer(answer?);
    }
    let mut on_demand = load.field("ext").as_map().cloned().unwrap_or_default();
    on_demand.retain(|source, _| {
        let source = python::str(source);
        let is_allowed = source != "git" && config.on_demand_ext_pillar.contains(&source);
        if !is_allowed {
            log::warn!("{minion} asked for the external pillar {source:.64}, which is not in on_demand_ext_pillar");
        }
        is_allowed
    });
    let compiled = match on_demand.first() {
        Some((source, _)) => Compiled::refused(format!(
            "saltern cannot run the external pillar '{}'",
            python::str(source)
        )),
        None => compile_pillar(config, &context.snapshot.settings, request),
    };
    if !compiled.is_refused() || config.saltern.python.is_none() {
        compiled.failures.iter().for_each(|failure| log::error!("pillar of {minion}: {failure}"));
        return Ok(compiled.pillar);
    }
    let cache = match (
        on_demand.is_empty() && request.overrides.is_empty(),
        load.field("clean_cache").is_truthy(),
    ) {
        (false, _) => "avoid",
        (true, true) => "renew",
        (true, false) => "use",
    };
    let mut options = load.pick(&["extra_minion_data"]);
    options.set("ext", on_demand);
    of_answer(context.ask(
        Errand::Render,
        "pillar",
        "pillar",
        &pillar_call(config, request, options, cache)?,
    )?)
}

/// The arguments of the host's `pillar`. `options` go to Salt as they are.
pub fn pillar_call(
    config: &Config,
    request: &Request<'_>,
    mut options: Map,
    cache: &str,
) -> Result<Map> {
    let (saltenv, pillarenv) = request.environments(config);
    let describe = |tree: Tree<'_>| {
        let (environment, roots) = &tree.environments[0];
        let place =
            |root: &Root| Value::from_iter([&*root.dir.to_string_lossy(), &root.mountpoint]);
        map! { "environment" => environment, "pillarenv" => pillarenv, "roots" => roots.iter().map(place).collect::<Value>() }
    };
    let entry = |remotes: &Vec<Remote>| {
        anyhow::Ok(
            git_trees(config, remotes, saltenv, pillarenv)?
                .into_iter()
                .map(describe)
                .collect::<Value>(),
        )
    };
    let git = config.git.pillar.iter().map(entry).collect::<Result<Vec<_>>>()?;
    options.extend(map! { "saltenv" => request.saltenv, "pillarenv" => request.pillarenv, "pillar_override" => request.overrides.clone() });
    Ok(
        map! { "minion" => request.minion, "grains" => request.grains, "options" => options, "git" => git, "cache" => cache },
    )
}

/// From `pillar_roots`, and then from each git remote. `settings` is what templates see as `opts`.
pub fn compile_pillar(config: &Config, settings: &Map, request: &Request<'_>) -> Compiled {
    if let Some(setting) = config.plugins.takes_every_pillar {
        return Compiled::refused(format!("`{setting}` needs Salt's Python"));
    }
    let (saltenv, pillarenv) = request.environments(config);
    let wanted = pillarenv.or(saltenv).unwrap_or("base");
    let trees_of = |remotes: &Vec<Remote>| git_trees(config, remotes, saltenv, pillarenv);
    let trees = match config.git.pillar.iter().map(trees_of).collect::<Result<Vec<_>>>() {
        Ok(trees) => trees,
        Err(error) => return Compiled::refused(format!("{error:#}")),
    };
    let git: Vec<Vec<_>> = trees
        .iter()
        .map(|entry| entry.iter().map(|tree| tree as &dyn FileSource).collect())
        .collect();
    compile_with_git(config, settings, &local_tree(config, wanted), &git, request)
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
fn git_trees<'a>(
    config: &'a Config,
    remotes: &[Remote],
    saltenv: Option<&str>,
    pillarenv: Option<&str>,
) -> Result<Vec<Tree<'a>>> {
    let (wanted, mut roots) = (pillarenv.or(saltenv).unwrap_or("base"), Vec::new());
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
    let counts = |(environment, root): &&(String, Root)| {
        root.mountpoint.is_empty() && pillarenv.is_none_or(|only| only == environment)
    };
    Ok(roots.iter().filter(counts).map(tree).collect())
}
