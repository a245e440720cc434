//! Salt's YAML: version 1.1 as PyYAML reads it, except that `0644` is decimal, a date stays text
//! and a repeated key is an error.

mod arguments;
mod emit;
mod scalar;
mod sharing;

use std::collections::HashMap;

use granit_parser::{Event, Options, Parser, ScalarStyle, StrInput, Tag};
use saltern_common::{Map, Value, python};

pub(crate) use arguments::{KEYWORDS_MARK, parse_keyword};
pub use arguments::{job_arguments, keywords};
pub use emit::emit;
pub use scalar::resolve;
use sharing::Numbering;
pub use sharing::{SharedDocument, parse_shared};

pub const MAX_DEPTH: usize = 100;
/// What aliases may add to a document, counting 32 bytes for a value and the length of its text.
pub const MAX_ALIAS_BYTES: usize = 64 << 20;
pub(crate) const NO_BREAK_SPACE: char = '\u{a0}';
const VALUE_BYTES: usize = 32;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub line: usize,
    pub message: String,
    /// Whether the text may be valid for Salt, and only beyond this reader.
    pub unsupported: bool,
}

/// The line of each key, by its path. Keys inside lists have none.
pub type Lines = HashMap<Vec<String>, usize>;

pub fn parse(text: &str) -> Result<Value, Error> {
    Loader::new(text, None).document()
}

pub fn parse_with_lines(text: &str) -> Result<(Value, Lines), Error> {
    let mut loader = Loader::new(text, Some(Lines::new()));
    Ok((loader.document()?, loader.lines.unwrap_or_default()))
}

/// Parses one of several files that are held in memory together. `memory_left` is what they may
/// still take in all, counted as for [`MAX_ALIAS_BYTES`]. It is 0 once a file has not fitted.
pub(crate) fn parse_within(text: &str, memory_left: &mut usize) -> Result<(Value, Lines), Error> {
    let mut loader = Loader::new(text, Some(Lines::new()));
    loader.memory_left = *memory_left;
    let document = loader.document();
    *memory_left = loader.memory_left;
    Ok((document?, loader.lines.unwrap_or_default()))
}

/// A value that has an anchor, with the memory that a copy takes and how deep it nests.
struct Anchored {
    value: Value,
    bytes: usize,
    height: usize,
}

struct Loader<'a> {
    text: &'a str,
    parser: Parser<'a, StrInput<'a>>,
    line: usize,
    anchors: HashMap<usize, Anchored>,
    copied_bytes: usize,
    /// The memory that all values may still take, whether they are written out or copied.
    memory_left: usize,
    lines: Option<Lines>,
    numbering: Numbering,
}

impl<'a> Loader<'a> {
    fn new(text: &'a str, lines: Option<Lines>) -> Self {
        let mut options = Options::default();
        options.set_emit_comments(false);
        options.block_scalar_eof_without_line_feed = true;
        options.block_scalar_indent_at_least_one = true;
        let parser = Parser::new_from_str_with_options(text, options);
        Self {
            text,
            parser,
            line: 1,
            anchors: HashMap::new(),
            copied_bytes: 0,
            memory_left: usize::MAX,
            lines,
            numbering: Numbering::Off,
        }
    }

    fn document(&mut self) -> Result<Value, Error> {
        self.check_characters()?;
        let mut document = None;
        loop {
            match self.next()? {
                Event::StreamEnd { .. } => return Ok(document.unwrap_or_default()),
                Event::DocumentStart { .. } if document.is_some() => {
                    return Err(self.error("a second YAML document starts here; remove the `---`"));
                }
                Event::StreamStart { .. }
                | Event::DocumentStart { .. }
                | Event::DocumentEnd { .. } => {}
                event => document = Some(self.node(event, 0, Some(&[]))?),
            }
        }
    }

