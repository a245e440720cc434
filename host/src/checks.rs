//! Finds out which of the plug-ins that the settings name can be loaded.

use std::path::PathBuf;
use std::time::Duration;

use saltern_common::ipc::Call;
use saltern_common::{Value, lock, map, python};
use saltern_config::{Loaded, Problem, Report, sdb};

use crate::{Host, secrets};

const DEADLINE: Duration = Duration::from_secs(60);

/// The result of trying to load each plug-in that the settings name.
#[derive(Clone, Debug, Default)]
pub struct PluginCheck {
    pub faults: Vec<Fault>,
    /// Where a sync puts the site's own plug-ins.
    pub extension_modules: Option<PathBuf>,
}

/// A plug-in that does not load.
#[derive(Clone, Debug)]
pub struct Fault {
    /// The setting that names the plug-in.
    pub setting: String,
    pub function: String,
    pub cause: String,
}

/// A plug-in function that the settings need.
struct RequiredPlugin {
    setting: String,
    /// The kind of Salt loader that has the function.
    kind: &'static str,
    function: String,
}

impl Fault {
    pub fn is_same_plugin(&self, other: &Self) -> bool {
        self.setting == other.setting && self.function == other.function
    }

    /// Returns this fault as a problem at the file and line of its setting.
    pub fn problem(&self, loaded: &Loaded) -> Problem {
        let Self { setting, function, cause } = self;
        loaded.files.problem(
            std::slice::from_ref(setting),
            format!("`{setting}`: cannot load `{function}`: {cause}"),
        )
    }
}

impl Host {
    /// Whether the settings call for a host. If they do not, the host starts when a file first
    /// needs it.
    pub fn is_needed(loaded: &Loaded) -> bool {
        !loaded.config.plugins.needed_by.is_empty() || !required_plugins(loaded).is_empty()
    }

    /// Starts the process, and fails unless each plug-in that the settings name loads.
    pub fn warm(&self, loaded: &Loaded) -> Result<(), Report> {
        let faults = self.check_plugins(loaded)?.faults;
        let errors: Vec<_> = faults.iter().map(|fault| fault.problem(loaded)).collect();
        if errors.is_empty() { Ok(()) } else { Err(Report { errors, warnings: Vec::new() }) }
    }

    /// Starts the process, and tries each plug-in that the settings name. This fails only if Salt
    /// itself cannot run.
    pub fn check_plugins(&self, loaded: &Loaded) -> Result<PluginCheck, Problem> {
        let required = required_plugins(loaded);
        let salt_fails = |error: anyhow::Error| {
            let message = format!("{error:#}; `saltern.python` must be a Python that has Salt");
            loaded.files.problem(&["saltern".into(), "python".into()], message)
        };

        // Each plug-in that has been tried has an entry, with the cause if it does not load.
        let mut outcomes: Vec<Option<String>> = Vec::new();
        let directory = loop {
            let untried = required.iter().skip(outcomes.len());
            let pairs = untried.map(|plugin| Value::from_iter([plugin.kind, &plugin.function]));
            let call = Call::new("load_plugins", &map! { "wanted" => pairs.collect::<Value>() });
            let mut open = self.open(&call).map_err(salt_fails)?;
            let keep = |outcome: Value| outcomes.push(outcome.as_str().map(Into::into));
            match open.follow(DEADLINE, keep) {
                Ok(directory) => break directory,
                // This plug-in ended the process, so the others are tried in a new one.
                Err(error) if outcomes.len() < required.len() => {
                    outcomes.push(Some(format!("{error:#}")));
                }
                Err(error) => return Err(salt_fails(error)),
            }
        };

        let faults = required.into_iter().zip(outcomes).filter_map(|(plugin, outcome)| {
            Some(Fault { setting: plugin.setting, function: plugin.function, cause: outcome? })
        });
        let check = PluginCheck {
            faults: faults.collect(),
            extension_modules: directory.as_str().map(Into::into),
        };
        *lock(&self.last_check) = Some(check.clone());
        Ok(check)
    }

    /// Returns the result of the latest [`check_plugins`](Self::check_plugins).
    pub fn last_check(&self) -> Option<PluginCheck> {
        lock(&self.last_check).clone()
    }
}

/// Returns the plug-ins that the settings name, and the drivers of the `sdb://` values that were
/// not found.
fn required_plugins(loaded: &Loaded) -> Vec<RequiredPlugin> {
    let named = loaded.config.plugins.named.iter().map(|plugin| RequiredPlugin {
        setting: plugin.setting.into(),
        kind: plugin.kind,
        function: plugin.function.clone(),
    });
    let mut required: Vec<_> = named.collect();

    for (setting, value) in loaded.resolved.iter() {
        let references = sdb::references(value);
        let mut drivers: Vec<_> = (references.iter())
            .filter_map(|reference| secrets::driver(&loaded.resolved, reference))
            .collect();
        drivers.sort();
        drivers.dedup();
        for function in drivers {
            required.push(RequiredPlugin { setting: python::str(setting), kind: "sdb", function });
        }
    }
    required
}
