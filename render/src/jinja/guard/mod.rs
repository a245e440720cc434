//! Keeps event data from changing the structure of a reaction.
//!
//! Jinja pastes text into YAML, and a minion chooses what is in its events. A printed text is
//! *suspect* if it has a special character that the event has too. The template is rendered once
//! with [`Placeholders`] for all suspect text, which gives the *model*. The real document is then
//! compared with the model.

mod placeholders;

use std::cell::RefCell;
use std::collections::HashSet;
use std::rc::Rc;

use minijinja::machinery::ast::Expr;
use saltern_common::{Map, Value};
use saltern_config::yaml;

use super::Evaluator;
use super::object::Object;
use crate::error::{Error, Result};
use placeholders::{Form, InTarget, Placeholders, Print, without_whitespace};

const YAML_SYNTAX: &str = "\"'\\[]{},#&*!|<>%@`?";

const QUOTED_REFUSAL: &str = "event data would be read as YAML in spite of its filter; \
    `{{ ... | json }}` must be a whole value, with no quotes around it";
const UNQUOTED_REFUSAL: &str = "event data that is printed here would be read as YAML; write it \
    as `{{ ... | json }}`, with no quotes around it";

/// Watches what a reaction prints for one event.
pub(crate) struct Guard {
    /// Every character of the event, or `None` if the template could decode any character from the
    /// event.
    characters: Option<HashSet<char>>,
    /// Whether some text of the event is empty or only white space.
    has_blank_text: bool,
    placeholders: RefCell<Placeholders>,
    /// See [`crate::Rendered::inserted`].
    inserted: RefCell<Vec<(String, String)>>,
    /// The output of macros and `set` blocks, without the white space that `indent` and `trim`
    /// change.
    blocks: RefCell<HashSet<String>>,
    model_text: RefCell<String>,
}

impl Evaluator<'_> {
    /// Returns the text to append to `out`, for an `expression` whose `value` prints as `text`.
    pub(super) fn guarded(
        &self,
        expression: &Expr<'_>,
        value: &Object,
        text: Rc<str>,
        out: &str,
    ) -> Result<Rc<str>> {
        let Some(guard) = &self.renderer.guard else { return Ok(text) };
        let filter = last_filter(expression);
        if is_constant(expression) || filter == Some("safe") || !value.is_defined() {
            return Ok(text);
        }

        let form = match value {
            // The content of a block was guarded when it was printed in the block.
            Object::Markup(_) if guard.is_block(&text) => return Ok(text),
            Object::Markup(_) => Form::Quoted,
            _ if filter.is_some_and(|name| Guard::QUOTING_FILTERS.contains(&name)) => Form::Quoted,
            _ => match value.to_value()? {
                data @ (Value::List(_) | Value::Map(_)) => Form::Data(data),
                _ => Form::Text,
            },
        };

        self.renderer.budget.spend(text.len())?;
        let place = Some((self.source.path.into(), expression.span().start_line as usize));
        let print = Print { text: text.as_ref().into(), form, place };
        Ok(guard.text_for_model(print, out).into())
    }

    /// Returns the value of a macro or a `set` block whose output is `text`.
    pub(super) fn block_value(&self, text: String) -> Object {
        let Some(guard) = &self.renderer.guard else { return text.into() };
        guard.blocks.borrow_mut().insert(without_whitespace(&text));
        Object::Markup(text.into())
    }

    /// Returns the plain text that Salt would have, if `value` is from
    /// [`block_value`](Self::block_value).
    pub(super) fn block_text(&self, value: &Object) -> Option<Object> {
        let guard = self.renderer.guard.as_ref()?;
        match value {
            Object::Markup(text) if guard.is_block(text) => Some(Object::Text(text.clone())),
            _ => None,
        }
    }
}

impl Guard {
    pub(crate) const QUOTING_FILTERS: [&str; 6] =
        ["json", "tojson", "yaml", "yaml_dquote", "yaml_encode", "yaml_squote"];

