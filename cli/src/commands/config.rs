//! `saltern config show` and `saltern config history`. A rollback is a kind of reload.

use std::path::Path;

use anyhow::Result;
use saltern_client::control::Control;
use saltern_config::{AnnotatedSettings, Assignment, Files, Report};
use saltern_protocol::{Command, Generations};

use super::{reload, status};
use crate::arguments::ConfigShowArgs;
use crate::output::{DIM, NAME, Output, one_line, paint};

pub(super) fn show(dir: &Path, args: &ConfigShowArgs, output: &Output) -> Result<bool> {
    let answer: serde_json::Value = if args.files {
        serde_json::to_value(read_files(dir)?)?
    } else {
        Control::connect(dir)?.ask(&Command::ConfigShow { all: args.all })?
    };
    output.document(&answer);

    let settings: AnnotatedSettings = serde_json::from_value(answer)?;
    for source in settings.sources {
        let value = one_line(&source.place.value);
        let origin = paint(DIM, format!("# {}", location(&source.place)));
        output.line(format!("{}: {value}  {origin}", paint(NAME, &source.path)));
        print_related("overrides", &source.overrode, output);
        print_related("joined with", &source.joined, output);
    }
    Ok(true)
}

fn read_files(dir: &Path) -> Result<AnnotatedSettings, Report> {
    let files = Files::read(dir);
    if !files.errors.is_empty() {
        return Err(Report { errors: files.errors, warnings: files.warnings });
    }
    Ok(AnnotatedSettings::of(&files, &files.settings))
}

/// Prints the other places where the same setting is assigned.
fn print_related(relation: &str, assignments: &[Assignment], output: &Output) {
    for assignment in assignments {
        let value = one_line(&assignment.value);
        output.line(paint(DIM, format!("    {relation} {value} at {}", location(assignment))));
    }
}

fn location(assignment: &Assignment) -> String {
    match (&assignment.file, assignment.line) {
        (Some(file), Some(line)) => format!("{file}:{line}"),
        (Some(file), None) => file.clone(),
        (None, _) => "default".into(),
    }
}

pub(super) fn history(dir: &Path, output: &Output) -> Result<bool> {
    let history: Generations = Control::connect(dir)?.ask(&Command::ConfigHistory {})?;
    for entry in &history.generations {
        let cause = status::describe_cause(entry.time, &entry.trigger, entry.user.as_deref());
        output.line(format!("{} {cause}", paint(NAME, format!("generation {}", entry.generation))));
        for change in &entry.changes {
            output.line(reload::describe_change(change));
        }
    }
    output.document(&history);
    Ok(true)
}
