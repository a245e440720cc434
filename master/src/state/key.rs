//! The name of a record.

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    /// The records of one family can be deleted together.
    pub(crate) family: String,
    pub(crate) name: String,
}

impl Key {
    pub(crate) fn new(family: impl ToString, name: impl ToString) -> Self {
        Self { family: family.to_string(), name: name.to_string() }
    }
}
