//! `sdb://` values. Salt looks them up at each reload, so that a new secret counts as a change.
//! They are never shown.

use saltern_common::{Map, Value, python};

use crate::Files;

impl Files {
    /// Returns the references that are not in [`Files::looked_up`], as pairs of setting and
    /// reference.
    pub fn unknown_references(&self) -> Vec<(String, String)> {
        let all = self.settings.iter().flat_map(|(key, value)| {
            references(value).into_iter().map(|reference| (python::str(key), reference))
        });
        all.filter(|(_, reference)| !self.looked_up.contains_key(reference.as_str())).collect()
    }
}

/// Returns every `sdb://` reference in `value`, at any depth.
pub fn references(value: &Value) -> Vec<String> {
    match value {
        Value::Text(text) if text.starts_with("sdb://") => vec![text.clone()],
        Value::List(items) => items.iter().flat_map(references).collect(),
        Value::Map(map) => map.values().flat_map(references).collect(),
        _ => Vec::new(),
    }
}

/// Returns `settings` with each reference that has been looked up replaced by its value.
pub(crate) fn substitute(settings: &Map, looked_up: &Map) -> Map {
    let mut settings = settings.clone();
    if !looked_up.is_empty() {
        for value in settings.values_mut() {
            replace(value, looked_up);
        }
    }
    settings
}

fn replace(value: &mut Value, looked_up: &Map) {
    match value {
        Value::List(items) => {
            for item in items {
                replace(item, looked_up);
            }
        }
        Value::Map(map) => {
            for inner in map.values_mut() {
                replace(inner, looked_up);
            }
        }
        _ => {
            if let Some(found) = looked_up.get(&*value) {
                *value = found.clone();
            }
        }
    }
}