    pub(crate) fn new(tag: &str, data: &Map, template: &[u8]) -> Self {
        let mut characters: HashSet<_> = tag.chars().collect();
        let mut has_blank_text = false;
        let mut data = data.clone();
        // The master writes the stamp, so the minion has no say in it.
        data.take("_stamp");
        for_each_text(&data.into(), &mut |text| {
            characters.extend(text.chars());
            has_blank_text |= text.trim().is_empty();
        });

        let template = String::from_utf8_lossy(template);
        let mentions = |words: &[&str]| words.iter().any(|word| template.contains(word));
        // Through `load_json` a backslash can stand for any character, and through `base64_decode`
        // a letter can.
        let may_decode = mentions(&["decode"])
            || (characters.contains(&'\\') && mentions(&["load_", "import", "include"]));
        Self {
            characters: (!may_decode).then_some(characters),
            has_blank_text,
            placeholders: RefCell::new(Placeholders::new()),
            inserted: RefCell::default(),
            blocks: RefCell::default(),
            model_text: RefCell::default(),
        }
    }

    pub(crate) fn into_inserted(self) -> Vec<(String, String)> {
        self.inserted.into_inner()
    }

    /// Whether any printed text was suspect. If none was, the model is the real document.
    pub(crate) fn has_placeholders(&self) -> bool {
        !self.placeholders.borrow().is_empty()
    }

    /// Returns what the model has for `print`, which follows the text `before`.
    fn text_for_model(&self, print: Print, before: &str) -> String {
        // The output of a quoting filter is judged by the value that YAML will read from it.
        let content = match &print.form {
            Form::Text => None,
            Form::Quoted => yaml::parse(&print.text).ok(),
            Form::Data(value) => Some(value.clone()),
        };
        let is_suspect = match &content {
            None => self.may_be_syntax(&print.text) || self.may_shift_syntax(&print.text, before),
            Some(content) => {
                let is_collection = matches!(content, Value::List(_) | Value::Map(_));
                let mut is_suspect = is_collection
                    && (!opens_value(before) || is_under_indented(&print.text, before));
                for_each_text(content, &mut |text| is_suspect |= self.may_be_syntax(text));
                is_suspect
            }
        };

        if is_suspect {
            return self.placeholders.borrow_mut().add(print);
        }
        self.note_inserted(&content.unwrap_or_else(|| print.text.as_str().into()));
        print.text
    }

    /// Keeps the text of the model, in which [`refusal`](Self::refusal) looks for the line to
    /// blame.
    pub(crate) fn keep_model(&self, text: String) {
        self.model_text.replace(text);
    }

    /// Checks a `document` that Salt has rendered. `parts` are the pieces of its text: the
    /// template's own, and those that it printed.
    pub(crate) fn check_parts(&self, document: &Value, parts: &[Value]) -> Result<()> {
        let mut text = String::new();
        for part in parts {
            if let Some(own) = part.as_str() {
                text.push_str(own);
                continue;
            }
            let form = match part.field("data") {
                Value::Nil if part.field("quoted").is_truthy() => Form::Quoted,
                Value::Nil => Form::Text,
                data => Form::Data(data.clone()),
            };
            let printed = part.field("text").as_str().unwrap_or_default().into();
            let piece = self.text_for_model(Print { text: printed, form, place: None }, &text);
            text.push_str(&piece);
        }
        if !self.has_placeholders() {
            return Ok(());
        }

        let model = yaml::parse(&text);
        self.keep_model(text);
        match model.map_err(|_| self.refusal())? {
            // Salt makes a map of a document with nothing in it.
            Value::Nil if !document.is_truthy() => Ok(()),
            model => self.check(document, &model),
        }
    }

    /// Fails unless `document` has the structure of `model`.
    pub(crate) fn check(&self, document: &Value, model: &Value) -> Result<()> {
        let found = self.placeholders.borrow().compare(document, model);
        for in_target in found.ok_or_else(|| self.refusal())? {
            match in_target {
                InTarget::Whole(value) => self.note_inserted(&value),
                InTarget::Part { scalar, pasted } => {
                    self.inserted.borrow_mut().push((scalar, pasted));
                }
            }
        }
        Ok(())
    }

