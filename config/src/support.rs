//! Says of each top-level key who serves it: saltern, Salt's Python, or nobody.

use std::collections::HashMap;
use std::sync::LazyLock;

use saltern_common::{Value, python};
use serde::Serialize;

use crate::plugins::{NATIVE_EXT_PILLARS, gpg_paths};
use crate::{Files, settings, yaml};

/// Who serves a setting.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Support {
    /// Served natively.
    Native,
    /// Served by Salt's own code, in the plug-in host.
    Python,
    /// Read only by stock commands, or by minions.
    Stock,
    /// Served by nobody.
    Unsupported,
    /// Not one of Salt's keys. Plug-ins read keys of their own, so that is no error.
    FreeForm,
}

/// A key of Salt's that is not in the table of settings.
pub(crate) struct ForeignKey {
    support: Support,
    /// Whether it is an error to use the key while it is unsupported, rather than a warning.
    pub(crate) is_error: bool,
    /// The values that ask for nothing beyond what saltern does anyway.
    harmless: Vec<Value>,
    /// What the operator is told will happen because the key is unsupported.
    pub(crate) consequence: String,
}

pub(crate) static FOREIGN: LazyLock<HashMap<String, ForeignKey>> = LazyLock::new(|| {
    let groups =
        yaml::parse(include_str!("foreign_keys.yaml")).expect("the list of Salt's keys is YAML");
    let mut keys = HashMap::new();
    for group in groups.as_list().unwrap_or_default() {
        for key in group.field("keys").as_str().unwrap_or_default().split_whitespace() {
            keys.insert(key.into(), ForeignKey::new(group, &[]));
        }
        let Some(conditional) = group.field("unless").as_map() else { continue };
        for (key, harmless) in conditional.iter() {
            let harmless = harmless.as_list().unwrap_or_default();
            keys.insert(python::str(key), ForeignKey::new(group, harmless));
        }
    }
    keys
});

impl ForeignKey {
    /// Describes a key of `group`, which is one item of `foreign_keys.yaml`.
    fn new(group: &Value, harmless: &[Value]) -> Self {
        let support = match group.field("support").as_str() {
            Some("python") => Support::Python,
            Some("stock") => Support::Stock,
            _ => Support::Unsupported,
        };
        Self {
            support,
            is_error: group.field("error").is_truthy(),
            harmless: harmless.to_vec(),
            consequence: python::str(group.field("consequence")),
        }
    }

    /// Returns whether `value` asks for something that nobody will do.
    pub(crate) fn is_unsupported(&self, value: &Value) -> bool {
        self.support == Support::Unsupported && !self.is_harmless(value)
    }

    fn is_harmless(&self, value: &Value) -> bool {
        if self.harmless.is_empty() {
            !value.is_truthy()
        } else {
            self.harmless.iter().any(|harmless| python::equal(harmless, value))
        }
    }
}

/// Returns who serves `key`, going by its name alone.
pub fn support(key: &str) -> Support {
    if settings::declaration(key).is_some() || matches!(key, "include" | "default_include") {
        return Support::Native;
    }
    FOREIGN.get(key).map_or(Support::FreeForm, |foreign| foreign.support)
}

/// Returns who serves `key` as `files` set it. Only `ext_pillar` and `decrypt_pillar` depend on
/// their values.
pub fn support_of(files: &Files, key: &str) -> Support {
    let needs_python = match key {
        "ext_pillar" => {
            let entries = files.settings.field(key).as_list().unwrap_or_default();
            let mut sources = entries.iter().filter_map(Value::as_map).flat_map(|map| map.keys());
            sources.any(|source| !NATIVE_EXT_PILLARS.contains(&python::str(source).as_str()))
        }
        "decrypt_pillar" => {
            let mut settings = settings::defaults();
            settings.extend(files.settings.clone());
            gpg_paths(&settings).is_none()
        }
        _ => false,
    };
    if needs_python { Support::Python } else { support(key) }
}
