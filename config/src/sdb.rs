//! `sdb://` values in the settings that saltern reads itself. Salt looks them up; they stay secret.

use saltern_common::{Map, Value, python};

use crate::{Files, settings};

impl Files {
    /// Those that are not in [`Files::looked_up`], each with its setting.
    pub fn unknown_references(&self) -> Vec<(String, String)> {
        let own = self.settings.iter().filter(|(key, _)| is_own(key));
        let all = own.flat_map(|(key, value)| {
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
        settings
            .iter_mut()
            .filter(|(key, _)| is_own(key))
            .for_each(|(_, value)| replace(value, looked_up));
    }
    settings
}

fn is_own(key: &Value) -> bool {
    key.as_str().and_then(settings::declaration).is_some()
}
