//! Finds a master's user and directories even when its configuration is broken.

use std::fs::File;
use std::path::{Path, PathBuf};

use saltern_common::{Map, Value};

use crate::{Files, read_plainly, resolve, yaml};

const KEYS: [&str; 5] = ["user", "root_dir", "pki_dir", "cachedir", "sock_dir"];
const MAX_BYTES: u64 = 1 << 20;

/// The settings that a command needs to find a running master and its stored state.
pub struct SalvagedPaths {
    pub user: Option<String>,
    pub pki_dir: PathBuf,
    pub cachedir: PathBuf,
    pub sock_dir: PathBuf,
}

impl SalvagedPaths {
    /// Takes the settings from the files that could be parsed, and from single lines of the others.
    pub fn guess(files: &Files) -> Self {
        let broken = files.errors.iter().filter_map(|error| error.file.as_deref()).map(Path::new);
        let mut known: Map = broken.filter(|path| path.is_file()).flat_map(salvage).collect();
        known.extend(files.settings.pick(&KEYS));
        let settings = resolve::complete(&resolve::pin(&known).unwrap_or(known));
        let path = |key| settings.text(key).unwrap_or_default().into();
        Self {
            user: settings.text("user").map(Into::into),
            pki_dir: path("pki_dir"),
            cachedir: path("cachedir"),
            sock_dir: path("sock_dir"),
        }
    }
}

/// Parses each line that sets one of [`KEYS`] by itself, so that an error elsewhere does no harm.
fn salvage(path: &Path) -> Map {
    let bytes =
        File::open(path).and_then(|file| read_plainly(path, &file, MAX_BYTES)).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);

    let mut found = Map::new();
    for line in text.trim_start_matches('\u{feff}').lines() {
        if KEYS.iter().any(|key| line.starts_with(key))
            && let Ok(Value::Map(setting)) = yaml::parse(line)
        {
            found.extend(setting);
        }
    }
    found.pick(&KEYS)
}
