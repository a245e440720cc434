use std::fs;
use std::path::Path;

use anyhow::{Context, Result};
use saltern_common::{Map, MinionId, Value, text};
use saltern_config::{Problem, yaml};
use saltern_render::{Compiled, Error};
use saltern_store::Environments;
use serde_json::json;

use super::{BySalt, Compiler, Minion};
use crate::output::{ASIDE, BAD, NOTABLE, Output, paint};

pub(super) fn run(
    compiler: &Compiler,
    id: &str,
    grains: Option<&Path>,
    chosen: Environments,
    output: &Output,
) -> Result<bool> {
    let (id, store) = (MinionId::parse(id)?, compiler.minion_data());
    let known = match grains {
        Some(path) => Some(read_grains(path, &id)?),
        None => store.grains(&id)?.into_map(),
    };
    let mut grains = known.unwrap_or_else(|| {
        output.note(format!(
            "{} no grains are cached for this minion; --grains can give some",
            paint(NOTABLE, "warning:")
        ));
        Map::new()
    });
    grains.set("id", &id);
    let environments = if chosen == Environments::default() {
        store.environments(&id).unwrap_or_default()
    } else {
        chosen
    };
    let minion = Minion { id, grains: grains.into(), environments };

    let (mut compiled, mut renderer) = (compiler.natively(&minion)?, "native");
    if let Some(reason) =
        compiled.failures.iter().find(|failure| failure.outside && compiler.host.is_some())
    {
        output.note(paint(ASIDE, format!("compiled by Python, because {reason}")));
        let BySalt { pillar, mut failures, logged } = compiler.with_salt(&minion)?;
        if pillar.contains_key("_errors") {
            failures.extend(logged);
        } else {
            for message in logged {
                output.note(format!(
                    "{} {}",
                    paint(NOTABLE, "warning:"),
                    text::printable(&message)
                ));
            }
        }
        let failure = |cause| Error { file: None, line: None, cause, outside: false };
        compiled = Compiled { pillar, failures: failures.into_iter().map(failure).collect() };
        renderer = "python";
    }
    compiled.failures.iter().for_each(|failure| {
        output.note(format!("{} {}", paint(BAD, "error:"), text::printable(&failure.to_string())))
    });
    let describe = |failure: &Error| json!({ "file": failure.file, "line": failure.line, "message": failure.cause, "outside_subset": failure.outside });
    let errors: Vec<_> = compiled.failures.iter().map(describe).collect();
    output.document(
        &json!({ "pillar": compiled.pillar.to_json(), "renderer": renderer, "errors": errors }),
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
