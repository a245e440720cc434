//! Minion ids that are safe to use as file names.

use std::fmt;
use std::sync::Arc;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Value;

/// This leaves room in a 255-byte file name for the `.p` that the cache appends.
const MAX_LEN: usize = 253;

/// A minion's id, known to name one visible file directly inside a directory. Clones share
/// their text.
#[derive(
    Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema,
)]
pub struct MinionId(Arc<str>);

#[derive(Debug, thiserror::Error)]
#[error(
    "a minion id has 1 to {MAX_LEN} bytes, no leading dot, and no slash, backslash \
     or control character"
)]
pub struct InvalidId;

impl MinionId {
    pub fn parse(text: &str) -> Result<Self, InvalidId> {
        let forbidden = |c: char| c == '/' || c == '\\' || c.is_control();
        let valid = (1..=MAX_LEN).contains(&text.len())
            && !text.starts_with('.')
            && !text.contains(forbidden);
        valid.then(|| Self(text.into())).ok_or(InvalidId)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl fmt::Display for MinionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl From<&MinionId> for Value {
    fn from(id: &MinionId) -> Self {
        id.as_str().into()
    }
}