    fn check_characters(&mut self) -> Result<(), Error> {
        // YAML 1.1 ends a line at the last three; the parser underneath does not.
        let is_unreadable = |c: char| {
            (c.is_control() && !"\t\n\r".contains(c))
                || matches!(c, '\u{85}' | '\u{2028}' | '\u{2029}')
        };
        let Some((at, character)) = self.text.char_indices().find(|(_, c)| is_unreadable(*c))
        else {
            return Ok(());
        };
        self.line = 1 + self.text[..at].matches('\n').count();
        Err(self.unsupported(format!(
            "the invisible character U+{:04X} is here; remove it",
            u32::from(character)
        )))
    }

    fn next(&mut self) -> Result<Event<'a>, Error> {
        match self.parser.next_event() {
            None => Ok(Event::stream_end()),
            Some(Ok((event, span))) => {
                self.line = span.start.line();
                Ok(event)
            }
            Some(Err(error)) => {
                self.line = error.marker().line().min(self.text.lines().count()).max(1);
                let message = format!("not valid YAML: {}", error.info());
                let unsupported = self.salt_may_read(&message);
                let error = Error { unsupported, ..self.error(message) };
                Err(self.pasting_error().unwrap_or(error))
            }
        }
    }

    /// Returns whether the parser's complaint is one that it has about text that PyYAML reads:
    /// `'a'#b`, `[-, a]` or `{*a: b}`.
    fn salt_may_read(&self, complaint: &str) -> bool {
        let line = self.text.lines().nth(self.line - 1).unwrap_or_default();
        let is_alias_key = |word: &str| word.starts_with('*') && word.ends_with(':');
        complaint.contains("comments must be separated")
            || complaint.contains("cannot start with '-'")
            || (complaint.contains("unknown anchor")
                && line.split([' ', '{', ',']).any(is_alias_key))
    }

    /// Looks for the marks of text that was copied from a web page. The parser only trips over them
    /// on a later line, so its own message would mislead.
    fn pasting_error(&self) -> Option<Error> {
        self.text.lines().zip(1..=self.line).find_map(|(text, line)| {
            let has_odd_space = text.trim_start_matches([' ', '-']).starts_with(NO_BREAK_SPACE)
                || text.contains(&format!(":{NO_BREAK_SPACE}"));
            let message = match text {
                _ if text.starts_with("```") => {
                    "not valid YAML: this is a Markdown fence; remove the line"
                }
                _ if has_odd_space => {
                    "not valid YAML: this line has a no-break space (U+00A0); type an ordinary one"
                }
                _ => return None,
            };
            Some(Error { line, ..self.error(message) })
        })
    }

    /// Reads the value that `event` begins. `path` holds the keys that lead to it, and is `None`
    /// inside a list.
    fn node(
        &mut self,
        event: Event<'a>,
        depth: usize,
        path: Option<&[String]>,
    ) -> Result<Value, Error> {
        self.check_depth(depth)?;
        self.reserve(VALUE_BYTES)?;
        if let Event::SequenceStart { anchor_id: 1.., .. }
        | Event::MappingStart { anchor_id: 1.., .. } = event
        {
            self.numbering.meet_anchor();
        }
        let (anchor, value) = match event {
            Event::Alias { anchor_id, .. } => return self.alias(anchor_id, depth),
            Event::Scalar { value, style, anchor_id, tag, .. } => {
                let value = match tag {
                    Some(tag) => scalar::tagged(tag.core_suffix().or(binary(&tag)), &value),
                    None if matches!(style, ScalarStyle::Plain { .. }) => resolve(&value),
                    None => Ok(value.as_ref().into()),
                };
                (anchor_id, value.map_err(|cause| self.unsupported(cause))?)
            }
            Event::SequenceStart { anchor_id, tag, .. } if is_plain(tag.as_deref(), "seq") => {
                (anchor_id, self.list(depth)?)
            }
            Event::MappingStart { anchor_id, tag, .. } if is_plain(tag.as_deref(), "map") => {
                (anchor_id, self.map(depth, path)?)
            }
            _ => return Err(self.unsupported(scalar::UNKNOWN_TAG)),
        };
        if anchor != 0 {
            let (bytes, height) = weigh(&value);
            self.reserve_for_copy(bytes)?;
            self.anchors.insert(anchor, Anchored { value: value.clone(), bytes, height });
        }
        Ok(value)
    }

    fn alias(&mut self, anchor: usize, depth: usize) -> Result<Value, Error> {
        let Some(&Anchored { bytes, height, .. }) = self.anchors.get(&anchor) else {
            return Err(self.error("this alias is inside the value that it refers to"));
        };
        self.check_depth(depth + height)?;
        self.reserve_for_copy(bytes)?;
        Ok(self.anchors[&anchor].value.clone())
    }

    fn list(&mut self, depth: usize) -> Result<Value, Error> {
        let mut items = Vec::new();
        loop {
            match self.next()? {
                Event::SequenceEnd { .. } => return Ok(items.into()),
                event => items.push(self.node(event, depth + 1, None)?),
            }
        }
    }

    fn map(&mut self, depth: usize, path: Option<&[String]>) -> Result<Value, Error> {
        let mut own = Map::new();
        let mut inherited = Vec::new();
        loop {
            let event = self.next()?;
            let key = match plain_text(&event) {
                Some("<<") => {
                    inherited.extend(self.merged_maps(depth)?);
                    continue;
                }
                // As a value this would be refused, but as a key PyYAML takes it for text.
                Some("=") => "=".into(),
                _ if matches!(event, Event::MappingEnd { .. }) => break,
                _ => self.node(event, depth + 1, None)?,
            };
            if matches!(key, Value::List(_) | Value::Map(_)) {
                return Err(
                    self.error("a list or map cannot be a key; if this is text, put it in quotes")
                );
            }
            self.check_unique(&own, &key)?;

            let path = path
                .filter(|_| self.lines.is_some())
                .map(|path| [path, &[python::str(&key)]].concat());
            self.reserve(path.iter().flatten().map(|step| VALUE_BYTES + step.len()).sum())?;
            if let (Some(lines), Some(path)) = (&mut self.lines, &path) {
                lines.insert(path.clone(), self.line);
            }

            let event = self.next()?;
            own.insert(key, self.node(event, depth + 1, path.as_deref())?);
        }
        self.numbering.number(&mut own);
        if inherited.is_empty() {
            return Ok(own.into());
        }
        self.inherit(own, inherited).map(Value::from)
    }

    /// Adds the entries that `<<` brought in, in front of the map's own. A map's own keys hide
    /// inherited ones, but inherited keys may not hide each other.
    fn inherit(&self, own: Map, inherited: Vec<Map>) -> Result<Map, Error> {
        let mut map = Map::new();
        for (key, value) in
            inherited.into_iter().flatten().filter(|(key, _)| !own.contains_key(key))
        {
            // Salt hides a key only behind one that is spelt alike, so `true` collides with `1`.
            self.check_unique(&own, &key)?;
            self.check_unique(&map, &key)?;
            map.insert(key, value);
        }
        map.extend(own);
        Ok(map)
    }

    fn merged_maps(&mut self, depth: usize) -> Result<Vec<Map>, Error> {
        let event = self.next()?;
        let maps = match self.node(event, depth + 1, None)? {
            Value::List(items) => items.into_iter().rev().map(Value::into_map).collect(),
            single => single.into_map().map(|map| vec![map]),
        };
        maps.ok_or_else(|| self.error("`<<` needs a map or a list of maps"))
    }

    fn check_unique(&self, map: &Map, key: &Value) -> Result<(), Error> {
        if python::dict_get(map, key).is_some() {
            return Err(self.error(format!(
                "the key `{}` is set twice in one map; keep one",
                python::str(key)
            )));
        }
        Ok(())
    }

    fn check_depth(&self, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            Err(self.error(format!("values nest deeper than {MAX_DEPTH} levels")))
        } else {
            Ok(())
        }
    }

    fn reserve_for_copy(&mut self, bytes: usize) -> Result<(), Error> {
        self.copied_bytes += bytes;
        if self.copied_bytes > MAX_ALIAS_BYTES {
            return Err(self.error(format!(
                "aliases expand to more than {} MiB; use fewer",
                MAX_ALIAS_BYTES >> 20
            )));
        }
        self.reserve(bytes)
    }

    fn reserve(&mut self, bytes: usize) -> Result<(), Error> {
        self.memory_left = self.memory_left.saturating_sub(bytes);
        if self.memory_left == 0 {
            return Err(self.error(
                "with this value and what aliases copy, the files together are too large; \
                 use fewer aliases, or move data to pillar",
            ));
        }
        Ok(())
    }

    fn error(&self, message: impl Into<String>) -> Error {
        Error { line: self.line, message: message.into(), unsupported: false }
    }

    fn unsupported(&self, message: impl Into<String>) -> Error {
        Error { unsupported: true, ..self.error(message) }
    }
}

