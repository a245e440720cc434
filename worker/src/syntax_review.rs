//! What `saltern check` says about pillar and reaction files that cannot be parsed.

use std::fs;
use std::path::Path;

use saltern_common::text;
use saltern_config::{Loaded, Problem, Report, yaml};
use saltern_render::{Syntax, jinja_syntax_error};

use crate::{files, reactions};

const MAX_FILE: u64 = 1 << 20;

/// Returns a warning for the first mistake in each file.
pub fn review_syntax(loaded: &Loaded) -> Report {
    let config = &loaded.config;
    let mut warnings = Vec::new();
    for path in reactions::all_paths(config) {
        warnings.extend(review_reaction(loaded, &path));
    }
    for path in files::pillar_sls_files(config) {
        warnings.extend(review_pillar(loaded, &path));
    }
    Report { errors: Vec::new(), warnings }
}

/// Returns `None` for a file that is large, or is not text that can be read.
pub(crate) fn read_source(loaded: &Loaded, path: &Path) -> Option<(Syntax, String)> {
    path.metadata().ok().filter(|file| file.is_file() && file.len() < MAX_FILE)?;
    let source = text::decode_file(&fs::read(path).ok()?).ok()?;
    Some((Syntax::of(&loaded.config, &loaded.resolved, &source), source))
}

fn review_reaction(loaded: &Loaded, path: &Path) -> Option<Problem> {
    const REMEDY: &str = "correct it, or none of this file's reactions will run";
    match read_source(loaded, path)? {
        (Syntax::Yaml, source) => review_yaml(path, &source, REMEDY),
        (Syntax::Jinja, source) => {
            let (line, cause) = jinja_syntax_error(&source)?;
            let remedy = if loaded.config.saltern.python.is_some() {
                "Salt's Python will be given the file, and reads a little more; \
                if this is a mistake, correct it, or none of this file's reactions will run"
            } else {
                REMEDY
            };
            let message = format!("saltern cannot parse this Jinja: {cause}; {remedy}");
            Some(Problem::at(path, line, message))
        }
        (Syntax::Other, _) => None,
    }
}

fn review_pillar(loaded: &Loaded, path: &Path) -> Option<Problem> {
    let (Syntax::Yaml, source) = read_source(loaded, path)? else { return None };
    review_yaml(path, &source, "correct it, or each pillar that uses this file will fail")
}

fn review_yaml(path: &Path, source: &str, remedy: &str) -> Option<Problem> {
    let error = yaml::parse(source).err().filter(|error| !error.unsupported)?;
    Some(Problem::at(path, Some(error.line), format!("{error} ({remedy})")))
}
