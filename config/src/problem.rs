//! Errors and warnings about the configuration.

use std::fmt;
use std::path::Path;

use saltern_common::text::printable;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// An error or a warning, and where to mend it.
///
/// Its serialized form is frozen, as part of the control protocol and of the hand-over.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Problem {
    pub file: Option<String>,
    pub line: Option<usize>,
    pub message: String,
}

impl Problem {
    pub fn new(message: impl Into<String>) -> Self {
        Self { file: None, line: None, message: message.into() }
    }

    pub fn at(file: &Path, line: Option<usize>, message: impl Into<String>) -> Self {
        Self { file: Some(file.to_string_lossy().into()), line, message: message.into() }
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{}:{line}: ", printable(file))?,
            (Some(file), None) => write!(f, "{}: ", printable(file))?,
            (None, _) => {}
        }
        f.write_str(&printable(&self.message))
    }
}

impl std::error::Error for Problem {}

/// The problems that were found in a configuration. Any error refuses it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub errors: Vec<Problem>,
    pub warnings: Vec<Problem>,
}

impl From<Problem> for Report {
    fn from(error: Problem) -> Self {
        Self { errors: vec![error], warnings: Vec::new() }
    }
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&self.errors.iter().map(Problem::to_string).collect::<Vec<_>>().join("\n"))
    }
}

impl std::error::Error for Report {}
