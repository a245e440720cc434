//! The values of settings, such as access lists, services and git remotes, and their diff.

#![no_main]

use std::path::Path;
use std::sync::LazyLock;

use saltern_common::Map;
use saltern_config::{Config, Loaded, diff, yaml};

static DEFAULTS: LazyLock<Map> =
    LazyLock::new(|| Loaded::read(Path::new("fuzz/site")).unwrap().resolved);

libfuzzer_sys::fuzz_target!(|text: &str| {
    let Some(written) = yaml::parse(text).ok().and_then(|value| value.into_map()) else { return };
    let mut settings = DEFAULTS.clone();
    settings.extend(written);
    let _ = Config::from_resolved(&settings);
    diff::changes(&DEFAULTS, &settings);
});
