//! Looks through the pillar and reaction files for what will need Python.

use std::path::Path;

use saltern_config::{Config, NO_PYTHON, Problem};
use saltern_render::{first_use_of_python, first_use_of_python_in_reaction};

use crate::{files, reactions};

const MAX_FILE: u64 = 1 << 20;

/// Returns the first line that needs Python in each pillar and reaction file.
pub fn files_that_need_python(config: &Config) -> Vec<Problem> {
    let mut problems = Vec::new();
    for path in reactions::all_paths(config) {
        let Some(content) = read_small_file(&path) else { continue };
        let first_use =
            first_use_of_python_in_reaction(&content).or_else(|| first_python_reaction(&content));
        problems.extend(first_use.map(|first_use| problem(&path, first_use)));
    }
    for path in files::pillar_sls_files(config) {
        let Some(content) = read_small_file(&path) else { continue };
        problems.extend(first_use_of_python(&content).map(|first_use| problem(&path, first_use)));
    }
    problems.sort_by(|a, b| a.file.cmp(&b.file));
    problems.dedup();
    problems
}

fn read_small_file(path: &Path) -> Option<String> {
    path.metadata().ok().filter(|file| file.is_file() && file.len() < MAX_FILE)?;
    Some(String::from_utf8_lossy(&std::fs::read(path).ok()?).into_owned())
}

fn problem(path: &Path, (line, what): (usize, String)) -> Problem {
    Problem::at(path, Some(line), format!("{what} {NO_PYTHON}"))
}

fn first_python_reaction(content: &str) -> Option<(usize, String)> {
    content.lines().zip(1..).find_map(|(line, number)| {
        let (client, function) = line.trim().split_once(':')?.0.split_once('.')?;
        let needs_python = matches!(client, "runner" | "caller")
            || (client == "wheel" && !crate::reactions::is_native_wheel(function));
        needs_python.then(|| (number, format!("`{client}.{function}`")))
    })
}
