//! `saltern check`.

use std::path::Path;

use saltern_common::python;
use saltern_config::{Files, Loaded, NO_PYTHON, Problem, Report, Support, support_of};
use saltern_host::Host;
use serde::Serialize;
use serde_json::json;

use crate::output::{BAD, GOOD, NAME, Output, paint, plain};

const HEADINGS: [(Support, &str); 5] = [
    (Support::Native, "Served natively"),
    (Support::Python, "Served through Python"),
    (Support::Stock, "Read only by stock commands"),
    (Support::Unsupported, "Unsupported"),
    (Support::FreeForm, "Left to plug-ins and templates"),
];

/// The checks that run once the settings are valid. Each must be harmless beside a running master.
///
/// They report an error for anything that would stop a start, or would keep the master from doing
/// what the files say.
const INSPECTIONS: &[fn(&Loaded) -> Report] = &[
    // A master would start without these files, but could not roll out their services.
    |loaded| Report { errors: saltern_worker::missing_service_files(loaded), warnings: Vec::new() },
    saltern_config::acl::inspect,
    saltern_config::git::inspect,
    saltern_host::git_copies::inspect,
    saltern_worker::review_reactions,
    saltern_worker::review_rollouts,
    saltern_worker::review_syntax,
    saltern_worker::review_top_files,
];

/// A top-level key of the configuration, with the place where it is set.
#[derive(Serialize)]
struct KeySupport {
    key: String,
    support: Support,
    file: Option<String>,
    line: Option<usize>,
}

pub(super) fn run(dir: &Path, output: &Output) -> bool {
    let files = Files::read(dir);
    let file_count = files.sources.len();
    let keys = classify_keys(&files);
    let Report { errors, warnings } = match saltern_host::compile(files, dir) {
        Ok(loaded) => inspect(loaded, dir),
        Err(rejection) => rejection,
    };

    print_keys(&keys, output);
    output.problems(&errors, &warnings);
    let is_ok = errors.is_empty();
    let verdict = if is_ok { paint(GOOD, "ok") } else { paint(BAD, "not ok") };
    output.line(format!(
        "{verdict} (files read: {file_count}, errors: {}, warnings: {})",
        errors.len(),
        warnings.len()
    ));
    output.document(&json!({ "ok": is_ok, "errors": errors, "warnings": warnings, "keys": keys }));
    is_ok
}

fn classify_keys(files: &Files) -> Vec<KeySupport> {
    let mut keys = Vec::new();
    for key in files.settings.keys().map(python::str) {
        // A problem with an empty message serves to find the key's file and line.
        let place = files.problem(std::slice::from_ref(&key), "");
        let support = support_of(files, &key);
        keys.push(KeySupport { key, support, file: place.file, line: place.line });
    }
    keys
}

fn print_keys(keys: &[KeySupport], output: &Output) {
    for (support, heading) in HEADINGS {
        let listed = keys.iter().filter(|key| key.support == support);
        let names: Vec<_> = listed.map(|key| key.key.as_str()).collect();
        if !names.is_empty() {
            output.line(format!("{}: {}", paint(NAME, heading), plain(names.join(", "))));
        }
    }
}

/// Looks for the faults that valid settings can still have on this machine.
fn inspect(mut loaded: Loaded, dir: &Path) -> Report {
    // This switches the process to the master's user, so it comes before every other check.
    let start = saltern_master::preflight::rehearse_start(&mut loaded, dir);
    let mut errors = python_errors(&loaded, dir);
    let mut reports = vec![start];
    for inspection in INSPECTIONS {
        reports.push(inspection(&loaded));
    }

    // A master would run without Python, but not as the files say, so here that is an error.
    let mut warnings = Vec::new();
    for warning in loaded.warnings {
        if warning.message.ends_with(NO_PYTHON) {
            errors.push(warning);
        } else {
            warnings.push(warning);
        }
    }

    for report in reports {
        errors.extend(report.errors);
        warnings.extend(report.warnings);
    }
    warnings.retain(|warning| !errors.contains(warning));
    Report { errors, warnings }
}

/// Starts the plug-in host if anything needs it. Without a host, each file that needs one is an
/// error.
fn python_errors(loaded: &Loaded, dir: &Path) -> Vec<Problem> {
    let files_needing_python = saltern_worker::files_that_need_python(&loaded.config);
    let Some(host) = Host::of(loaded, dir, &std::env::temp_dir()) else {
        return files_needing_python;
    };
    if files_needing_python.is_empty() && !Host::is_needed(loaded) {
        return Vec::new();
    }
    match host.warm(loaded) {
        Ok(_) => Vec::new(),
        Err(report) => report.errors,
    }
}
