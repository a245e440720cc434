//! Looks through the pillar and reaction files for what will need Python.

use std::path::PathBuf;

use saltern_config::{Config, NO_PYTHON, Problem};
use saltern_render::first_use_of_python;

use crate::{files, reactions};

const MAX_FILE: u64 = 1 << 20;

pub fn files_that_need_python(config: &Config) -> Vec<Problem> {
    let found = |reference: &str| reactions::files_of(config, reference).unwrap_or_default();
    let reactions =
        reactions::with_map(config, |map| Vec::from_iter(map.all_files().flat_map(found)));
    let reactions = reactions.unwrap_or_default().into_iter().map(|found| found.path);
    let pillars = files::of_pillar(config)
        .into_iter()
        .filter(|path| path.extension().is_some_and(|suffix| suffix == "sls"));
    let mut problems: Vec<_> = (reactions.filter_map(|path| examine(path, first_foreign_reaction)))
        .chain(pillars.filter_map(|path| examine(path, |_| None)))
        .collect();
    problems.sort_by(|a, b| a.file.cmp(&b.file));
    problems.dedup();
    problems
}

fn examine(path: PathBuf, also: fn(&str) -> Option<(usize, String)>) -> Option<Problem> {
    path.metadata().ok().filter(|file| file.is_file() && file.len() < MAX_FILE)?;
    let content = String::from_utf8_lossy(&std::fs::read(&path).ok()?).into_owned();
    let (line, what) = first_use_of_python(&content).or_else(|| also(&content))?;
    Some(Problem::at(&path, Some(line), format!("{what} {NO_PYTHON}")))
}

fn first_foreign_reaction(content: &str) -> Option<(usize, String)> {
    content.lines().zip(1..).find_map(|(line, number)| {
        let (client, function) = line.trim().split_once(':')?.0.split_once('.')?;
        let is_foreign = matches!(client, "runner" | "caller")
            || (client == "wheel" && !crate::wheel::is_native(function));
        is_foreign.then(|| (number, format!("`{client}.{function}`")))
    })
}
