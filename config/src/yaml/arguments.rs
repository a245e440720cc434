//! Job arguments as people type them, read as the `salt` command reads them.

use saltern_common::{Map, Value};

use super::parse;

/// The key that marks a map in a job's `arg` as the keyword arguments.
pub(crate) const KEYWORDS_MARK: &str = "__kwarg__";

/// Turns typed words into a job's `arg`. Text is read as YAML, and `name=value` as a keyword
/// argument. The values of the keywords that `verbatim` names stay text.
pub fn job_arguments(written: &[Value], verbatim: &[Value]) -> Vec<Value> {
    let mut arguments = Vec::new();
    let mut named = Map::new();
    for argument in written {
        match argument {
            Value::Text(text) => match parse_keyword(text, verbatim) {
                Some((name, value)) => named.set(name, value),
                None => arguments.push(parse_value(text)),
            },
            Value::Map(map) if is_keywords(map) => named.extend(map.clone()),
            _ => arguments.push(argument.clone()),
        }
    }

    if !named.is_empty() {
        arguments.push(keywords(named));
    }
    arguments
}

/// Marks `named` as the keyword arguments, to be the last item of a job's `arg`.
pub fn keywords(mut named: Map) -> Value {
    named.set(KEYWORDS_MARK, true);
    named.into()
}

/// Only `true` counts, because a minion takes a map with any other mark for an ordinary argument.
fn is_keywords(argument: &Map) -> bool {
    matches!(argument.field(KEYWORDS_MARK), Value::Bool(true))
}

/// Reads `name=value`, or returns `None` if `text` is an ordinary argument. The value is YAML,
/// unless `verbatim` holds the name.
///
/// Access lists rely on this to find every keyword that a minion would, in any alphabet.
pub(crate) fn parse_keyword<'a>(text: &'a str, verbatim: &[Value]) -> Option<(&'a str, Value)> {
    let (name, value) = text.split_once('=')?;
    // Salt's regex ends in `$`, which also matches before a final newline.
    let value = value.strip_suffix('\n').unwrap_or(value);
    if !is_keyword_name(name) || value.starts_with('=') || value.contains('\n') {
        return None;
    }

    let is_verbatim = verbatim.iter().any(|kept| kept.as_str() == Some(name));
    Some((name, if is_verbatim { value.into() } else { parse_value(value) }))
}

fn is_keyword_name(name: &str) -> bool {
    name.starts_with(|c: char| !c.is_ascii_digit() && !".-".contains(c))
        && name.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c))
}

/// Reads an argument as YAML, but only where that is plainly meant. Unlike in Salt, `echo a: b # c`
/// stays as it was typed.
fn parse_value(text: &str) -> Value {
    let is_grouped_digits =
        text.contains('_') && text.trim().chars().all(|c| c == '_' || c.is_ascii_digit());
    let is_bare_syntax = matches!(text.trim(), "" | "---" | "..." | "|" | "!");
    if is_bare_syntax || is_grouped_digits || text.contains(['\t', '\r', '\n']) {
        return text.into();
    }
    match parse(text) {
        _ if text == "None" => Value::Nil,
        Ok(Value::Text(_) | Value::Nil) if text.contains('#') => text.into(),
        Ok(Value::Map(_)) if !text.starts_with('{') => text.into(),
        Ok(Value::List(_)) if !text.starts_with('[') => text.into(),
        Ok(value) => value,
        Err(_) => text.into(),
    }
}

#[cfg(test)]
mod tests {
    use saltern_common::python;

    use super::*;

    #[test]
    fn a_keyword_is_what_salt_takes_for_one() {
        assert_eq!(parse_keyword("a=1", &[]), Some(("a", 1.into())));
        assert_eq!(parse_keyword("a=1", &["a".into()]), Some(("a", "1".into())));
        assert_eq!(parse_keyword("a=1\n", &[]), Some(("a", 1.into())));
        assert_eq!(parse_keyword("_é.b-2=c=d", &[]), Some(("_é.b-2", "c=d".into())));
        assert_eq!(parse_keyword("a=", &[]), Some(("a", "".into())));
        for ordinary in ["a", "=b", "a==b", "1a=b", "-a=b", "a b=c", "a=b\nc", "{a=b}"] {
            assert_eq!(parse_keyword(ordinary, &[]), None, "{ordinary}");
        }
    }

    #[test]
    fn arguments_are_typed_as_by_salt() {
        let written = [
            "1",
            "yes",
            "a: b",
            "echo a # b",
            "[1, x]",
            "1_0",
            "a==b",
            "test=True",
            "pillar={a: 1}",
        ]
        .map(Value::from);
        let expected = "[1, True, 'a: b', 'echo a # b', [1, 'x'], '1_0', 'a==b', \
            {'test': True, 'pillar': {'a': 1}, '__kwarg__': True}]";
        assert_eq!(python::repr(&job_arguments(&written, &[]).into()), expected);
    }
}
