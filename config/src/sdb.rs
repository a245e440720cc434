//! `sdb://` values. Salt looks them up at each reload, so that a new secret is a change; they stay secret.

use saltern_common::{Map, Value, python};

use crate::Files;

impl Files {
    /// Those that are not in [`Files::looked_up`], each with its setting.
    pub fn unknown_references(&self) -> Vec<(String, String)> {
        let all = self.settings.iter().flat_map(|(key, value)| {
            references(value).into_iter().map(|reference| (python::str(key), reference))
        });
        all.filter(|(_, reference)| !self.looked_up.contains_key(reference.as_str())).collect()
    }
}

pub fn references(value: &Value) -> Vec<String> {
    match value {
        Value::Text(text) if text.starts_with("sdb://") => vec![text.clone()],
        Value::List(items) => items.iter().flat_map(references).collect(),
        Value::Map(map) => map.values().flat_map(references).collect(),
        _ => Vec::new(),
    }
}

pub(crate) fn substitute(settings: &Map, looked_up: &Map) -> Map {
    fn replace(value: &mut Value, looked_up: &Map) {
        match value {
            Value::List(items) => items.iter_mut().for_each(|item| replace(item, looked_up)),
            Value::Map(map) => map.values_mut().for_each(|inner| replace(inner, looked_up)),
            _ => looked_up.get(&*value).into_iter().for_each(|found| *value = found.clone()),
        }
    }
    let mut settings = settings.clone();
    if !looked_up.is_empty() {
        settings.values_mut().for_each(|value| replace(value, looked_up));
    }
    settings
}
