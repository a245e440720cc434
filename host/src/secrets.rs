//! `sdb://` values, which only Salt can look up.

use std::path::Path;

use saltern_common::ipc::Call;
use saltern_common::{Map, Value, map, python};
use saltern_config::{Files, Loaded, Report, Support, sdb, support};

use crate::Host;
use crate::checks::DEADLINE;

/// As [`Loaded::compile`], but first has Salt look up the `sdb://` values.
pub fn compile(mut files: Files, config_dir: &Path) -> Result<Loaded, Report> {
    let unknown = files.unknown_references();
    if let Some(((first_setting, _), python)) =
        unknown.first().zip(files.python()).filter(|_| files.errors.is_empty())
    {
        let problem = |setting: &String, cause: String| {
            files.problem(
                std::slice::from_ref(setting),
                format!("`{setting}`: cannot look up its `sdb://` value: {cause}"),
            )
        };
        let mut settings = files.settings.clone();
        settings.take("include");
        let references = || unknown.iter().map(|(_, reference)| reference);
        let drivers = references().map(|reference| driver(&settings, reference));
        let arguments = map! {
            "references" => references().collect::<Value>(),
            "drivers" => drivers.collect::<Value>(),
        };
        let found = Host::new(python, settings, config_dir, &std::env::temp_dir())
            .call(&Call::new("look_up", &arguments), DEADLINE)
            .map_err(|error| problem(first_setting, format!("{error:#}")))?;
        for (setting, reference) in &unknown {
            let fault = found.field("faults").field(reference);
            if fault.is_truthy() && !can_wait(&files.settings, setting, reference) {
                return Err(problem(setting, python::str(fault)).into());
            }
        }
        for reference in references() {
            // One that is not found stays as it was written.
            let value =
                Some(found.field("values").field(reference)).filter(|value| !value.is_nil());
            files.looked_up.set(reference, value.cloned().unwrap_or_else(|| reference.into()));
        }
    }
    Loaded::compile(files)
}

/// The function that looks up `reference`, if its profile is among the settings.
pub(crate) fn driver(settings: &Map, reference: &str) -> Option<String> {
    let (profile, _) = reference.strip_prefix("sdb://")?.split_once('/')?;
    Some(format!("{}.get", settings.field(profile).field("driver").as_str()?))
}

/// Whether only plug-ins read the value. The host serves no call until it has them all, but the master
/// itself would have to serve on a wrong one.
fn can_wait(settings: &Map, setting: &str, reference: &String) -> bool {
    match setting {
        "ext_pillar" => {
            let entries = settings.field(setting).as_list().unwrap_or_default();
            entries.iter().all(|entry| !sdb::references(entry.field("git")).contains(reference))
        }
        "event_return_blacklist" | "event_return_whitelist" => false,
        _ => support(setting) != Support::Native,
    }
}
