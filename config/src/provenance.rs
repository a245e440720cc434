//! Settings as an operator is shown them: masked, and each with where it comes from.

use saltern_common::{Map, Value, python};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Files, Origin, secrets};

/// The masked settings, and where each value was set.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct AnnotatedSettings {
    pub settings: serde_json::Value,
    /// One entry for each value, down to lists and scalars.
    pub sources: Vec<Provenance>,
}

/// Where one value was set, and what it replaced or was joined with.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Provenance {
    pub path: String,
    /// The assignment that is in effect.
    #[serde(flatten)]
    pub place: Assignment,
    /// The earlier assignments of this value, or of a whole key that it replaced.
    pub overrode: Vec<Assignment>,
    /// The earlier assignments whose lists were joined with this one.
    pub joined: Vec<Assignment>,
}

/// A value, and the line that sets it.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct Assignment {
    pub value: serde_json::Value,
    /// The file, or `None` for a default.
    pub file: Option<String>,
    pub line: Option<usize>,
}

impl AnnotatedSettings {
    pub fn of(files: &Files, settings: &Map) -> Self {
        let mut sources = Vec::new();
        trace(files, &mut Vec::new(), settings, &mut sources);
        Self { settings: secrets::mask(&[], &settings.clone().into()).to_json(), sources }
    }
}

/// Appends the provenance of every value in `settings`, which is the map at `path`.
fn trace(files: &Files, path: &mut Vec<String>, settings: &Map, sources: &mut Vec<Provenance>) {
    for (key, value) in settings.iter() {
        path.push(python::str(key));
        let mut earlier = files.origins(path);
        let winner = earlier.pop();

        match value.as_map().filter(|inner| !inner.is_empty()) {
            None => sources.push(provenance(path, value, winner.as_ref(), &earlier)),
            Some(inner) => {
                // A map gets an entry of its own only if part of an earlier value is lost in it.
                earlier.retain(|origin| is_partly_lost(origin.value, inner));
                if !earlier.is_empty() {
                    sources.push(provenance(path, value, winner.as_ref(), &earlier));
                }
                trace(files, path, inner, sources);
            }
        }
        path.pop();
    }
}

fn is_partly_lost(old: &Value, merged: &Map) -> bool {
    old.as_map().is_none_or(|old| old.keys().any(|key| !merged.contains_key(key)))
}

fn provenance(
    path: &[String],
    value: &Value,
    winner: Option<&Origin<'_>>,
    earlier: &[Origin<'_>],
) -> Provenance {
    let is_merged = winner.is_some_and(|last| last.value != value);
    let mut overrode = Vec::new();
    let mut joined = Vec::new();
    for origin in earlier {
        let is_joined = match (origin.value, value) {
            (Value::List(old), Value::List(all)) => {
                is_merged && old.iter().all(|item| all.contains(item))
            }
            _ => false,
        };
        let list = if is_joined { &mut joined } else { &mut overrode };
        list.push(assignment(path, origin.value, Some(origin)));
    }

    let masked_path: Vec<_> =
        path.iter().map(|key| python::str(&secrets::mask_url(&key.into()))).collect();
    Provenance {
        path: masked_path.join("."),
        place: assignment(path, value, winner),
        overrode,
        joined,
    }
}

fn assignment(path: &[String], value: &Value, origin: Option<&Origin<'_>>) -> Assignment {
    Assignment {
        value: secrets::mask(path, value).to_json(),
        file: origin.map(|origin| origin.file.to_string_lossy().into()),
        line: origin.and_then(|origin| origin.line),
    }
}
