//! The master's own files: JSON with a version, written whole.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use saltern_store::disk::{self, At, Draft, PRIVATE_FILE};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::disk_threads::DiskThreads;

pub(crate) struct StateFile {
    path: PathBuf,
    version: u64,
    /// So that an older state never lands on a newer one.
    turn: DiskThreads,
}

#[derive(Serialize)]
struct Versioned<T> {
    version: u64,
    #[serde(flatten)]
    state: T,
}

impl StateFile {
    pub(crate) fn new(path: PathBuf, version: u64) -> Self {
        Self { path, version, turn: DiskThreads::new(1) }
    }

    /// A damaged file is set aside, and the log says so, with the `consequence`.
    pub(crate) fn load<T: DeserializeOwned>(&self, consequence: &str) -> Result<Option<T>> {
        let (path, aside) = (&self.path, self.path.with_extension("damaged"));
        let Some(bytes) = disk::read(path)? else { return Ok(None) };
        let json: serde_json::Value = serde_json::from_slice(&bytes).unwrap_or_default();
        if let Some(version) = json["version"].as_u64().filter(|version| *version > self.version) {
            bail!(
                "{} has format version {version}, from a newer saltern; run that, or remove the file",
                path.display()
            );
        }
        if let Ok(state) = serde_json::from_value(json) {
            return Ok(Some(state));
        }
        fs::rename(path, &aside).at(path)?;
        log::error!(
            "{} is damaged, and was set aside as {}; {consequence}",
            path.display(),
            aside.display()
        );
        Ok(None)
    }

    pub(crate) fn save_now(&self, state: &impl Serialize) -> Result<()> {
        write(&self.path, self.version, state)
    }

    /// Returns once the state of this moment, or a later one, would survive a power loss.
    pub(crate) async fn save<T: Serialize + Send + 'static>(
        &self,
        state: impl FnOnce() -> T,
    ) -> Result<()> {
        let turn = self.turn.reserve().await?;
        let (path, version, state) = (self.path.clone(), self.version, state());
        turn.run(move || write(&path, version, &state)).await?
    }
}

fn write(path: &Path, version: u64, state: &impl Serialize) -> Result<()> {
    Ok(Draft::new(path, &serde_json::to_vec(&Versioned { version, state })?, PRIVATE_FILE)?
        .durable()?
        .replace()?)
}

/// The damaged files in `dir`, until someone removes them.
pub(crate) fn set_aside(dir: &Path) -> Vec<PathBuf> {
    disk::list(dir)
        .unwrap_or_default()
        .iter()
        .filter(|name| name.ends_with(".damaged"))
        .map(|name| dir.join(name))
        .collect()
}
