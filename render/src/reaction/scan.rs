//! Looks through a reaction's source for the places where some event would be refused.

use std::collections::HashSet;

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use crate::jinja::Guard;

/// The output of these filters holds no YAML syntax, except for `safe`, by which the author vouches
/// for it.
const HARMLESS_FILTERS: [&str; 13] = [
    "safe",
    "int",
    "float",
    "round",
    "abs",
    "length",
    "count",
    "to_bool",
    "base64_encode",
    "md5",
    "sha1",
    "sha256",
    "sha512",
];

const UNQUOTED: &str = "event data is printed here as it is, so an event whose text would change \
    the YAML gets no reaction; write `{{ ... | json }}`, with no quotes around it";
const QUOTED_TWICE: &str = "this filter's quotes are inside other text, so an event whose text \
    would change the YAML gets no reaction; make `{{ ... | json }}` the whole value";
const IN_TARGET: &str = "event data is printed into this target, so an event whose text would act \
    as a pattern gets no reaction; write `tgt: {{ [...] | json }}` with `tgt_type: list`";
const IN_MATCH: &str = "event data is printed into this `match`, so an event whose text would act \
    as a pattern gets no reaction; use the function's `_dict` form";

/// The variables that may hold event data.
struct Variables<'a> {
    raw: HashSet<&'a str>,
    quoted: HashSet<&'a str>,
}

/// The form in which an expression may hold event data.
#[derive(PartialEq, Eq)]
enum Content {
    Harmless,
    Quoted,
    Raw,
}

/// Returns each line that prints event data which could be refused, with advice for the author.
/// Variables are followed through one file, and not into the files that it imports.
pub fn refusable_prints(source: &str) -> Vec<(usize, &'static str)> {
    let (tokens, spans): (Vec<_>, Vec<_>) =
        tokenize(source, false, SyntaxConfig::default()).map_while(Result::ok).unzip();
    let mut variables = Variables { raw: ["data", "tag"].into(), quoted: HashSet::new() };

    let mut found = Vec::new();
    for (index, (token, span)) in tokens.iter().zip(&spans).enumerate() {
        let is_end = |token: &Token<'_>| matches!(token, Token::VariableEnd | Token::BlockEnd);
        let inside = || tokens[index + 1..].split(is_end).next().unwrap_or_default();
        match token {
            Token::BlockStart => variables.follow(inside()),
            Token::VariableStart => {
                let before = source.get(..span.start_offset as usize).unwrap_or_default();
                let line = before.rsplit('\n').next().unwrap_or_default();
                if let Some(advice) = advice(variables.content(inside()), line, inside()) {
                    found.push((span.start_line as usize, advice));
                }
            }
            _ => {}
        }
    }
    found.dedup_by_key(|(line, _)| *line);
    found
}

/// Returns the advice for printing `expression`, if it needs any. `line` is the text before the
/// expression on its line.
fn advice(content: Content, line: &str, expression: &[Token<'_>]) -> Option<&'static str> {
    let line = line.trim_end();
    let is_under = |key: &str| line.rsplit_once(key).is_some_and(|(_, rest)| !rest.contains(','));
    let is_listed = line.ends_with('[')
        || matches!(expression.first(), Some(Token::BracketOpen | Token::BraceOpen));
    let opens_value = line.is_empty() || line.ends_with([':', '-', '[', '{', ',', '}']);
    match content {
        Content::Harmless => None,
        _ if is_under("tgt:") && !is_listed => Some(IN_TARGET),
        _ if is_under(" match:") && !is_listed && !line.contains('{') => Some(IN_MATCH),
        Content::Raw => Some(UNQUOTED),
        Content::Quoted => (!opens_value).then_some(QUOTED_TWICE),
    }
}

impl<'a> Variables<'a> {
    /// Records the variables into which `statement` may put event data.
    fn follow(&mut self, statement: &[Token<'a>]) {
        let Some((Token::Ident(keyword), rest)) = statement.split_first() else { return };
        let is_divider = |token: &Token<'_>| matches!(token, Token::Assign | Token::Ident("in"));
        let (targets, content) = match (*keyword, rest.iter().position(is_divider)) {
            // The caller of a macro may pass anything.
            ("macro", _) => (rest.get(1..).unwrap_or_default(), Content::Raw),
            ("set" | "with" | "for", Some(at)) => (&rest[..at], self.content(&rest[at + 1..])),
            // A method may store its argument, as in `do names.append(data.id)`.
            ("do", _) if rest.iter().any(|token| matches!(token, Token::Dot)) => {
                (&rest[..1], self.content(rest))
            }
            _ => return,
        };
        match content {
            Content::Harmless => {}
            Content::Quoted => self.quoted.extend(names(targets)),
            Content::Raw => self.raw.extend(names(targets)),
        }
    }

    fn content(&self, expression: &[Token<'a>]) -> Content {
        let mut filters = expression.windows(2).filter_map(|pair| match pair {
            [Token::Pipe, Token::Ident(name)] => Some(*name),
            _ => None,
        });
        let last_filter = filters.rfind(|name| !matches!(*name, "indent" | "trim"));
        let is_among = |filters: &[&str]| last_filter.is_some_and(|name| filters.contains(&name));
        let uses =
            |variables: &HashSet<&str>| names(expression).any(|name| variables.contains(name));

        if is_among(&HARMLESS_FILTERS) || !(uses(&self.raw) || uses(&self.quoted)) {
            Content::Harmless
        } else if is_among(&Guard::QUOTING_FILTERS) || !uses(&self.raw) {
            Content::Quoted
        } else {
            Content::Raw
        }
    }
}

/// Returns the variables among `tokens`, without the names of attributes and filters.
fn names<'a>(tokens: &[Token<'a>]) -> impl Iterator<Item = &'a str> {
    tokens.iter().enumerate().filter_map(|(index, token)| match (tokens[..index].last(), token) {
        (Some(Token::Dot | Token::Pipe), _) => None,
        (_, Token::Ident(name)) => Some(*name),
        _ => None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn event_data_is_followed_through_variables() {
        let source = "{% set id = data.id %}{% set own = 'web*' %}{% set text = data.text | json %}
            - tgt: {{ id | json }}
            - tgt: {{ [id] | json }}
            - tgt: {{ own }}
            - arg: [{{ text }}, {{ data.n | int }}, {{ own.data }}, {{ tag | yaml | indent(2) }}]
            - name: 'echo {{ text }}'
            {% for key, value in data.items() %}- {{ value }} {{ key }}{% endfor %}
            - match: {{ id }}";
        assert_eq!(
            refusable_prints(source),
            [(2, IN_TARGET), (6, QUOTED_TWICE), (7, UNQUOTED), (8, IN_MATCH)]
        );
    }
}
