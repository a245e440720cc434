//! Render errors. Each says whether Salt would fail too.

use std::fmt;

/// Why a file did not render. The cause never quotes a value, which might be secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Error {
    pub file: Option<String>,
    pub line: Option<usize>,
    pub cause: String,
    /// Whether the file is outside the subset that saltern renders, so that Salt might render it.
    /// If this is false, Salt fails here too.
    pub outside: bool,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    /// Makes an error for something that fails in Salt too.
    pub(crate) fn new(cause: impl Into<String>) -> Self {
        Self { file: None, line: None, cause: cause.into(), outside: false }
    }

    /// Makes an error for something that only Salt can render.
    pub(crate) fn unsupported(what: impl fmt::Display) -> Self {
        Self { outside: true, ..Self::new(format!("saltern cannot render {what}")) }
    }

    /// Adds the file and the line, unless the error has a place already, which is more exact.
    pub(crate) fn at(mut self, file: &str, line: Option<usize>) -> Self {
        if self.file.is_none() {
            self.file = Some(file.into());
            self.line = line;
        }
        self
    }

    /// Leaves the file to Salt, for a failure that Salt might not have.
    pub(crate) fn into_unsupported(self) -> Self {
        Self { outside: true, ..self }
    }
}

pub(crate) fn unsupported<T>(what: impl fmt::Display) -> Result<T> {
    Err(Error::unsupported(what))
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (&self.file, self.line) {
            (Some(file), Some(line)) => write!(f, "{file}:{line}: {}", self.cause),
            (Some(file), None) => write!(f, "{file}: {}", self.cause),
            (None, _) => f.write_str(&self.cause),
        }
    }
}
