//! Turning values into text: Python's `%` and `str.format`, and its JSON.

use saltern_common::{Value, python};

use super::arguments::Arguments;
use super::budget::check_size;
use super::lookup;
use super::object::Object;
use crate::error::{Error, Result, unsupported};

/// Where a value goes in a field that is wider than it.
#[derive(Clone, Copy)]
pub(super) enum Align {
    Left,
    Right,
    /// The padding goes between the sign and the digits.
    AfterSign,
}

/// Formats as Python's `%` does. It takes `%s`, `%d`, `%x` and `%f`, with a name, `-` or `0`, a
/// width and a precision.
pub(super) fn percent(template: &str, values: &Object) -> Result<String> {
    let mut unused = match values {
        Object::Tuple(values) => values.iter(),
        value => std::slice::from_ref(value).iter(),
    };
    let mut out = String::new();
    let mut rest = template;

    while let Some((before, after)) = rest.split_once('%') {
        out.push_str(before);
        rest = after;
        if let Some(after) = rest.strip_prefix('%') {
            out.push('%');
            rest = after;
            continue;
        }

        let value = match rest.strip_prefix('(').and_then(|named| named.split_once(')')) {
            Some((name, after)) => {
                rest = after;
                values.as_dict()?;
                lookup::item(values, &name.into())?
            }
            None => match unused.next() {
                Some(value) => value.clone(),
                None => return Err(Error::new("too few values for the format")),
            },
        };
        let Some(end) = rest.find(|c: char| c.is_ascii_alphabetic()) else {
            return unsupported("this format");
        };
        out.push_str(&percent_field(&value, &rest[..=end])?);
        check_size(out.len())?;
        rest = &rest[end + 1..];
    }

    if unused.next().is_some() && !matches!(values, Object::Dict(_)) {
        return unsupported("a format with values left over");
    }
    Ok(out + rest)
}

/// Python ignores the flag `0` after `-`, and for text.
fn percent_field(value: &Object, spec: &str) -> Result<String> {
    match spec.strip_prefix('-') {
        Some(spec) => field(value, spec.trim_start_matches('0'), Align::Left),
        None if spec.ends_with('s') => field(value, spec.trim_start_matches('0'), Align::Right),
        None => field(value, spec, Align::Right),
    }
}

/// Formats as Python's `str.format` does. It takes `{}`, `{0}` and `{name}`, with a width, a
/// precision and `d`, `x` or `f`.
pub(super) fn braces(template: &str, arguments: &Arguments) -> Result<String> {
    let mut out = String::new();
    let mut rest = template;
    let mut next_index = 0;
    let mut has_numbered_field = false;

    while let Some(at) = rest.find(['{', '}']) {
        let (brace, after) = rest[at..].split_at(1);
        out.push_str(&rest[..at]);
        if let Some(after) = after.strip_prefix(brace) {
            out.push_str(brace);
            rest = after;
            continue;
        }

        let ("{", Some((inside, after))) = (brace, after.split_once('}')) else {
            return Err(Error::new("a lone brace in a format"));
        };
        let (name, spec) = inside.split_once(':').unwrap_or((inside, ""));
        let value = if let Ok(index) = name.parse::<usize>() {
            has_numbered_field = true;
            arguments.positional.get(index)
        } else if name.is_empty() {
            next_index += 1;
            arguments.positional.get(next_index - 1)
        } else {
            arguments.named.iter().find(|(known, _)| known == name).map(|(_, value)| value)
        };

        // Python does not allow `{}` and `{0}` in one format.
        let mixes_numbering = has_numbered_field && next_index > 0;
        match value {
            Some(value) if !mixes_numbering => out.push_str(&brace_field(value, spec)?),
            _ => return unsupported("this format"),
        }
        check_size(out.len())?;
        rest = after;
    }
    Ok(out + rest)
}