/// Returns the text of a scalar that has neither quotes nor a tag.
fn plain_text<'a>(event: &'a Event<'_>) -> Option<&'a str> {
    match event {
        Event::Scalar { value, style: ScalarStyle::Plain { .. }, tag: None, .. } => Some(value),
        _ => None,
    }
}

/// Returns whether a collection has no tag, or only the standard tag of this name.
fn is_plain(tag: Option<&Tag>, name: &str) -> bool {
    tag.is_none_or(|tag| tag.is_yaml_core_schema_tag(name))
}

fn binary(tag: &Tag) -> Option<&'static str> {
    (tag.parts() == ("tag:yaml.org,2002:", "binary")).then_some("binary")
}

/// Returns the memory that a copy takes, and how deep it nests.
fn weigh(value: &Value) -> (usize, usize) {
    let add = |(bytes, height): (usize, usize), child: &Value| {
        let (child_bytes, child_height) = weigh(child);
        (bytes + child_bytes, height.max(child_height + 1))
    };
    match value {
        Value::List(items) => items.iter().fold((VALUE_BYTES, 0), add),
        Value::Map(map) => {
            map.iter().flat_map(|(key, value)| [key, value]).fold((4 * VALUE_BYTES, 0), add)
        }
        _ => (VALUE_BYTES + value.as_bytes().map_or(0, <[u8]>::len), 0),
    }
}

