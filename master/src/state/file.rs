//! A record on the disk: one JSON object with a version, which is replaced whole.

use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Result, bail};
use saltern_store::disk::{self, At, Draft, PRIVATE_FILE};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::RecordKind;

pub(super) const DAMAGED: &str = "damaged";

#[derive(Serialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    value: T,
}

pub(super) fn read<T: DeserializeOwned>(path: &Path, kind: RecordKind) -> Result<Option<T>> {
    let Some(bytes) = disk::read(path)? else { return Ok(None) };
    let json: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
    if let Some(version) = json["version"].as_u64()
        && version > kind.version
    {
        bail!(
            "{} has format version {version}, from a newer saltern; run that, or remove the file",
            path.display()
        );
    }
    if let Ok(value) = serde_json::from_value(json) {
        return Ok(Some(value));
    }

    let aside = path.with_extension(DAMAGED);
    fs::rename(path, &aside).at(path)?;
    log::error!(
        "{} is damaged, and was set aside as {}; {}",
        path.display(),
        aside.display(),
        kind.if_lost
    );
    Ok(None)
}

pub(super) fn write(path: &Path, version: u64, value: &impl Serialize) -> disk::Result<()> {
    let bytes = serde_json::to_vec(&Versioned { version, value }).map_err(io::Error::from);
    Draft::new(path, &bytes.at(path)?, PRIVATE_FILE)?.durable()?.replace()
}

pub(super) fn set_aside(dir: &Path) -> Vec<PathBuf> {
    let names = disk::list(dir).unwrap_or_default();
    let paths = names.iter().map(|name| dir.join(name));
    paths.filter(|path| path.extension().is_some_and(|extension| extension == DAMAGED)).collect()
}
