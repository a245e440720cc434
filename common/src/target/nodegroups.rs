//! Named compound expressions, which may refer to each other.

use indexmap::IndexMap;

use super::compound::{self, is_operator};
use super::{Error, ParseOptions};
use crate::{Map, Value, python};

const MAX_NESTING: usize = 32;
const MAX_WORDS: usize = 100_000;

#[derive(Clone, Debug, Default)]
pub struct Nodegroups(IndexMap<String, Vec<String>>);

impl Nodegroups {
    /// Checks every group. An error comes with the name of the group that has it.
    pub fn new(definitions: &Map) -> Result<Self, (String, Error)> {
        let mut groups = Self::default();
        for (name, definition) in definitions.iter() {
            let name = python::str(name);
            let words = definition_words(definition).map_err(|error| (name.clone(), error))?;
            groups.0.insert(name, words);
        }
        for name in groups.names() {
            let words = groups.expand("nodegroup", &name.into());
            words
                .and_then(|words| compound::parse(&words, ParseOptions::new(&groups)))
                .map_err(|error| (name.into(), error))?;
        }
        Ok(groups)
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.keys().map(String::as_str)
    }

    /// Returns the definitions as lists of words, which minions read just as saltern does.
    pub fn to_map(&self) -> Map {
        self.0.iter().map(|(name, words)| (name.into(), words.iter().collect())).collect()
    }

    /// Returns the words of a `nodegroup` or `compound` target, with no `N@` left in them.
    pub fn expand(&self, kind: &str, expression: &Value) -> Result<Vec<String>, Error> {
        let words = match expression {
            _ if kind == "nodegroup" => vec![format!("N@{}", python::str(expression))],
            Value::List(words) => words.iter().map(python::str).collect(),
            _ => split(&python::str(expression)),
        };
        let mut expanded = Vec::new();
        self.append_words(&words, &mut Vec::new(), &mut expanded)?;
        Ok(expanded)
    }

    fn append_words<'a>(
        &'a self,
        words: &'a [String],
        ancestors: &mut Vec<&'a str>,
        out: &mut Vec<String>,
    ) -> Result<(), Error> {
        for word in words {
            match reference(word) {
                Some(name) => self.append_group(name, ancestors, out)?,
                None => out.push(word.clone()),
            }
            if out.len() > MAX_WORDS || ancestors.len() > MAX_NESTING {
                return Err(Error::Syntax(format!(
                    "a target may have {MAX_WORDS} words and {MAX_NESTING} levels of nodegroups"
                )));
            }
        }
        Ok(())
    }

    fn append_group<'a>(
        &'a self,
        name: &'a str,
        ancestors: &mut Vec<&'a str>,
        out: &mut Vec<String>,
    ) -> Result<(), Error> {
        if ancestors.contains(&name) {
            return Err(Error::Cycle(format!("{} > {name}", ancestors.join(" > "))));
        }
        if ancestors.len() > MAX_NESTING {
            return Ok(());
        }
        let words = self.0.get(name).ok_or_else(|| Error::UnknownNodegroup(name.into()))?;
        if let Some(word) = as_one_word(words) {
            out.push(word);
            return Ok(());
        }

        // Salt brackets a group only if it is nested or nests others. Stock commands and minions
        // expand targets themselves, and must come to the same minions as we do.
        let bracketed = !ancestors.is_empty() || words.iter().any(|word| reference(word).is_some());
        if bracketed {
            out.push("(".into());
        }
        ancestors.push(name);
        self.append_words(words, ancestors, out)?;
        ancestors.pop();
        if bracketed {
            out.push(")".into());
        }
        Ok(())
    }
}

/// Returns the name of the nodegroup that a word such as `N@web` refers to.
fn reference(word: &str) -> Option<&str> {
    word.strip_prefix("N@").filter(|name| !name.is_empty())
}

fn split(text: &str) -> Vec<String> {
    text.split_whitespace().map(Into::into).collect()
}

fn definition_words(definition: &Value) -> Result<Vec<String>, Error> {
    // An item is one word and may hold spaces, unless it is plainly a whole expression.
    let item_words = |item: &Value| match python::str(item) {
        text if text.split_whitespace().any(is_operator) => split(&text),
        text => vec![text],
    };
    let is_scalar = |item: &Value| !matches!(item, Value::List(_) | Value::Map(_));
    match definition {
        Value::Text(text) => Ok(split(text)),
        Value::Nil => Ok(Vec::new()),
        Value::List(items) if items.iter().all(is_scalar) => {
            Ok(items.iter().flat_map(item_words).collect())
        }
        _ => Err(Error::Syntax(
            "a nodegroup is a compound expression or a list of minion ids".into(),
        )),
    }
}

/// Turns a group of bare names into one `L@` word. If the names hold regex characters, Salt makes
/// it an `E@` word.
fn as_one_word(words: &[String]) -> Option<String> {
    let has_engine = |word: &str| matches!(word.as_bytes(), [b'A'..=b'Z', b'@', ..]);
    if words.iter().any(|word| is_operator(word) || word.contains('*') || has_engine(word)) {
        return None;
    }
    let is_regex =
        words.iter().any(|word| word.contains(['(', '[', '{', '\\', '?', '}', ']', ')']));
    let joined = if words.is_empty() { ",".into() } else { words.join(",") };
    Some(format!("{}@{joined}", if is_regex { 'E' } else { 'L' }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::map;

    #[test]
    fn a_cycle_is_named() {
        let (group, error) =
            Nodegroups::new(&map! { "a" => "N@b", "b" => "x or N@a" }).unwrap_err();
        assert_eq!(
            (group.as_str(), error.to_string().as_str()),
            ("a", "nodegroups refer to each other in a circle: a > b > a")
        );
    }

    #[test]
    fn explosive_or_endless_nesting_is_refused() {
        for body in ["N@g{} or N@g{}", "N@g{}"] {
            let mut groups: Map = (0..5000)
                .map(|n| (format!("g{n}").into(), body.replace("{}", &(n + 1).to_string()).into()))
                .collect();
            groups.set("g5000", "x*");
            assert!(
                Nodegroups::new(&groups)
                    .unwrap_err()
                    .1
                    .to_string()
                    .contains("levels of nodegroups")
            );
        }
    }
}
