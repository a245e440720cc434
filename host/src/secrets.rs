//! `sdb://` values, which only Salt can look up.

use std::path::Path;
use std::time::Duration;

use saltern_common::ipc::Call;
use saltern_common::{Map, Value, map, python};
use saltern_config::{Files, Loaded, Report, Support, sdb, support};

use crate::Host;

const DEADLINE: Duration = Duration::from_secs(60);

/// Compiles the settings as [`Loaded::compile`] does, after Salt has looked up their `sdb://`
/// values.
pub fn compile(mut files: Files, config_dir: &Path) -> Result<Loaded, Report> {
    if files.errors.is_empty() {
        look_up(&mut files, config_dir)?;
    }
    Loaded::compile(files)
}

/// Adds the value of each reference that is not yet known to `files.looked_up`.
fn look_up(files: &mut Files, config_dir: &Path) -> Result<(), Report> {
    let unknown = files.unknown_references();
    let (Some((first_setting, _)), Some(python)) = (unknown.first(), files.python()) else {
        return Ok(());
    };
    let problem = |setting: &String, cause: String| {
        let message = format!("`{setting}`: cannot look up its `sdb://` value: {cause}");
        files.problem(std::slice::from_ref(setting), message)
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
        if fault.is_truthy() && !is_only_for_plugins(&files.settings, setting, reference) {
            return Err(problem(setting, python::str(fault)).into());
        }
    }

    for reference in references() {
        let value = match found.field("values").field(reference) {
            // A reference that is not found stays as it was written.
            Value::Nil => reference.into(),
            value => value.clone(),
        };
        files.looked_up.set(reference, value);
    }
    Ok(())
}

/// Returns the function that looks up `reference`, if its profile is among the settings.
pub(crate) fn driver(settings: &Map, reference: &str) -> Option<String> {
    let (profile, _) = reference.strip_prefix("sdb://")?.split_once('/')?;
    Some(format!("{}.get", settings.field(profile).field("driver").as_str()?))
}

/// Whether only plug-ins read this value. Such a value may be missing for a while, because the host
/// serves no call until it has all its values. The master, in contrast, would serve with a wrong
/// value.
fn is_only_for_plugins(settings: &Map, setting: &str, reference: &String) -> bool {
    match setting {
        "ext_pillar" => {
            let entries = settings.field(setting).as_list().unwrap_or_default();
            entries.iter().all(|entry| !sdb::references(entry.field("git")).contains(reference))
        }
        "event_return_blacklist" | "event_return_whitelist" => false,
        _ => support(setting) != Support::Native,
    }
}