// These names were released, so they keep working.
#[doc(hidden)]
pub use SharedDocument as Shared;

#[cfg(test)]
mod tests {
    use saltern_common::map;

    use super::*;

    fn error(text: &str) -> (usize, String) {
        parse(text).map_err(|error| (error.line, error.message)).unwrap_err()
    }

    #[test]
    fn merge_keys_follow_salt() {
        let document = parse("a: &a {x: 1, y: 2}\nb:\n  y: 3\n  <<: *a\n").unwrap();
        assert!(
            document.field("b").as_map().unwrap().iter().eq(map! { "x" => 1, "y" => 3 }.iter())
        );
    }

    #[test]
    fn errors_have_a_line_and_a_cause() {
        assert_eq!(
            error("a: 1\nb: 2\na: 3\n"),
            (3, "the key `a` is set twice in one map; keep one".into())
        );
        assert!(error("{true: a, 1.0: b}").1.contains("set twice"));
        assert!(error("{<<: {1: a}, true: b}").1.contains("set twice"));
        assert_eq!(error("a: 1\nreactor: [\n").0, 2);
        assert_eq!(error("a: 1\n---\nb: 2\n").0, 2);
        assert!(error("a: {{ x }}").1.contains("cannot be a key"));
        assert!(error("a: &a [*a]").1.contains("inside the value"));
    }

    #[test]
    fn bombs_are_refused() {
        let wide: String =
            (1..30).map(|n| format!("a{n}: &a{n} [*a{0}, *a{0}, *a{0}]\n", n - 1)).collect();
        assert!(error(&format!("a0: &a0 x\n{wide}")).1.contains("aliases expand"));
        let deep: String = (1..500).map(|n| format!("a{n}: &a{n} [*a{}]\n", n - 1)).collect();
        assert!(error(&format!("a0: &a0 x\n{deep}")).1.contains("nest deeper"));
        assert!(parse(&"[".repeat(100_000)).is_err());
    }

    #[test]
    fn keys_know_their_lines() {
        let (_, lines) = parse_with_lines("# note\na:\n  b: 1\n").unwrap();
        assert_eq!(lines[&vec!["a".to_owned(), "b".to_owned()]], 3);
    }
}
