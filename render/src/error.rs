use std::fmt;

/// Why a file did not render. The cause never quotes a value, which might be secret.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub struct Error {
    pub file: Option<String>,
    pub line: Option<usize>,
    pub cause: String,
    /// Salt might render this, and we cannot say to what. Otherwise Salt fails here too.
    pub outside: bool,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;

impl Error {
    pub(crate) fn new(cause: impl Into<String>) -> Self {
        Self { file: None, line: None, cause: cause.into(), outside: false }
    }

    pub(crate) fn outside(what: impl fmt::Display) -> Self {
        Self { outside: true, ..Self::new(format!("saltern cannot render {what}")) }
    }

    /// Keeps the place that is known already, which is the more exact one.
    pub(crate) fn at(mut self, file: &str, line: Option<usize>) -> Self {
        if self.file.is_none() {
            (self.file, self.line) = (Some(file.into()), line);
        }
        self
    }
}

pub(crate) fn outside<T>(what: impl fmt::Display) -> Result<T> {
    Err(Error::outside(what))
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