    pub(crate) fn refusal(&self) -> Error {
        let placeholders = self.placeholders.borrow();
        let culprit = placeholders.culprit(&self.model_text.borrow());
        let is_quoted = culprit.is_some_and(|print| matches!(print.form, Form::Quoted));
        let error = Error::new(if is_quoted { QUOTED_REFUSAL } else { UNQUOTED_REFUSAL });
        match culprit.and_then(|print| print.place.as_ref()) {
            Some((path, line)) => error.at(path, Some(*line)),
            None => error,
        }
    }

    fn is_block(&self, text: &str) -> bool {
        self.blocks.borrow().contains(&without_whitespace(text))
    }

    fn is_from_event(&self, character: char) -> bool {
        self.characters.as_ref().is_none_or(|known| known.contains(&character))
    }

    fn may_be_syntax(&self, text: &str) -> bool {
        syntax_in(text).any(|character| self.is_from_event(character))
    }

    /// A space, or nothing at all, can turn a `:` or a `#` of the template's into syntax.
    fn may_shift_syntax(&self, text: &str, before: &str) -> bool {
        if text.trim().is_empty() {
            let ends_word = !text.is_empty() && before.ends_with(|c: char| !c.is_whitespace());
            return self.has_blank_text && (before.ends_with(':') || ends_word);
        }
        text.trim() != text && self.is_from_event(' ') && syntax_in(text).next().is_none()
    }

    fn note_inserted(&self, value: &Value) {
        for_each_text(value, &mut |text| {
            let from_event = text.chars().filter(|c| self.is_from_event(*c)).collect();
            self.inserted.borrow_mut().push((text.trim().into(), from_event));
        });
    }
}

/// Returns the characters of `text` that can mean something to YAML.
fn syntax_in(text: &str) -> impl Iterator<Item = char> {
    let following = text.chars().skip(1).map(Some).chain([None]);
    let is_syntax = |(character, next): &(char, Option<char>)| match character {
        ':' | '-' => next.is_none_or(char::is_whitespace),
        '.' => text.starts_with("..."),
        ' ' => false,
        _ => {
            YAML_SYNTAX.contains(*character) || character.is_whitespace() || character.is_control()
        }
    };
    text.chars().zip(following).filter(is_syntax).map(|(character, _)| character)
}

/// Whether a YAML value can start right after the text `before`.
fn opens_value(before: &str) -> bool {
    match before.trim_end_matches(' ').chars().next_back() {
        // JSON needs no space after a key.
        Some(':' | '-') => before.ends_with(' ') || before.ends_with("\":"),
        last => last.is_none_or(|last| "\n[{,".contains(last)),
    }
}

/// Whether a later line of block YAML starts to the left of the first line, and so belongs to an
/// outer value.
fn is_under_indented(text: &str, before: &str) -> bool {
    let column = || before.chars().rev().take_while(|c| *c != '\n').count();
    let later_lines = text.lines().skip(1).filter(|line| !line.trim().is_empty());
    let least = later_lines.map(|line| line.len() - line.trim_start().len()).min();
    !text.starts_with(['[', '{']) && least.is_some_and(|least| least < column())
}

fn is_constant(expression: &Expr<'_>) -> bool {
    match expression {
        Expr::Const(_) => true,
        Expr::IfExpr(choice) => {
            is_constant(&choice.true_expr) && choice.false_expr.as_ref().is_none_or(is_constant)
        }
        _ => false,
    }
}

/// Returns the last filter of an expression, apart from those that only lay text out.
fn last_filter<'a>(expression: &Expr<'a>) -> Option<&'a str> {
    let Expr::Filter(filter) = expression else { return None };
    if matches!(filter.name, "indent" | "trim") {
        last_filter(filter.expr.as_ref()?)
    } else {
        Some(filter.name)
    }
}

fn for_each_text(value: &Value, visit: &mut impl FnMut(&str)) {
    match value {
        Value::Text(text) => visit(text),
        // Python prints bytes with quotes and escapes.
        Value::Bytes(bytes) => visit(&format!("'\"\\{}", String::from_utf8_lossy(bytes))),
        Value::List(items) => {
            for item in items {
                for_each_text(item, visit);
            }
        }
        Value::Map(map) => {
            for item in map.iter().flat_map(|(key, value)| [key, value]) {
                for_each_text(item, visit);
            }
        }
        _ => {}
    }
}
