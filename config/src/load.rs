use std::path::Path;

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
                report.warnings.extend(review::review_compiled(&files, &config));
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
