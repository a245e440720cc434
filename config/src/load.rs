use std::path::{Path, PathBuf};

use saltern_common::Map;
use serde::{Deserialize, Serialize};

use crate::settings::Invalid;
use crate::{Config, Files, Problem, resolve, review};

/// Why a configuration was refused.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub errors: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

/// A valid configuration, in each of the forms that something needs.
#[derive(Debug)]
pub struct Loaded {
    pub files: Files,
    /// The settings as one file that means the same from any directory.
    pub pinned: Map,
    /// With defaults and final paths: what is compared, and what workers are sent.
    pub resolved: Map,
    pub config: Config,
    pub warnings: Vec<Problem>,
}

impl Loaded {
    pub fn read(dir: &Path) -> Result<Self, Report> {
        Self::compile(Files::read(dir))
    }

    pub fn compile(files: Files) -> Result<Self, Report> {
        let mut report = Report { errors: files.errors.clone(), warnings: files.warnings.clone() };
        if !report.errors.is_empty() {
            return Err(report);
        }
        review::review(&files, &mut report);
        let compiled =
            resolve::pin(&files.settings).map_err(|invalid| vec![invalid]).and_then(|pinned| {
                let resolved = resolve::complete(&pinned);
                Ok((Config::compile(&resolved)?, pinned, resolved))
            });
        match compiled {
            Ok((config, pinned, resolved)) if report.errors.is_empty() => {
                Ok(Self { files, pinned, resolved, config, warnings: report.warnings })
            }
            Ok(_) => Err(report),
            Err(invalid) => {
                report.errors.extend(
                    invalid.iter().map(|invalid| files.problem(&invalid.path, invalid.to_string())),
                );
                Err(report)
            }
        }
    }
}

impl Config {
    /// Where a master on these files keeps its state, as far as broken files can tell: by what could
    /// be read of them, and then by the lines of those that could not.
    pub fn likely_cachedirs(files: &Files) -> Vec<PathBuf> {
        let readable = files.settings.pick(&["root_dir", "cachedir"]);
        let mut salvaged = readable.clone();
        for file in files
            .errors
            .iter()
            .filter_map(|error| error.file.as_ref())
            .filter(|file| Path::new(file).is_file())
        {
            let text = std::fs::read(file).unwrap_or_default();
            let text = String::from_utf8_lossy(&text);
            let lines = text
                .trim_start_matches('\u{feff}')
                .lines()
                .filter(|line| line.starts_with("root_dir") || line.starts_with("cachedir"));
            salvaged.extend(
                lines.filter_map(|line| crate::yaml::parse(line).ok()?.into_map()).flatten(),
            );
        }
        let cachedir = |settings: &Map| {
            Some(resolve::complete(&resolve::pin(settings).ok()?).text("cachedir")?.into())
        };
        [readable, salvaged].iter().filter_map(cachedir).collect()
    }

    /// Rebuilds the `Config` of a [`Loaded`] from its `resolved` settings.
    pub fn from_resolved(resolved: &Map) -> Result<Self, Invalid> {
        Self::compile(resolved).map_err(|mut invalid| invalid.swap_remove(0))
    }
}

impl From<Problem> for Report {
    fn from(error: Problem) -> Self {
        Self { errors: vec![error], warnings: Vec::new() }
    }
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.errors.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for Report {}
