use std::path::Path;

use anyhow::Result;
use saltern_config::{Files, Place, Report, Shown};
use saltern_master::control::protocol::{Command, Generations};

use super::{reload, status};
use crate::client::control::Control;
use crate::output::{ASIDE, NAME, Output, brief, paint};

pub(super) fn show(dir: &Path, from_files: bool, all: bool, output: &Output) -> Result<bool> {
    let answer: serde_json::Value = if from_files {
        let files = Files::read(dir);
        if !files.errors.is_empty() {
            return Err(Report { errors: files.errors, warnings: files.warnings }.into());
        }
        serde_json::to_value(Shown::of(&files, &files.settings))?
    } else {
        Control::connect(dir)?.ask(&Command::ConfigShow { all })?
    };
    output.document(&answer);
    let location = |place: &Place| match (&place.file, place.line) {
        (Some(file), Some(line)) => format!("{file}:{line}"),
        (file, _) => file.clone().unwrap_or_else(|| "default".into()),
    };
    for source in serde_json::from_value::<Shown>(answer)?.sources {
        let origin = paint(ASIDE, format!("# {}", location(&source.place)));
        output.line(format!(
            "{}: {}  {origin}",
            paint(NAME, &source.path),
            brief(&source.place.value)
        ));
        for (relation, places) in [("overrides", &source.overrode), ("joined with", &source.joined)]
        {
            places.iter().for_each(|place| {
                output.line(paint(
                    ASIDE,
                    format!("    {relation} {} at {}", brief(&place.value), location(place)),
                ))
            });
        }
    }
    Ok(true)
}

pub(super) fn history(dir: &Path, output: &Output) -> Result<bool> {
    let history: Generations = Control::connect(dir)?.ask(&Command::ConfigHistory {})?;
    for entry in &history.generations {
        let cause = status::cause(entry.time, &entry.trigger, entry.user.as_deref());
        output.line(format!("{} {cause}", paint(NAME, format!("generation {}", entry.generation))));
        entry.changes.iter().for_each(|change| output.line(reload::describe(change)));
    }
    output.document(&history);
    Ok(true)
}
