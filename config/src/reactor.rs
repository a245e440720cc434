//! The map from event tags to reaction files.

use std::fs;
use std::path::{Path, PathBuf};

use saltern_common::{Value, glob, map, python, text};

use crate::parsing::{Invalid, Setting, entries};
use crate::{Problem, yaml};

const MAX_FILE: u64 = 1 << 20;

/// The `reactor` setting: rules, or the path of a file that holds them.
#[derive(Debug, Default)]
pub struct ReactorMap {
    /// Each glob of tags, with its reaction files.
    rules: Vec<(String, Vec<String>)>,
    /// The tags of each item that has several. Salt passes over such an item.
    ignored: Vec<Vec<String>>,
    file: Option<PathBuf>,
}

impl ReactorMap {
    /// Returns the reaction files for `tag`. Each is a path, a glob of paths, or a `salt://` URL.
    pub fn files_for<'a>(&'a self, tag: &'a str) -> impl Iterator<Item = &'a str> {
        self.rules
            .iter()
            .filter(move |(pattern, _)| glob::matches(pattern, tag))
            .flat_map(|(_, files)| files)
            .map(String::as_str)
    }

    pub fn all_files(&self) -> impl Iterator<Item = &str> {
        self.rules.iter().flat_map(|(_, files)| files).map(String::as_str)
    }

    /// Returns the rules as they would be written.
    pub fn to_value(&self) -> Value {
        let rule = |(tag, files): &(String, Vec<String>)| map! { tag => Value::from_iter(files) };
        self.rules.iter().map(rule).collect()
    }

    /// Returns the file that holds the rules, if the setting names one. As in Salt, an edit of that
    /// file needs no reload.
    pub fn file(&self) -> Option<&Path> {
        self.file.as_deref()
    }

    /// Reads the rules that are in a [`file`](Self::file) at this moment.
    pub fn read(path: &Path) -> Result<Self, Problem> {
        let unreadable = |cause: String| {
            Problem::at(path, None, format!("cannot read the reactor's map: {cause}"))
        };
        let file = fs::metadata(path).map_err(|error| unreadable(error.to_string()))?;
        if !file.is_file() || file.len() > MAX_FILE {
            return Err(unreadable(format!("it is not a file of up to {} MiB", MAX_FILE >> 20)));
        }

        let bytes = fs::read(path).map_err(|error| unreadable(error.to_string()))?;
        let text = text::decode_file(&bytes)
            .map_err(|error| Problem::at(path, Some(error.line), error.to_string()))?;
        let written = yaml::parse(&text)
            .map_err(|error| Problem::at(path, Some(error.line), error.message))?;

        if !matches!(written, Value::Nil | Value::List(_)) {
            let message = format!(
                "the file holds {}, not a list; begin each tag with `- `, and leave out `reactor:`",
                written.kind()
            );
            return Err(Problem::at(path, None, message));
        }
        Self::parse(&written).map_err(|invalid| Problem::at(path, None, invalid.to_string()))
    }

    fn add_item(&mut self, item: &Value) -> Result<(), Invalid> {
        if let Some(tags) = item.as_map().filter(|tags| tags.len() > 1) {
            self.ignored.push(tags.keys().map(python::str).collect());
            return Ok(());
        }
        let rules = entries(item, |tag, files| Ok((tag.to_owned(), Vec::parse(files)?)))?;
        self.rules.extend(rules);
        Ok(())
    }

    /// Returns a sentence about each item that has no effect.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        self.ignored.iter().map(|tags| {
            format!(
                "one item of the reactor's list has the tags `{}`, so none of them has a \
                 reaction, as in Salt; begin each with `- `",
                tags.join("`, `")
            )
        })
    }
}

impl Setting for ReactorMap {
    fn kind() -> String {
        "a list of tag globs, each with a list of reaction files, or the path of a file that \
         holds one"
            .into()
    }

    /// A tag may stand in the list twice, so this is not read as one map.
    fn parse(value: &Value) -> Result<Self, Invalid> {
        let mut map = Self::default();
        match value {
            Value::Nil => {}
            Value::Text(path) => map.file = (!path.is_empty()).then(|| path.into()),
            Value::List(items) => {
                for item in items {
                    map.add_item(item)?;
                }
            }
            _ => return Err(Self::mismatch(value)),
        }
        Ok(map)
    }
}
