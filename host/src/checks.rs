//! Finds out which of the plug-ins that the settings name can be loaded.

use std::path::PathBuf;
use std::time::Duration;

use saltern_common::ipc::Call;
use saltern_common::{Value, lock, map, python};
use saltern_config::{Loaded, Problem, Report, sdb};

use crate::{Host, secrets};

pub(crate) const DEADLINE: Duration = Duration::from_secs(60);

/// What came of loading the plug-ins.
#[derive(Clone, Debug, Default)]
pub struct Survey {
    pub faults: Vec<Fault>,
    /// Where a sync puts the site's own plug-ins.
    pub extension_modules: Option<PathBuf>,
}

/// A plug-in that does not load.
#[derive(Clone, Debug)]
pub struct Fault {
    pub setting: String,
    pub function: String,
    pub cause: String,
}

struct Wanted {
    setting: String,
    /// Which of Salt's loaders has it.
    kind: &'static str,
    function: String,
}

impl Fault {
    pub fn is_same_plugin(&self, other: &Self) -> bool {
        self.setting == other.setting && self.function == other.function
    }

    pub fn problem(&self, loaded: &Loaded) -> Problem {
        let Self { setting, function, cause } = self;
        loaded.files.problem(
            std::slice::from_ref(setting),
            format!("`{setting}`: cannot load `{function}`: {cause}"),
        )
    }
}

impl Host {
    /// Whether the settings call for a host. If not, it starts when a file first needs it.
    pub fn is_needed(loaded: &Loaded) -> bool {
        !loaded.config.plugins.needed_by.is_empty() || !wanted(loaded).is_empty()
    }

    /// Starts the process, and fails unless each plug-in that the settings name loads.
    pub fn warm(&self, loaded: &Loaded) -> Result<(), Report> {
        let faults = self.survey(loaded)?.faults;
        let errors: Vec<_> = faults.iter().map(|fault| fault.problem(loaded)).collect();
        if errors.is_empty() { Ok(()) } else { Err(Report { errors, warnings: Vec::new() }) }
    }

    /// Starts the process, and tries each plug-in that the settings name. Fails only if Salt itself does.
    pub fn survey(&self, loaded: &Loaded) -> Result<Survey, Problem> {
        let wanted = wanted(loaded);
        let salt_fails = |error: anyhow::Error| {
            let message = format!("{error:#}; `saltern.python` must be a Python that has Salt");
            loaded.files.problem(&["saltern".into(), "python".into()], message)
        };
        // For each plug-in so far, why it does not load.
        let mut verdicts: Vec<Option<String>> = Vec::new();
        let directory = loop {
            let untried = wanted.iter().skip(verdicts.len());
            let pairs = untried.map(|plugin| Value::from_iter([plugin.kind, &plugin.function]));
            let call = Call::new("load_plugins", &map! { "wanted" => pairs.collect::<Value>() });
            let mut open = self.open(&call).map_err(salt_fails)?;
            let keep = |verdict: Value| verdicts.push(verdict.as_str().map(Into::into));
            match open.follow(DEADLINE, keep) {
                Ok(directory) => break directory,
                // This plug-in ended the process, so the others are tried in a new one.
                Err(error) if verdicts.len() < wanted.len() => {
                    verdicts.push(Some(format!("{error:#}")))
                }
                Err(error) => return Err(salt_fails(error)),
            }
        };
        let faults = wanted.into_iter().zip(verdicts).filter_map(|(plugin, verdict)| {
            Some(Fault { setting: plugin.setting, function: plugin.function, cause: verdict? })
        });
        let survey = Survey {
            faults: faults.collect(),
            extension_modules: directory.as_str().map(Into::into),
        };
        *lock(&self.last_survey) = Some(survey.clone());
        Ok(survey)
    }

    pub fn last_survey(&self) -> Option<Survey> {
        lock(&self.last_survey).clone()
    }
}

/// The plug-ins that the settings name, and the drivers of the `sdb://` values that were not found.
fn wanted(loaded: &Loaded) -> Vec<Wanted> {
    let named = loaded.config.plugins.named.iter().map(|plugin| Wanted {
        setting: plugin.setting.into(),
        kind: plugin.kind,
        function: plugin.function.clone(),
    });
    let mut wanted: Vec<_> = named.collect();
    for (setting, value) in loaded.resolved.iter() {
        let references = sdb::references(value);
        let mut drivers: Vec<_> = (references.iter())
            .filter_map(|reference| secrets::driver(&loaded.resolved, reference))
            .collect();
        drivers.sort();
        drivers.dedup();
        for function in drivers {
            wanted.push(Wanted { setting: python::str(setting), kind: "sdb", function });
        }
    }
    wanted
}
