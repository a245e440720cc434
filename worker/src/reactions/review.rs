//! What `saltern check` says about the reactor's files.

use std::collections::BTreeSet;

use saltern_config::reactor::ReactorMap;
use saltern_config::{Loaded, Problem, Report};
use saltern_render::refusable_prints;

use super::{files_of, with_map};
use crate::files;

/// Returns an error if the reactor's map cannot be read. Otherwise it returns a warning for each
/// reaction file that is missing, and for each line that some event would have refused.
pub fn review_reactions(loaded: &Loaded) -> Report {
    let config = &loaded.config;
    let about_map = |message: String| match config.reactor.file() {
        Some(path) => Problem::at(path, None, message),
        None => loaded.files.problem(&["reactor".into()], message),
    };
    let review = |map: &ReactorMap| {
        // The configuration has its own warnings about a map that is part of it.
        let ignored = map.warnings().filter(|_| config.reactor.file().is_some());
        let mut warnings: Vec<_> = ignored.map(about_map).collect();
        let mut seen = BTreeSet::new();
        for reference in map.all_files().collect::<BTreeSet<_>>() {
            match files_of(config, reference) {
                Ok(found) if found.is_empty() => warnings.push(about_map(format!(
                    "there is no reaction file `{reference}`, so its events get no reaction"
                ))),
                Ok(found) => {
                    let new = found.iter().filter(|file| seen.insert(file.path.clone()));
                    warnings.extend(new.flat_map(review_file));
                }
                Err(error) => warnings.push(about_map(format!(
                    "cannot look for the reaction file `{reference}`: {error:#}"
                ))),
            }
        }
        warnings
    };
    match with_map(config, review) {
        Ok(warnings) => Report { errors: Vec::new(), warnings },
        Err(problem) => problem.into(),
    }
}

fn review_file(file: &files::FoundFile) -> Vec<Problem> {
    match files::read_template(file) {
        Ok(content) => refusable_prints(&String::from_utf8_lossy(&content))
            .into_iter()
            .map(|(line, advice)| Problem::at(&file.path, Some(line), advice))
            .collect(),
        Err(error) => {
            vec![Problem::at(&file.path, None, format!("cannot read this reaction file: {error}"))]
        }
    }
}
