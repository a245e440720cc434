//! Takes the files through every step that makes a valid configuration of them.

use std::path::Path;

use saltern_common::{Map, msgpack};

use crate::diff::{self, Change};
use crate::parsing::Invalid;
use crate::{Config, Files, Problem, Report, replaced_modules, resolve, review, sdb, secrets};

/// A valid configuration, in each of the forms that something needs.
#[derive(Debug)]
pub struct Loaded {
    pub files: Files,
    /// The settings as one file that means the same from any directory.
    pub pinned: Map,
    /// The settings with defaults and final paths. Reloads compare these, and workers are sent
    /// them.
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

        let refuse = |mut report: Report, wrong_values: Vec<Invalid>| {
            for invalid in wrong_values {
                report.errors.push(files.problem(&invalid.path, invalid.to_string()));
            }
            Err(report)
        };
        let pinned = match resolve::pin(&files.settings) {
            Ok(pinned) => pinned,
            Err(invalid) => return refuse(report, vec![invalid]),
        };
        let resolved = resolve::complete(&sdb::substitute(&pinned, &files.looked_up));
        let config = match Config::compile(&resolved) {
            Ok(config) => config,
            Err(wrong_values) => return refuse(report, wrong_values),
        };

        review::review_compiled(&files, &config, &mut report);
        report.warnings.extend(replaced_modules::warnings(&files, &config));
        report.errors.extend(too_large_for_workers(&resolved));
        if !report.errors.is_empty() {
            return Err(report);
        }
        Ok(Self { files, pinned, resolved, config, warnings: report.warnings })
    }

    /// Returns what differs from `old`. A setting that has an `sdb://` value is masked whole.
    pub fn changes_since(&self, old: &Self) -> Vec<Change> {
        let mut changes = diff::changes(&old.resolved, &self.resolved);
        for change in &mut changes {
            if [old, self].iter().any(|side| side.has_reference(&change.setting)) {
                change.old = secrets::MASK.into();
                change.new = secrets::MASK.into();
            }
        }
        changes
    }

    /// Returns the resolved settings, but with `sdb://` references in place of their values.
    pub fn resolved_for_show(&self) -> Map {
        let written =
            self.pinned.clone().into_iter().filter(|(_, value)| !sdb::references(value).is_empty());
        self.resolved.clone().into_iter().chain(written).collect()
    }

    /// Returns the resolved settings, and `config_dir`, in which Salt looks for GPG keys.
    pub fn resolved_in(&self, config_dir: &Path) -> Map {
        let mut settings = self.resolved.clone();
        if !settings.contains_key("config_dir") {
            settings.set("config_dir", &*config_dir.to_string_lossy());
        }
        settings
    }

    fn has_reference(&self, setting: &str) -> bool {
        !sdb::references(self.pinned.field(setting)).is_empty()
    }
}

/// Workers read the settings under the limits of any other message.
fn too_large_for_workers(resolved: &Map) -> Option<Problem> {
    let error = msgpack::measure(&msgpack::encode_map(resolved)).err()?;
    Some(Problem::new(format!(
        "the settings are too large for the workers ({error}); \
         use fewer aliases, or move data to pillar"
    )))
}

impl Config {
    /// Rebuilds the `Config` of a [`Loaded`] from its `resolved` settings.
    pub fn from_resolved(resolved: &Map) -> Result<Self, Invalid> {
        Self::compile(resolved).map_err(|mut invalid| invalid.swap_remove(0))
    }
}
