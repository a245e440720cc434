//! The map from event tags to reaction files.

use saltern_common::{Value, glob};

use crate::settings::{Invalid, Setting, entries};

#[derive(Debug)]
pub struct ReactorMap(Vec<(String, Vec<String>)>);

impl ReactorMap {
    /// Each is a path, a glob of paths, or a `salt://` URL.
    pub fn files_for<'a>(&'a self, tag: &'a str) -> impl Iterator<Item = &'a str> {
        self.0
            .iter()
            .filter(move |(pattern, _)| glob::matches(pattern, tag))
            .flat_map(|(_, files)| files)
            .map(String::as_str)
    }

    pub fn all_files(&self) -> impl Iterator<Item = &str> {
        self.0.iter().flat_map(|(_, files)| files).map(String::as_str)
    }
}

impl Setting for ReactorMap {
    fn kind() -> String {
        "a list of tag globs, each with a list of reaction files".into()
    }

    /// A tag may stand in the list twice, so this is not read as one map.
    fn parse(value: &Value) -> Result<Self, Invalid> {
        let rules = if value.is_nil() {
            &[]
        } else {
            value.as_list().ok_or_else(|| Self::mismatch(value))?
        };
        let rules = rules
            .iter()
            .map(|rule| entries(rule, |tag, files| Ok((tag.to_owned(), Vec::parse(files)?))));
        Ok(Self(rules.collect::<Result<Vec<_>, _>>()?.concat()))
    }
}
