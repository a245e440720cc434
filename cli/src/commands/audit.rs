//! `saltern audit`.

use std::path::Path;

use anyhow::Result;
use saltern_client::control::{Control, NoMaster};
use saltern_config::{Files, SalvagedPaths};
use saltern_protocol::{AuditEntries, AuditEntry, AuditFilter, Command};
use saltern_store::AuditLog;
use serde_json::Value as Json;

use crate::arguments::AuditArgs;
use crate::output::{BAD, DIM, NAME, Output, one_line, paint, plain};

pub(super) fn run(dir: &Path, args: AuditArgs, output: &Output) -> Result<bool> {
    let AuditArgs { period, user, action, refused, limit } = args;
    let filter =
        AuditFilter { since: period.since, until: period.until, user, action, refused, limit };
    let log = match Control::connect(dir) {
        // The log is needed most when something has happened to the master.
        Err(error) if error.is::<NoMaster>() => {
            let cachedir = SalvagedPaths::guess(&Files::read(dir)).cachedir;
            AuditEntries::newest(AuditLog::new(&cachedir).read(&filter)?, &filter)
        }
        control => control?.ask(&Command::Audit { filter })?,
    };
    if log.more {
        output.note(paint(DIM, "Older entries match too; --limit or --until shows them."));
    }
    if log.entries.is_empty() {
        output.line("No entry matches.");
    }
    for entry in &log.entries {
        output.line(describe(entry));
    }
    if !log.unasked.is_empty() {
        let names = log.unasked.join(", ");
        output.note_warning(format!("{names} could not be asked, so some entries may be missing"));
    }
    output.document(&log);
    Ok(true)
}

fn describe(entry: &AuditEntry) -> String {
    let mut words =
        vec![format!("{:.0}", entry.time), paint(NAME, &entry.user), plain(&entry.action)];
    match entry.details["result"].as_str() {
        None | Some("done") => {}
        Some(result @ ("refused" | "rejected" | "failed")) => words.push(paint(BAD, result)),
        Some(result) => words.push(plain(result)),
    }
    let details = entry.details.as_object().into_iter().flatten();
    for (name, value) in details.filter(|(name, value)| *name != "result" && is_said(value)) {
        words.push(format!("{}{}", paint(DIM, format!("{name}=")), one_line(value)));
    }
    words.extend(entry.master.as_ref().map(|master| paint(DIM, format!("on {master}"))));
    words.join("  ")
}

fn is_said(value: &Json) -> bool {
    match value {
        Json::Null | Json::Bool(false) => false,
        Json::Array(items) => !items.is_empty(),
        Json::Object(entries) => !entries.is_empty(),
        _ => true,
    }
}
