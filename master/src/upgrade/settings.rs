//! Compiles the settings that a hand-over carries.

use anyhow::Result;
use saltern_common::msgpack;
use saltern_config::{Files, Loaded};

use crate::format::v1::Settings;

/// Compiles the generation that was in force.
pub(crate) fn in_force(settings: &Settings) -> Result<Loaded> {
    let files = Files { settings: msgpack::decode_map(&settings.pinned)?, ..Files::default() };
    compile(settings, files)
}

/// Compiles `files` with the `sdb://` values that are in use, so that no Python is needed.
pub(crate) fn compile(settings: &Settings, files: Files) -> Result<Loaded> {
    let looked_up = msgpack::decode_map(&settings.looked_up)?;
    Ok(Loaded::compile(Files { looked_up, ..files })?)
}

pub(super) fn read_files(settings: &Settings) -> Result<Files> {
    let overrides = msgpack::decode_map(&settings.overrides)?;
    Ok(Files::read(&settings.config_dir).with_overrides(&overrides))
}
