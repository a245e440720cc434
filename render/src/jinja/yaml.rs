//! The `yaml` filter: PyYAML's output, for as long as no text has to be escaped or folded.

use std::collections::HashSet;

use saltern_common::Value;
use saltern_config::yaml::{emit, resolve};

use super::object::Object;
use crate::error::{Result, outside};

/// PyYAML breaks a line at the first chance after this column.
const WIDTH: usize = 80;
const MAX_SIMPLE_KEY: usize = 100;

pub(super) fn dump(input: &Object, flow_style: bool) -> Result<String> {
    let value = &input.to_value()?;
    check_parts(input)?;
    let mut out = String::new();
    if flow_style {
        flow(value, 0, &mut out)?
    } else {
        block(value, 0, &mut out)?
    }
    Ok(out)
}

/// PyYAML writes an anchor and an alias for a value that occurs twice, and `NULL` for a kind of text that it does not know.
fn check_parts(input: &Object) -> Result<()> {
    let mut addresses = HashSet::new();
    let mut tuples = HashSet::new();
    for part in input.descendants()? {
        let is_first = match &part {
            Object::Markup(_) => return part.refuse("`yaml`"),
            // Python makes one tuple of equal literals.
            Object::Tuple(items) => items.is_empty() || tuples.insert(part.to_value()?),
            _ => part.address().is_none_or(|address| addresses.insert(address)),
        };
        if !is_first {
            return outside("`yaml` of a value that holds one list or dict twice (use `| json`)");
        }
    }
    Ok(())
}

pub(super) fn double_quoted(text: &str) -> String {
    const ESCAPED: &str = "\0\x07\x08\t\n\x0b\x0c\r\x1b\"\\\u{85}\u{a0}\u{2028}\u{2029}";
    const LETTERS: &[u8] = b"0abtnvfre\"\\N_LP";
    let escape = |c: char| match (ESCAPED.chars().position(|known| known == c), u32::from(c)) {
        (Some(index), _) => format!("\\{}", char::from(LETTERS[index])),
        (_, 0x20..=0x7e) => c.into(),
        (_, code @ ..=0xff) => format!("\\x{code:02X}"),
        (_, code @ ..=0xffff) => format!("\\u{code:04X}"),
        (_, code) => format!("\\U{code:08X}"),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

fn flow(value: &Value, indent: usize, out: &mut String) -> Result<()> {
    let (brackets, entries) = match value {
        Value::List(items) => (["[", "]"], items.iter().map(|item| (None, item)).collect()),
        Value::Map(_) => (["{", "}"], sorted(value)?),
        _ => return scalar(value, indent > 0, out),
    };
    out.push_str(brackets[0]);
    for (index, (key, item)) in entries.into_iter().enumerate() {
        out.extend((index > 0).then_some(','));
        if column(out) > WIDTH {
            new_line(indent + 2, out);
        } else if index > 0 {
            out.push(' ');
        }
        if let Some(key) = key {
            scalar(key, true, out)?;
            out.push_str(": ");
        }
        flow(item, indent + 2, out)?;
    }
    out.push_str(brackets[1]);
    Ok(())
}

fn block(value: &Value, indent: usize, out: &mut String) -> Result<()> {
    let entries = match value {
        Value::List(items) if !items.is_empty() => items.iter().map(|item| (None, item)).collect(),
        Value::Map(map) if !map.is_empty() => sorted(value)?,
        _ => return flow(value, 0, out),
    };
    for (index, (key, item)) in entries.into_iter().enumerate() {
        if index > 0 {
            new_line(indent, out);
        }
        let Some(key) = key else {
            out.push_str("- ");
            block(item, indent + 2, out)?;
            continue;
        };
        scalar(key, false, out)?;
        out.push(':');
        // A list is not indented under its key.
        let inner = if matches!(item, Value::List(_)) { indent } else { indent + 2 };
        if matches!(item, Value::List(_) | Value::Map(_)) && item.is_truthy() {
            new_line(inner, out)
        } else {
            out.push(' ')
        }
        block(item, inner, out)?;
    }
    Ok(())
}

fn sorted(map: &Value) -> Result<Vec<(Option<&Value>, &Value)>> {
    let mut entries: Vec<_> = map
        .as_map()
        .into_iter()
        .flat_map(|map| map.iter())
        .map(|(key, value)| (Some(key), value))
        .collect();
    if !entries.iter().all(|(key, _)| {
        key.and_then(Value::as_str).is_some_and(|key| (1..MAX_SIMPLE_KEY).contains(&key.len()))
    }) {
        return outside("`yaml` of a dict whose keys are not all short text (use `| json`)");
    }
    entries.sort_by_key(|(key, _)| key.and_then(Value::as_str));
    Ok(entries)
}

fn scalar(value: &Value, in_flow: bool, out: &mut String) -> Result<()> {
    let written = match value {
        Value::Nil | Value::Bool(_) | Value::Int(_) | Value::Float(_) => {
            emit(value).trim_end().into()
        }
        Value::Text(text) if !text.bytes().all(|byte| matches!(byte, b' '..=b'~')) => {
            return outside("`yaml` of text that needs escapes (use `| json`)");
        }
        Value::Text(text) if is_plain(text, in_flow) => text.clone(),
        Value::Text(text) => format!("'{}'", text.replace('\'', "''")),
        _ => return outside("`yaml` of binary data"),
    };
    if written.contains(' ') && column(out) + written.len() > WIDTH {
        return outside("`yaml` of text that would be folded (use `| json`)");
    }
    out.push_str(&written);
    Ok(())
}

fn is_plain(text: &str, in_flow: bool) -> bool {
    let padded = format!("{text} ");
    let starts_oddly =
        ["---", "...", "- ", "? ", " "].iter().any(|start| padded.starts_with(start))
            || text.starts_with(|c| "#,[]{}&*!|>'\"%@`".contains(c));
    let is_date = matches!(text.as_bytes(), [a, b, c, d, b'-', _, _, b'-', _, _, rest @ ..] if [a, b, c, d].iter().all(|digit| digit.is_ascii_digit())
        && (rest.is_empty() || rest.contains(&b':')));
    let has_syntax = text.ends_with(' ')
        || padded.contains(": ")
        || text.contains(" #")
        || (in_flow && text.contains(|c| ",?[]{}:".contains(c)));
    !starts_oddly && !has_syntax && !is_date && resolve(text) == Ok(text.into())
}

fn column(out: &str) -> usize {
    out.len() - out.rfind('\n').map_or(0, |at| at + 1)
}

fn new_line(indent: usize, out: &mut String) {
    out.push('\n');
    out.push_str(&" ".repeat(indent));
}
