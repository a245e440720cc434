use std::path::Path;
use std::{fs, thread};

use anyhow::{Context, Result, anyhow};
use saltern_common::{Map, MinionId, Value, text};
use saltern_config::{Loaded, Problem, yaml};
use saltern_render::Request;
use saltern_store::MinionData;

use serde_json::json;

use crate::arguments::Pillar;
use crate::output::{BAD, NOTABLE, Output, paint};

pub(super) fn run(dir: &Path, action: &Pillar, output: &Output) -> Result<bool> {
    let Pillar::Show { id, grains, saltenv, pillarenv } = action;
    let (id, Loaded { config, resolved, .. }) = (MinionId::parse(id)?, Loaded::read(dir)?);
    let known = match grains {
        Some(path) => Some(read_grains(path, &id)?),
        None => {
            MinionData::new(&config.cachedir, config.saltern.salt_version).grains(&id)?.into_map()
        }
    };
    let mut grains = known.unwrap_or_else(|| {
        output.note(format!(
            "{} no grains are cached for this minion; --grains can give some",
            paint(NOTABLE, "warning:")
        ));
        Map::new()
    });
    grains.set("id", &id);
    let request = Request {
        minion: &id,
        grains: &grains.into(),
        saltenv: saltenv.as_deref(),
        pillarenv: pillarenv.as_deref(),
        overrides: &Map::new(),
    };
    let compile = || saltern_worker::compile_pillar(&config, &resolved, &request);
    let compiled = thread::scope(|scope| {
        thread::Builder::new()
            .stack_size(saltern_render::STACK_SIZE)
            .spawn_scoped(scope, compile)
            .map(|thread| thread.join())
    })?;
    let compiled = compiled.map_err(|_| anyhow!("the renderer panicked"))?;

    compiled.failures.iter().for_each(|failure| {
        output.note(format!("{} {}", paint(BAD, "error:"), text::printable(&failure.to_string())))
    });
    let errors: Vec<_> = compiled.failures.iter().map(|failure| json!({ "file": failure.file, "line": failure.line, "message": failure.cause, "outside_subset": failure.outside })).collect();
    output.document(
        &json!({ "pillar": compiled.pillar.to_json(), "renderer": "native", "errors": errors }),
    );
    output.line(yaml::emit(&compiled.pillar.into()).trim_end());
    Ok(errors.is_empty())
}

fn read_grains(path: &Path, id: &MinionId) -> Result<Map> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text = text::decode_file(&bytes)
        .map_err(|error| Problem::at(path, Some(error.line), error.to_string()))?;
    let grains = match serde_json::from_str(&text) {
        Ok(json) => Value::from_json(&json),
        Err(_) => yaml::parse(&text)
            .map_err(|error| Problem::at(path, Some(error.line), error.message))?,
    };
    // `salt-call` and `salt` print grains under `local`, or under the minion's id.
    let inner = grains
        .as_map()
        .filter(|outer| outer.len() == 1)
        .and_then(|outer| outer.get("local").or(outer.get(id.as_str())));
    let grains = inner.filter(|inner| inner.as_map().is_some()).cloned().unwrap_or(grains);
    let grains = if grains.is_nil() { Some(Map::new()) } else { grains.into_map() };
    Ok(grains.ok_or_else(|| Problem::at(path, None, "grains must be a map of names to values"))?)
}
