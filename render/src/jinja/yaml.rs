//! The `yaml` filter. It gives PyYAML's output, and refuses text that PyYAML would escape or fold.

use std::collections::HashSet;

use saltern_common::{Map, Value};
use saltern_config::yaml::{emit, resolve};

use super::object::Object;
use crate::error::{Result, unsupported};

/// PyYAML breaks a line at the first chance after this column.
const WIDTH: usize = 80;
/// A key must be shorter than this, because PyYAML writes long keys in another form.
const MAX_SIMPLE_KEY: usize = 100;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Style {
    /// Collections are in brackets, as in `{a: [1, 2]}`.
    Flow,
    /// Each item has a line of its own.
    Block,
}

pub(super) fn dump(input: &Object, style: Style) -> Result<String> {
    let value = input.to_value()?;
    check_parts(input)?;

    let mut out = String::new();
    match style {
        Style::Flow => write_flow(&value, 0, &mut out)?,
        Style::Block => write_block(&value, 0, &mut out)?,
    }
    Ok(out)
}

/// Refuses a value that occurs twice, for which PyYAML writes an anchor and an alias. Also refuses
/// markup, for which Salt writes `NULL`.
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
            return unsupported(
                "`yaml` of a value that holds one list or dict twice (use `| json`)",
            );
        }
    }
    Ok(())
}

pub(super) fn is_printable_ascii(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b' '..=b'~'))
}

pub(super) fn single_quoted(text: &str) -> String {
    format!("'{}'", text.replace('\'', "''"))
}

pub(super) fn double_quoted(text: &str) -> String {
    // Each of these characters is written as a backslash and the letter at the same position.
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

fn write_flow(value: &Value, indent: usize, out: &mut String) -> Result<()> {
    let ([open, close], entries) = match value {
        Value::List(items) => (['[', ']'], list_entries(items)),
        Value::Map(map) => (['{', '}'], sorted_entries(map)?),
        // A scalar that is not indented stands alone, outside any brackets.
        _ if indent == 0 => return write_scalar(value, Style::Block, out),
        _ => return write_scalar(value, Style::Flow, out),
    };

    out.push(open);
    for (index, (key, item)) in entries.into_iter().enumerate() {
        if index > 0 {
            out.push(',');
        }
        if column(out) > WIDTH {
            new_line(indent + 2, out);
        } else if index > 0 {
            out.push(' ');
        }
        if let Some(key) = key {
            write_scalar(key, Style::Flow, out)?;
            out.push_str(": ");
        }
        write_flow(item, indent + 2, out)?;
    }
    out.push(close);
    Ok(())
}

fn write_block(value: &Value, indent: usize, out: &mut String) -> Result<()> {
    let entries = match value {
        Value::List(items) if !items.is_empty() => list_entries(items),
        Value::Map(map) if !map.is_empty() => sorted_entries(map)?,
        _ => return write_flow(value, 0, out),
    };
    for (index, (key, item)) in entries.into_iter().enumerate() {
        if index > 0 {
            new_line(indent, out);
        }
        let Some(key) = key else {
            out.push_str("- ");
            write_block(item, indent + 2, out)?;
            continue;
        };
        write_scalar(key, Style::Block, out)?;
        out.push(':');
        // A list is not indented under its key.
        let inner = if matches!(item, Value::List(_)) { indent } else { indent + 2 };
        if matches!(item, Value::List(_) | Value::Map(_)) && item.is_truthy() {
            new_line(inner, out);
        } else {
            out.push(' ');
        }
        write_block(item, inner, out)?;
    }
    Ok(())
}

/// An item of a collection, with its key if the collection is a map.
type Entry<'a> = (Option<&'a Value>, &'a Value);

fn list_entries(items: &[Value]) -> Vec<Entry<'_>> {
    items.iter().map(|item| (None, item)).collect()
}

fn sorted_entries(map: &Map) -> Result<Vec<Entry<'_>>> {
    let is_short_text =
        |key: &Value| key.as_str().is_some_and(|key| (1..MAX_SIMPLE_KEY).contains(&key.len()));
    if !map.keys().all(is_short_text) {
        return unsupported("`yaml` of a dict whose keys are not all short text (use `| json`)");
    }

    let mut entries: Vec<_> = map.iter().map(|(key, value)| (Some(key), value)).collect();
    entries.sort_by_key(|(key, _)| key.and_then(Value::as_str));
    Ok(entries)
}

fn write_scalar(value: &Value, style: Style, out: &mut String) -> Result<()> {
    let written = match value {
        Value::Nil | Value::Bool(_) | Value::Int(_) | Value::Float(_) => {
            emit(value).trim_end().into()
        }
        Value::Text(text) if !is_printable_ascii(text) => {
            return unsupported("`yaml` of text that needs escapes (use `| json`)");
        }
        Value::Text(text) if is_plain(text, style) => text.clone(),
        Value::Text(text) => single_quoted(text),
        _ => return unsupported("`yaml` of binary data"),
    };
    if written.contains(' ') && column(out) + written.len() > WIDTH {
        return unsupported("`yaml` of text that would be folded (use `| json`)");
    }
    out.push_str(&written);
    Ok(())
}

/// Whether PyYAML writes `text` without quotes.
fn is_plain(text: &str, style: Style) -> bool {
    let padded = format!("{text} ");
    let starts_with_syntax =
        ["---", "...", "- ", "? ", " "].iter().any(|start| padded.starts_with(start))
            || text.starts_with(|c| "#,[]{}&*!|>'\"%@`".contains(c));
    let has_syntax = text.ends_with(' ')
        || padded.contains(": ")
        || text.contains(" #")
        || (style == Style::Flow && text.contains(|c| ",?[]{}:".contains(c)));
    !starts_with_syntax && !has_syntax && !looks_like_date(text) && resolve(text) == Ok(text.into())
}

/// Whether `text` starts like `2024-01-31`, and then ends or goes on with a time.
fn looks_like_date(text: &str) -> bool {
    let Some((year, rest)) = text.as_bytes().split_at_checked(4) else { return false };
    let [b'-', _, _, b'-', _, _, time @ ..] = rest else { return false };
    year.iter().all(u8::is_ascii_digit) && (time.is_empty() || time.contains(&b':'))
}

fn column(out: &str) -> usize {
    out.len() - out.rfind('\n').map_or(0, |at| at + 1)
}

fn new_line(indent: usize, out: &mut String) {
    out.push('\n');
    out.push_str(&" ".repeat(indent));
}
