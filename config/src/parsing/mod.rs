//! The types that a setting can have, and how each is read from a value.

mod general;
mod particular;

use std::fmt;

use saltern_common::Value;

pub use general::{Bounded, Port, Seconds};
pub(crate) use general::{Fields, entries, fields, require};
pub use particular::{
    Backend, Hours, Interface, JinjaOptions, LogFormat, LogLevel, LogTarget, MergeStrategy, Roots,
};

/// A type that a setting can have.
pub trait Setting: Sized {
    /// Describes the values of this type, in words that complete "must be ...".
    fn kind() -> String;

    fn parse(value: &Value) -> Result<Self, Invalid>;

    /// Returns the error for a value of the wrong type.
    fn mismatch(found: &Value) -> Invalid {
        Invalid::new(format!("must be {}, but here it is {}", Self::kind(), found.kind()))
    }

    /// Returns the error for a value of the right type that is not allowed.
    fn out_of_range() -> Invalid {
        Invalid::new(format!("must be {}", Self::kind()))
    }
}

/// A wrong value, and the keys that lead to it.
#[derive(Debug, thiserror::Error)]
pub struct Invalid {
    pub path: Vec<String>,
    cause: String,
}

impl Invalid {
    pub fn new(cause: impl Into<String>) -> Self {
        Self { path: Vec::new(), cause: cause.into() }
    }

    pub(crate) fn cause(&self) -> &str {
        &self.cause
    }

    /// Puts `key` in front of the path, as the error passes up through a map.
    pub fn inside(mut self, key: impl Into<String>) -> Self {
        self.path.insert(0, key.into());
        self
    }
}

impl fmt::Display for Invalid {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "`{}`: {}", self.path.join("."), self.cause)
    }
}
