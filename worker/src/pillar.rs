//! A minion fetches its pillar, and in doing so tells us its grains.

use std::io;
use std::time::Instant;

use anyhow::{Context as _, Result};
use saltern_common::ipc::CallKind;
use saltern_common::{Map, MinionId, Value, map, python};
use saltern_config::Config;
use saltern_config::git::Remote;
use saltern_render::{Compiled, FileSource, Request, TopMatches, compile_with_git};

use crate::context::Context;
use crate::files::{Root, RootGuard, Tree};
use crate::pillar_cache;
use crate::session::Caller;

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

    let local = local_tree(config, &request);
    ensure_no_root_is_away(&context.snapshot.pillar_root_guard, &local, &request)?;
    let pillar = compile_here_or_in_python(context, &local, &request, &load)?;

    if config.minion_data_cache {
        pillar_cache::remember(context, &request, &load, &pillar);
    }
    Ok(pillar.into())
}

/// A minion would take a pillar that lacks a whole root for the truth, and run its states on it.
fn ensure_no_root_is_away(
    guard: &RootGuard,
    local: &Tree<'_>,
    request: &Request<'_>,
) -> io::Result<()> {
    let (_, pillarenv) = request.environments(local.config);
    let now = Instant::now();
    for (environment, roots) in &local.environments {
        // With a `pillarenv` no other environment is read. The roots of the others are checked
        // all the same, because that keeps their marks true for the requests that do read them.
        let is_read = pillarenv.is_none_or(|only| only == environment);
        for root in roots {
            let checked = guard.check(local.config, &root.dir, now);
            if is_read {
                checked?;
            }
        }
    }
    Ok(())
}

fn compile_here_or_in_python(
    context: &Context<'_>,
    local: &Tree<'_>,
    request: &Request<'_>,
    load: &Map,
) -> Result<Map> {
    if let Some(answer) = context.earlier_answer("pillar") {
        return pillar_in(answer?);
    }

    let config = context.config;
    let on_demand = allowed_on_demand(config, request.minion, load);
    let compiled = match on_demand.first() {
        Some((source, _)) => Compiled::refused(format!(
            "saltern cannot run the external pillar '{}'",
            python::str(source)
        )),
        None => compile(config, &context.snapshot.settings, local, request),
    };
    if !compiled.is_refused() || config.saltern.python.is_none() {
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
    let describe_root =
        |root: &Root| Value::from_iter([&*root.dir.to_string_lossy(), &root.mountpoint]);
    let describe_tree = |tree: &Tree<'_>| {
        let (environment, roots) = &tree.environments[0];
        let roots: Value = roots.iter().map(describe_root).collect();
        map! { "environment" => environment, "pillarenv" => pillarenv, "roots" => roots }
    };
    let mut git = Vec::new();
    for remotes in &config.git.pillar {
        let trees = git_trees(config, remotes, request)?;
        git.push(trees.iter().map(describe_tree).collect::<Value>());
    }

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

/// Compiles a pillar from `pillar_roots`, and then from each git remote. `settings` is what
/// templates see as `opts`.
pub fn compile_pillar(config: &Config, settings: &Map, request: &Request<'_>) -> Compiled {
    compile(config, settings, &local_tree(config, request), request)
}

/// Returns what the top files in `pillar_roots` assign to a minion, unless they fail to render.
pub(crate) fn top_matches(
    config: &Config,
    settings: &Map,
    request: &Request<'_>,
) -> Option<TopMatches> {
    saltern_render::top_matches(config, settings, &local_tree(config, request), request)
}

fn compile(config: &Config, settings: &Map, local: &Tree<'_>, request: &Request<'_>) -> Compiled {
    if let Some(setting) = config.plugins.takes_every_pillar {
        return Compiled::refused(format!("`{setting}` needs Salt's Python"));
    }
    let trees_of = |remotes: &Vec<Remote>| git_trees(config, remotes, request);
    let trees = match config.git.pillar.iter().map(trees_of).collect::<Result<Vec<_>>>() {
        Ok(trees) => trees,
        Err(error) => return Compiled::refused(format!("{error:#}")),
    };
    let git: Vec<Vec<_>> = trees
        .iter()
        .map(|entry| entry.iter().map(|tree| tree as &dyn FileSource).collect())
        .collect();
    compile_with_git(config, settings, local, &git, request)
}

/// Returns the environment that `__env__` stands for in this request.
fn wanted_environment<'a>(config: &'a Config, request: &Request<'a>) -> &'a str {
    let (saltenv, pillarenv) = request.environments(config);
    pillarenv.or(saltenv).unwrap_or("base")
}

/// Returns `pillar_roots`, where `__env__` stands for the wanted environment and for no other.
fn local_tree<'a>(config: &'a Config, request: &Request<'_>) -> Tree<'a> {
    let wanted = wanted_environment(config, request);
    let roots = &config.pillar_roots;
    let names = roots
        .environments()
        .filter(|name| *name != "__env__")
        .chain(roots.named(wanted).is_none().then_some(wanted));
    let environment =
        |name: &str| Some((name.into(), roots.of(name)?.into_iter().map(Root::plain).collect()));
    Tree { config, environments: names.filter_map(environment).collect() }
}

/// Returns a tree for each remote whose top file is read. A remote with a mountpoint gets no tree,
/// and only lends its files to the others.
fn git_trees<'a>(
    config: &'a Config,
    remotes: &[Remote],
    request: &Request<'_>,
) -> Result<Vec<Tree<'a>>> {
    let wanted = wanted_environment(config, request);
    let mut roots = Vec::new();
    for remote in remotes {
        let (revision, environment, mount) = remote.for_pillar(wanted);
        if let Some(root) = Root::of_revision(config, remote, &revision, &mount)? {
            roots.push((environment, root));
        }
    }

    let (_, pillarenv) = request.environments(config);
    let mut trees = Vec::new();
    for (environment, own) in &roots {
        if !own.mountpoint.is_empty() || pillarenv.is_some_and(|only| only != environment) {
            continue;
        }
        let mut searched = vec![own.clone()];
        if config.git_pillar_includes {
            let others = roots.iter().filter(|(other, root)| other == environment && root != own);
            searched.extend(others.map(|(_, root)| root.clone()));
        }
        trees.push(Tree { config, environments: vec![(environment.clone(), searched)] });
    }
    Ok(trees)
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn a_missing_root_stops_only_the_requests_that_can_read_it() {
        let dir = tempfile::tempdir().unwrap();
        let config = crate::test_config(dir.path());
        let environment = |name: &str| {
            fs::create_dir(dir.path().join(name)).unwrap();
            (name.to_owned(), vec![Root::plain(dir.path().join(name))])
        };
        let environments = vec![environment("base"), environment("dev")];
        let local = Tree { config: &config, environments };
        let guard = RootGuard::default();
        let is_served = |pillarenv| {
            let request = Request {
                minion: &MinionId::parse("web").unwrap(),
                grains: &Value::Nil,
                saltenv: None,
                pillarenv,
                overrides: &Map::new(),
            };
            ensure_no_root_is_away(&guard, &local, &request).is_ok()
        };

        // This request alone marks `dev` as a root that has been served.
        assert!(is_served(Some("base")));
        fs::remove_dir(dir.path().join("dev")).unwrap();
        assert!(is_served(Some("base")));
        assert!(!is_served(Some("dev")));
        assert!(!is_served(None));
    }
}
