//! Finds the Salt that is installed on this machine, without running it: that would take a second.

use std::io::Read;
use std::path::{Path, PathBuf};
use std::{env, fs};

use saltern_common::{Series, Value};

use crate::{Files, expand_glob};

impl Files {
    /// Returns `saltern.python`, or if that is unset the Python that is detected.
    pub fn python(&self) -> Option<PathBuf> {
        match self.settings.field("saltern").field("python") {
            Value::Nil => python(),
            chosen => chosen.as_str().map(Into::into),
        }
    }
}

/// Returns the Python that runs the `salt` on PATH.
pub(crate) fn python() -> Option<PathBuf> {
    let salt = salt_command()?;
    let mut start = Vec::new();
    fs::File::open(&salt).ok()?.take(256).read_to_end(&mut start).ok()?;
    let start = String::from_utf8_lossy(&start);
    let shebang = start
        .strip_prefix("#!")
        .and_then(|line| line.split_whitespace().next())
        .filter(|program| program.contains("python"));
    // Salt's own packages start it through a shell script.
    let beside = ["bin/python3", "python3"].map(|name| salt.with_file_name(name));
    shebang.map(PathBuf::from).into_iter().chain(beside).find(|python| python.is_file())
}

/// Reads the series from the package metadata beside Salt's Python, or else beside its command.
pub(crate) fn series(python: Option<&str>) -> Option<Series> {
    let programs = python.map(PathBuf::from).into_iter().chain(salt_command());
    let prefixes = programs.flat_map(|program| {
        program.ancestors().skip(1).take(2).map(Path::to_owned).collect::<Vec<_>>()
    });
    let mut metadata = prefixes.flat_map(|prefix| {
        expand_glob(&prefix, "lib/python3*/*-packages/salt-3*-info").unwrap_or_default()
    });
    let name = metadata.next()?.file_name()?.to_str()?.to_owned();
    let number: u16 = name.strip_prefix("salt-")?.get(..4)?.parse().ok()?;
    Some(if number <= 3006 { Series::V3006 } else { Series::V3008 })
}

fn salt_command() -> Option<PathBuf> {
    env::split_paths(&env::var_os("PATH")?).find_map(|dir| fs::canonicalize(dir.join("salt")).ok())
}
