//! A minion fetches its pillar, and in doing so tells us its grains.

use std::{fs, io};

use anyhow::{Context as _, Result};
use saltern_common::{Map, Value, map, python};
use saltern_config::Config;
use saltern_render::{FileSource, Request};

use crate::context::Context;
use crate::files;
use crate::session::Caller;

const MAX_FILE: u64 = 16 << 20;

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

    let compiled =
        saltern_render::compile(config, &context.snapshot.settings, &PillarRoots(config), &request);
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

/// The files under `pillar_roots`.
pub struct PillarRoots<'a>(pub &'a Config);

impl FileSource for PillarRoots<'_> {
    fn read(&self, environment: &str, path: &str) -> io::Result<Option<Vec<u8>>> {
        // A name may be built from grains, which the minion chooses.
        let Some(path) = files::confine(path) else { return Ok(None) };
        for path in self
            .0
            .pillar_roots
            .of(environment)
            .unwrap_or_default()
            .iter()
            .map(|root| root.join(&path))
        {
            match fs::metadata(&path) {
                Ok(file) if file.len() > MAX_FILE => {
                    return Err(io::Error::other(format!(
                        "it is larger than {} MiB",
                        MAX_FILE >> 20
                    )));
                }
                Ok(file) if file.is_file() => return fs::read(path).map(Some),
                Err(error) if error.kind() == io::ErrorKind::PermissionDenied => return Err(error),
                _ => {}
            }
        }
        Ok(None)
    }

    fn list(&self, environment: &str) -> io::Result<Vec<String>> {
        let mut paths = Vec::new();
        for root in self.0.pillar_roots.of(environment).unwrap_or_default() {
            files::walk(&root, true, &mut |entry| {
                paths.extend((!entry.is_dir).then(|| entry.relative.into()));
                !files::is_ignored(self.0, entry.relative.rsplit('/').next().unwrap_or_default())
            })?;
        }
        Ok(paths)
    }
}
