//! Job arguments as people type them, read as the `salt` command reads them.

use saltern_common::{Map, Value};

use super::parse;

/// Text is YAML, and `NAME=VALUE` is a keyword. The keywords named in `verbatim` stay text.
pub fn job_arguments(written: &[Value], verbatim: &[Value]) -> Vec<Value> {
    let (mut arguments, mut keywords) = (Vec::new(), Map::new());
    for argument in written {
        match (argument, argument.as_str().and_then(split_keyword)) {
            (_, Some((name, value))) => keywords.set(
                name,
                if verbatim.contains(&name.into()) { value.into() } else { typed(value) },
            ),
            (Value::Text(text), None) => arguments.push(typed(text)),
            (Value::Map(map), _) if is_keywords(argument) => keywords.extend(map.clone()),
            _ => arguments.push(argument.clone()),
        }
    }
    arguments.extend((!keywords.is_empty()).then(|| self::keywords(keywords)));
    arguments
}

/// Named arguments, as the last item of a job's `arg`.
pub fn keywords(mut named: Map) -> Value {
    named.set("__kwarg__", true);
    named.into()
}

/// A minion takes a map with any other mark for an ordinary argument.
pub(crate) fn is_keywords(argument: &Value) -> bool {
    matches!(argument.field("__kwarg__"), Value::Bool(true))
}

/// Access lists rely on this finding every keyword that a minion would, in any script.
fn split_keyword(text: &str) -> Option<(&str, &str)> {
    let (name, value) = text.split_once('=')?;
    let value = value.strip_suffix('\n').unwrap_or(value);
    let is_name = name.starts_with(|c: char| !c.is_ascii_digit() && !".-".contains(c))
        && name.chars().all(|c| c.is_alphanumeric() || "_.-".contains(c));
    (is_name && !value.starts_with('=') && !value.contains('\n')).then_some((name, value))
}

/// An argument is YAML only where that is plainly meant. Unlike Salt, `echo a: b # c` stays as typed.
fn typed(text: &str) -> Value {
    let is_grouped_digits =
        text.contains('_') && text.trim().chars().all(|c| c == '_' || c.is_ascii_digit());
    if matches!(text.trim(), "" | "---" | "..." | "|" | "!")
        || is_grouped_digits
        || text.contains(['\t', '\r', '\n'])
    {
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
        let expected = "[1, True, 'a: b', 'echo a # b', [1, 'x'], '1_0', 'a==b', {'test': True, 'pillar': {'a': 1}, '__kwarg__': True}]";
        assert_eq!(python::repr(&job_arguments(&written, &[]).into()), expected);
    }
}
