use std::path::Path;

use saltern_common::python;
use saltern_config::{Files, Loaded, NO_PYTHON, Report, Support, support_of};
use saltern_host::Host;
use serde_json::json;

use crate::output::{BAD, GOOD, NAME, Output, paint};

const HEADINGS: [(Support, &str); 5] = [
    (Support::Native, "Served natively"),
    (Support::Python, "Served through Python"),
    (Support::Stock, "Read only by stock commands"),
    (Support::Unsupported, "Unsupported"),
    (Support::FreeForm, "Left to plug-ins and templates"),
];

/// What is looked at once the settings are valid. Each must be harmless beside a running master.
///
/// An error is what would stop a start, or keep the master from doing what the files say.
const INSPECTIONS: &[fn(&Loaded) -> Report] = &[
    // A master would start without these files.
    |loaded| Report { errors: saltern_worker::missing_service_files(loaded), warnings: Vec::new() },
    saltern_config::acl::inspect,
    saltern_config::git::inspect,
    saltern_host::git_copies::inspect,
    saltern_worker::review_reactions,
    saltern_worker::review_rollouts,
    saltern_worker::review_syntax,
    saltern_worker::review_top_files,
];

pub(super) fn run(dir: &Path, output: &Output) -> bool {
    let files = Files::read(dir);
    let keys: Vec<_> = files.settings.keys().map(python::str).collect();
    let supports: Vec<_> = keys.iter().map(|key| support_of(&files, key)).collect();
    let describe = |key: &String| {
        let place = files.problem(std::slice::from_ref(key), "");
        json!({ "key": key, "support": support_of(&files, key), "file": place.file, "line": place.line })
    };
    let (described, file_count): (Vec<_>, _) =
        (keys.iter().map(describe).collect(), files.sources.len());
    let report = saltern_host::compile(files, dir)
        .map_or_else(|rejection| rejection, |loaded| look_further(loaded, dir));

    for (kind, heading) in HEADINGS {
        let names: Vec<_> = keys
            .iter()
            .zip(&supports)
            .filter(|(_, support)| **support == kind)
            .map(|(key, _)| key.as_str())
            .collect();
        if !names.is_empty() {
            output.line(format!(
                "{}: {}",
                paint(NAME, heading),
                paint(anstyle::Style::new(), names.join(", "))
            ));
        }
    }
    output.problems(&report.errors, &report.warnings);
    let is_ok = report.errors.is_empty();
    let verdict = if is_ok { paint(GOOD, "ok") } else { paint(BAD, "not ok") };
    output.line(format!(
        "{verdict} (files read: {file_count}, errors: {}, warnings: {})",
        report.errors.len(),
        report.warnings.len()
    ));
    output.document(&json!({ "ok": is_ok, "errors": report.errors, "warnings": report.warnings, "keys": described }));
    is_ok
}

fn look_further(mut loaded: Loaded, dir: &Path) -> Report {
    // From here on, this process is the master's user.
    let start = saltern_master::preflight::rehearse_start(&mut loaded, dir);
    let need_python = saltern_worker::files_that_need_python(&loaded.config);
    let mut errors = match Host::of(&loaded, dir, &std::env::temp_dir()) {
        None => need_python,
        Some(_) if need_python.is_empty() && !Host::is_needed(&loaded) => Vec::new(),
        Some(host) => host.warm(&loaded).err().unwrap_or_default().errors,
    };
    let findings: Vec<_> = INSPECTIONS.iter().map(|inspect| inspect(&loaded)).collect();
    // A master would run without these, but not as the files say.
    let (lacking, mut warnings): (Vec<_>, _) =
        loaded.warnings.into_iter().partition(|warning| warning.message.ends_with(NO_PYTHON));
    errors.extend(lacking);
    for found in [start].into_iter().chain(findings) {
        errors.extend(found.errors);
        warnings.extend(found.warnings);
    }
    warnings.retain(|warning| !errors.contains(warning));
    Report { errors, warnings }
}
