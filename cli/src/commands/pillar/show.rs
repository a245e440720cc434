//! `saltern pillar show`.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use saltern_common::{Map, MinionId, Value, text};
use saltern_config::{Problem, yaml};
use saltern_render::{Compiled, Error};
use saltern_store::Environments;
use saltern_worker::Outcome;
use serde_json::json;

use super::costs::Costs;
use super::{Compiler, Minion, SaltPillar, UNDECRYPTED, reason_for_python};
use crate::output::{DIM, Output, paint};

pub(super) fn run(
    compiler: &Compiler,
    id: &str,
    grains_file: Option<&Path>,
    environments: Environments,
    output: &Output,
) -> Result<bool> {
    let minion = load_minion(compiler, id, grains_file, environments, output)?;

    let outcome = compiler.compile(&minion)?;
    let mut costs = Costs::default();
    costs.add(&outcome.pieces);
    if !costs.is_empty() {
        output.note(paint(DIM, "Python did these pieces:"));
    }
    for line in costs.lines() {
        output.note(paint(DIM, line));
    }

    let mut renderer = if costs.is_empty() { "native" } else { "python" };
    let compiled = match reason_for_python(&outcome.compiled).filter(|_| compiler.host.is_some()) {
        Some(reason) => {
            output.note(paint(DIM, format!("compiled by Python, because {reason}")));
            renderer = "python";
            fall_back_to_salt(compiler, &minion, output)?
        }
        None => with_remarks(outcome, output),
    };

    for failure in &compiled.failures {
        output.note_error(failure);
    }
    let errors: Vec<_> = compiled.failures.iter().map(failure_to_json).collect();
    let pillar = compiled.pillar.to_json();
    output.document(
        &json!({ "pillar": pillar, "renderer": renderer, "pieces": costs, "errors": errors }),
    );
    output.line(yaml::emit(&compiled.pillar.into()).trim_end());
    Ok(errors.is_empty())
}

/// Takes the grains and the environments from the flags, or else from the master's cache.
fn load_minion(
    compiler: &Compiler,
    id: &str,
    grains_file: Option<&Path>,
    mut environments: Environments,
    output: &Output,
) -> Result<Minion> {
    let id = MinionId::parse(id)?;
    let cache = compiler.minion_data();

    let grains = match grains_file {
        Some(path) => Some(read_grains(path, &id)?),
        None => cache.grains(&id)?.into_map(),
    };
    if grains.is_none() {
        output.note_warning("no grains are cached for this minion; --grains can give some");
    }
    let mut grains = grains.unwrap_or_default();
    grains.set("id", &id);

    if environments == Environments::default() {
        environments = cache.environments(&id).unwrap_or_default();
    }
    Ok(Minion { id, grains: grains.into(), environments })
}

/// Prints what was logged, and counts a value that stays encrypted as a failure.
fn with_remarks(outcome: Outcome, output: &Output) -> Compiled {
    let Outcome { mut compiled, logged, plugin_errors, has_undecrypted, .. } = outcome;
    for line in logged.into_iter().map(|(_, line)| line).chain(plugin_errors) {
        output.note_warning(line);
    }
    if has_undecrypted && compiled.failures.is_empty() {
        compiled.failures.push(failure(UNDECRYPTED.into()));
    }
    compiled
}

fn failure(cause: String) -> Error {
    Error { file: None, line: None, cause, outside: false }
}

fn fall_back_to_salt(compiler: &Compiler, minion: &Minion, output: &Output) -> Result<Compiled> {
    let SaltPillar { pillar, mut failures, logged } = compiler.compile_with_salt(minion)?;
    // Salt's `_errors` often just refer to the log, so the log is then part of the failure.
    if pillar.contains_key("_errors") {
        failures.extend(logged);
    } else {
        for message in logged {
            output.note_warning(message);
        }
    }
    Ok(Compiled { pillar, failures: failures.into_iter().map(failure).collect() })
}

fn failure_to_json(failure: &Error) -> serde_json::Value {
    json!({
        "file": failure.file,
        "line": failure.line,
        "message": failure.cause,
        "outside_subset": failure.outside,
    })
}

fn read_grains(path: &Path, id: &MinionId) -> Result<Map> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let text = text::decode_file(&bytes)
        .map_err(|error| Problem::at(path, Some(error.line), error.to_string()))?;
    let document = match serde_json::from_str(&text) {
        Ok(json) => Value::from_json(&json),
        Err(_) => yaml::parse(&text)
            .map_err(|error| Problem::at(path, Some(error.line), error.message))?,
    };

    match document {
        Value::Nil => Ok(Map::new()),
        Value::Map(map) => Ok(nested_grains(&map, id).cloned().unwrap_or(map)),
        _ => Err(Problem::at(path, None, "grains must be a map of names to values").into()),
    }
}

/// `salt-call` prints grains under the key `local`, and `salt` prints them under the minion's id.
fn nested_grains<'a>(document: &'a Map, id: &MinionId) -> Option<&'a Map> {
    if document.len() != 1 {
        return None;
    }
    document.get("local").or(document.get(id.as_str()))?.as_map()
}
