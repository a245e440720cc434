//! Where a master keeps its things, as far as even broken files can tell.

use std::fs::File;
use std::path::{Path, PathBuf};

use saltern_common::Map;

use crate::{Files, read_plainly, resolve, yaml};

const KEYS: [&str; 4] = ["user", "root_dir", "cachedir", "sock_dir"];
const MAX_BYTES: u64 = 1 << 20;

pub struct SalvagedPaths {
    pub user: Option<String>,
    pub cachedir: PathBuf,
    pub sock_dir: PathBuf,
}

impl SalvagedPaths {
    /// Goes by the files that could be read, and by single lines of those that could not.
    pub fn guess(files: &Files) -> Self {
        let broken = files.errors.iter().filter_map(|error| error.file.as_deref()).map(Path::new);
        let mut known: Map = broken.filter(|path| path.is_file()).flat_map(salvage).collect();
        known.extend(files.settings.pick(&KEYS));
        let settings = resolve::complete(&resolve::pin(&known).unwrap_or(known));
        let path = |key| settings.text(key).unwrap_or_default().into();
        Self {
            user: settings.text("user").map(Into::into),
            cachedir: path("cachedir"),
            sock_dir: path("sock_dir"),
        }
    }
}

fn salvage(path: &Path) -> Map {
    let bytes =
        File::open(path).and_then(|file| read_plainly(path, &file, MAX_BYTES)).unwrap_or_default();
    let text = String::from_utf8_lossy(&bytes);
    let lines = text
        .trim_start_matches('\u{feff}')
        .lines()
        .filter(|line| KEYS.iter().any(|key| line.starts_with(key)));
    lines
        .filter_map(|line| yaml::parse(line).ok()?.into_map())
        .flatten()
        .collect::<Map>()
        .pick(&KEYS)
}
