//! Placeholders for event data in the *model* of a reaction, and the comparison with that model.
//!
//! The model has the structure that the template's author wrote. The real document must have the
//! same structure, and may differ only by holding each printed text where the model holds its
//! placeholder.

use std::hash::{BuildHasher, RandomState};

use saltern_common::{Value, python};
use saltern_config::yaml;

/// The most prints that are tried in the search for the one to blame. Each costs one parse.
const MAX_SUSPECTS: usize = 32;

/// What one `{{ }}` printed.
pub(super) struct Print {
    pub(super) text: String,
    pub(super) form: Form,
    /// The template and the line, where they are known.
    pub(super) place: Option<(String, usize)>,
}

pub(super) enum Form {
    Text,
    /// The output of a filter such as `json`.
    Quoted,
    /// A list or a dict, as Python prints it.
    Data(Value),
}

/// Event data that has ended up in a target.
pub(super) enum InTarget {
    /// The event data is a whole value.
    Whole(Value),
    /// The text `pasted` is a part of `scalar`.
    Part { scalar: String, pasted: String },
}

pub(super) struct Placeholders {
    /// The start of every placeholder. It is random, so that no event can hold it.
    prefix: String,
    prints: Vec<Print>,
}

/// The kinds of scalar, each of which reads pasted text in its own way.
#[derive(Clone, Copy)]
enum Style {
    Verbatim,
    InQuotes(char),
}

impl Print {
    /// Whether a filter has quoted this text in double quotes. Its placeholder is then in quotes
    /// too, so that a model in JSON stays valid.
    fn has_double_quotes(&self) -> bool {
        matches!(self.form, Form::Quoted) && self.text.contains('"') && !self.text.starts_with('\'')
    }

    /// Returns the values that this text may mean. There are several, because `indent` moves all
    /// lines but the first.
    fn readings(&self) -> impl Iterator<Item = Value> {
        let indentation = |line: &str| line.len() - line.trim_start().len();
        let later_lines = self.text.lines().skip(1).filter(|line| !line.trim().is_empty());
        let least = later_lines.map(indentation).min().unwrap_or(0);
        [0, least, least.saturating_sub(2)]
            .into_iter()
            .filter_map(|width| yaml::parse(&(" ".repeat(width) + &self.text)).ok())
    }
}

impl Placeholders {
    pub(super) fn new() -> Self {
        Self { prefix: format!("x{:016x}y", RandomState::new().hash_one(0)), prints: Vec::new() }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.prints.is_empty()
    }

    /// Records `print`, and returns the placeholder that the model has in its place.
    pub(super) fn add(&mut self, print: Print) -> String {
        self.prints.push(print);
        self.placeholder(self.prints.len() - 1)
    }

    /// Returns the event data that is in targets, or `None` if `document` does not match `model`.
    pub(super) fn compare(&self, document: &Value, model: &Value) -> Option<Vec<InTarget>> {
        let mut comparison = Comparison { placeholders: self, in_target: false, found: Vec::new() };
        comparison.matches(document, model).then_some(comparison.found)
    }

    /// Returns the first print that changes the model's structure by itself, or else the first
    /// print of all.
    pub(super) fn culprit(&self, model_text: &str) -> Option<&Print> {
        let Ok(model) = yaml::parse(model_text) else { return self.prints.first() };
        let breaks_model = |(index, print): &(usize, &Print)| {
            let document =
                yaml::parse(&model_text.replacen(&self.placeholder(*index), &print.text, 1));
            !document.is_ok_and(|document| self.compare(&document, &model).is_some())
        };
        let found = self.prints.iter().enumerate().take(MAX_SUSPECTS).find(breaks_model);
        found.map(|(_, print)| print).or(self.prints.first())
    }

    fn placeholder(&self, index: usize) -> String {
        let quote = if self.prints[index].has_double_quotes() { "\"" } else { "" };
        format!("{quote}{}{index}z{quote}", self.prefix)
    }

    /// Splits `text` at its first placeholder. Returns the text before it, its print, and the text
    /// after it.
    fn split<'t>(&self, text: &'t str) -> Option<(&'t str, &Print, &'t str)> {
        let (before, rest) = text.split_once(&self.prefix)?;
        let (index, after) = rest.split_once('z')?;
        Some((before, self.prints.get(index.parse::<usize>().ok()?)?, after))
    }

    /// Returns a scalar of the model with each print in place of its placeholder, and the text of
    /// those prints alone.
    fn fill(&self, scalar: &str, style: Style) -> Option<(String, String)> {
        let mut filled = String::new();
        let mut pasted = String::new();
        let mut rest = scalar;
        while let Some((before, print, after)) = self.split(rest) {
            let (before, piece, after) = match (before.strip_suffix('"'), after.strip_prefix('"')) {
                _ if !print.has_double_quotes() => (before, self.read(&print.text, style)?, after),
                (Some(before), Some(after)) => (before, self.read(&print.text, style)?, after),
                // The quotes are gone, so the template has loaded the text as YAML and printed the
                // value.
                _ => (before, python::str(&print.readings().next()?), after),
            };
            // The print may itself be a block that holds placeholders.
            let (piece, _) = self.fill(&piece, style)?;
            filled.extend([before, &piece]);
            pasted.push_str(&piece);
            rest = after;
        }
        Some((filled + rest, pasted))
    }

    /// Returns `text` as YAML reads it in a scalar of this style. Returns `None` if the text would
    /// end the quotes, or if an escape in it would reach beyond its end.
    fn read(&self, text: &str, style: Style) -> Option<String> {
        let Style::InQuotes(quote) = style else { return Some(text.into()) };
        let fence = format!("_{}", &self.prefix[1..]);
        let scalar = yaml::parse(&format!("{quote}{fence}{text}{fence}{quote}")).ok()?;
        Some(scalar.as_str()?.strip_prefix(&fence)?.strip_suffix(&fence)?.into())
    }
}

