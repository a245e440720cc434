//! Settings as an operator is shown them: masked, and each with where it comes from.

use saltern_common::{Map, Value, python};
use serde::{Deserialize, Serialize};

use crate::{Files, Origin, secrets};

#[derive(Debug, Serialize, Deserialize)]
pub struct AnnotatedSettings {
    pub settings: serde_json::Value,
    /// One for each value, down to lists and scalars.
    pub sources: Vec<Provenance>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Provenance {
    pub path: String,
    #[serde(flatten)]
    pub place: Assignment,
    /// The earlier places that set it, or whose whole key it replaced.
    pub overrode: Vec<Assignment>,
    /// The earlier places whose lists were joined with this one.
    pub joined: Vec<Assignment>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Assignment {
    pub value: serde_json::Value,
    /// `None` for a default.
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

fn trace(files: &Files, path: &mut Vec<String>, settings: &Map, sources: &mut Vec<Provenance>) {
    for (key, value) in settings.iter() {
        path.push(python::str(key));
        let mut earlier = files.origins(path);
        let winner = earlier.pop();
        let inner = value.as_map().filter(|inner| !inner.is_empty());
        // A map gets an entry of its own only if some of an earlier one is lost in it.
        if let Some(inner) = inner {
            earlier.retain(|origin| {
                origin
                    .value
                    .as_map()
                    .is_none_or(|old| old.keys().any(|key| !inner.contains_key(key)))
            });
        }
        if inner.is_none() || !earlier.is_empty() {
            let is_joined = |origin: &Origin<'_>| match (origin.value, value) {
                (Value::List(old), Value::List(all)) => {
                    winner.as_ref().is_some_and(|last| last.value != value)
                        && old.iter().all(|item| all.contains(item))
                }
                _ => false,
            };
            let (joined, overrode): (Vec<_>, Vec<_>) = earlier.into_iter().partition(is_joined);
            let places = |origins: Vec<Origin<'_>>| {
                origins.iter().map(|origin| place(path, origin.value, Some(origin))).collect()
            };
            let shown_path: Vec<_> =
                path.iter().map(|key| python::str(&secrets::mask_url(&key.into()))).collect();
            sources.push(Provenance {
                path: shown_path.join("."),
                place: place(path, value, winner.as_ref()),
                overrode: places(overrode),
                joined: places(joined),
            });
        }
        inner.into_iter().for_each(|inner| trace(files, path, inner, sources));
        path.pop();
    }
}

fn place(path: &[String], value: &Value, origin: Option<&Origin<'_>>) -> Assignment {
    let (file, line) = origin
        .map_or((None, None), |origin| (Some(origin.file.to_string_lossy().into()), origin.line));
    Assignment { value: secrets::mask(path, value).to_json(), file, line }
}