fn brace_field(value: &Object, spec: &str) -> Result<String> {
    match value {
        _ if spec.is_empty() => Ok(value.to_text()?.to_string()),
        Object::Int(_) if spec.ends_with(['d', 'x', 'f']) => field(value, spec, Align::Right),
        Object::Int(_) => field(value, &format!("{spec}d"), Align::Right),
        Object::Float(_) if spec.ends_with('f') => field(value, spec, Align::Right),
        _ => unsupported("this format"),
    }
}

/// Formats one value by `spec`, which is `[0][width][.precision]type`.
fn field(value: &Object, spec: &str, align: Align) -> Result<String> {
    let (numbers, kind) = spec.split_at(spec.len() - 1);
    let (width, precision) = match numbers.split_once('.') {
        Some((width, precision)) => (width, Some(precision)),
        None => (numbers, None),
    };
    let number = |digits: &str| match digits.parse::<u16>() {
        _ if digits.is_empty() => Ok(0),
        Ok(number) if !digits.starts_with('+') => Ok(usize::from(number)),
        _ => unsupported("this format"),
    };

    let text = match (kind, precision) {
        ("s", None) => value.to_text()?.to_string(),
        ("d" | "i", None) => value.as_int()?.to_string(),
        ("x", None) if value.as_int()? >= 0 => format!("{:x}", value.as_int()?),
        ("f", _) if value.as_float()?.is_finite() => {
            let precision = precision.map_or(Ok(6), number)?;
            format!("{:.precision$}", value.as_float()?)
        }
        _ => return unsupported("this format"),
    };

    if width.starts_with('0') {
        pad(&text, '0', Align::AfterSign, number(width)?)
    } else {
        pad(&text, ' ', align, number(width)?)
    }
}

pub(super) fn pad(text: &str, fill: char, align: Align, width: usize) -> Result<String> {
    check_size(width)?;
    let padding = fill.to_string().repeat(width.saturating_sub(text.chars().count()));
    let padding_at = match align {
        Align::Left => text.len(),
        Align::AfterSign if text.starts_with(['+', '-']) => 1,
        Align::AfterSign | Align::Right => 0,
    };
    let (before, after) = text.split_at(padding_at);
    Ok([before, &padding, after].concat())
}

/// The options of `json.dumps`. The default is Python's own.
#[derive(Clone, Copy)]
pub(super) struct JsonOptions {
    pub(super) sort_keys: bool,
    pub(super) ensure_ascii: bool,
}

impl Default for JsonOptions {
    fn default() -> Self {
        Self { sort_keys: false, ensure_ascii: true }
    }
}

/// Writes `value` on one line, as `json.dumps` does.
pub(super) fn json(value: &Value, options: JsonOptions) -> Result<String> {
    let nested = |value| json(value, options);
    Ok(match value {
        Value::Int(int) => int.to_string(),
        Value::Float(float) if float.is_finite() => python::float(*float),
        Value::Text(_) if options.ensure_ascii => escape_beyond_ascii(&value.to_json().to_string()),
        Value::Nil | Value::Bool(_) | Value::Text(_) => value.to_json().to_string(),
        Value::List(items) => {
            let items = items.iter().map(nested).collect::<Result<Vec<_>>>()?;
            format!("[{}]", items.join(", "))
        }
        Value::Map(map) if map.keys().all(|key| key.as_str().is_some()) => {
            let mut entries: Vec<_> = map.iter().collect();
            if options.sort_keys {
                entries.sort_by_key(|(key, _)| key.as_str());
            }
            let entry = |(key, value)| Ok(format!("{}: {}", nested(key)?, nested(value)?));
            let entries = entries.into_iter().map(entry).collect::<Result<Vec<_>>>()?;
            format!("{{{}}}", entries.join(", "))
        }
        _ => {
            return unsupported(
                "JSON with binary data, an infinite number, or a key that is not text",
            );
        }
    })
}

fn escape_beyond_ascii(json: &str) -> String {
    let mut out = String::with_capacity(json.len());
    for character in json.chars() {
        if character <= '~' {
            out.push(character);
            continue;
        }
        for unit in character.encode_utf16(&mut [0; 2]) {
            out.push_str(&format!("\\u{unit:04x}"));
        }
    }
    out
}