/// A walk through a document and its model, side by side.
struct Comparison<'a> {
    placeholders: &'a Placeholders,
    in_target: bool,
    found: Vec<InTarget>,
}

impl Comparison<'_> {
    fn matches(&mut self, document: &Value, model: &Value) -> bool {
        match (document, model) {
            (Value::List(items), Value::List(models)) => {
                items.len() == models.len()
                    && items.iter().zip(models).all(|(item, model)| self.matches(item, model))
            }
            (Value::Map(map), Value::Map(models)) => {
                map.len() == models.len()
                    && map.iter().zip(models.iter()).all(|((key, value), (model_key, model))| {
                        self.matches(key, model_key)
                            && self.under(key, |this| this.matches(value, model))
                    })
            }
            _ if document == model => true,
            (_, Value::Text(scalar)) if scalar.contains(&self.placeholders.prefix) => {
                self.is_whole_value(document, scalar) || self.is_filled_in(document, scalar)
            }
            _ => false,
        }
    }

    /// Runs `inside` for the value of `key`, which may be a target.
    fn under<T>(&mut self, key: &Value, inside: impl FnOnce(&mut Self) -> T) -> T {
        let outer = self.in_target;
        let name = key.as_str().unwrap_or_default();
        // The keys that a wheel function acts on can also be its first argument.
        self.in_target |= name == "tgt" || name.split('.').next() == Some("wheel");
        let result = inside(self);
        self.in_target = outer;
        result
    }

    /// A list, a dict or a filter's output may stand for a value of any shape.
    fn is_whole_value(&mut self, document: &Value, scalar: &str) -> bool {
        let Some(("", print, "")) = self.placeholders.split(scalar) else { return false };
        let is_whole = match &print.form {
            Form::Text => false,
            // The placeholder has lost its quotes, so YAML has read them as quotes.
            Form::Quoted if print.has_double_quotes() => true,
            Form::Quoted => print.readings().any(|reading| self.matches(document, &reading)),
            Form::Data(value) => self.is_printed_form(document, value),
        };
        if is_whole {
            self.note_whole(document);
        }
        is_whole
    }

    /// Whether `document` is what YAML reads from the printed `value`. Python's quoting is not
    /// YAML's, so a text in a printed list can break out of its place.
    fn is_printed_form(&self, document: &Value, value: &Value) -> bool {
        match (document, value) {
            (Value::List(items), Value::List(values)) => {
                items.len() == values.len()
                    && (items.iter().zip(values))
                        .all(|(item, value)| self.is_printed_form(item, value))
            }
            (Value::Map(map), Value::Map(values)) => {
                map.len() == values.len()
                    && map.iter().zip(values.iter()).all(|((key, item), (printed_key, value))| {
                        self.is_printed_form(key, printed_key) && self.is_printed_form(item, value)
                    })
            }
            (Value::List(_) | Value::Map(_), _) | (_, Value::List(_) | Value::Map(_)) => false,
            _ => {
                let read = python::str(document);
                let printed = python::repr(value);
                // In single quotes, YAML leaves Python's escapes as they are.
                read == python::str(value)
                    || printed == format!("'{read}'")
                    || printed.contains(&self.placeholders.prefix)
            }
        }
    }

    fn note_whole(&mut self, value: &Value) {
        match value {
            _ if self.in_target => self.found.push(InTarget::Whole(value.clone())),
            Value::List(items) => {
                for item in items {
                    self.note_whole(item);
                }
            }
            Value::Map(map) => {
                for (key, inner) in map.iter() {
                    self.under(key, |this| this.note_whole(inner));
                }
            }
            _ => {}
        }
    }

    /// Whether `document` is `scalar` with its placeholders filled in. YAML folds lines and trims
    /// spaces, so white space is not compared.
    fn is_filled_in(&mut self, document: &Value, scalar: &str) -> bool {
        let is_same = |(filled, _): &(String, String)| match document {
            Value::Text(text) => without_whitespace(text) == without_whitespace(filled),
            other => yaml::resolve(filled.trim()).as_ref() == Ok(other),
        };
        let styles = [Style::Verbatim, Style::InQuotes('"'), Style::InQuotes('\'')];
        let mut fillings =
            styles.into_iter().filter_map(|style| self.placeholders.fill(scalar, style));
        let Some((_, pasted)) = fillings.find(is_same) else { return false };
        if self.in_target {
            self.found.push(InTarget::Part { scalar: python::str(document), pasted });
        }
        true
    }
}

pub(super) fn without_whitespace(text: &str) -> String {
    text.split_whitespace().collect()
}
