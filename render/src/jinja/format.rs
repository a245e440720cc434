//! Turning values into text: Python's `%` and `str.format`, and its JSON.

use saltern_common::{Value, python};

use super::arguments::Arguments;
use super::budget::check_size;
use super::object::Object;
use super::{operators, sequences};
use crate::error::{Error, Result, outside};

/// Takes `%s`, `%d`, `%x` and `%f`, with a name, `-` or `0`, a width and a precision.
pub(super) fn percent(template: &str, values: &Object) -> Result<String> {
    let mut unused =
        if let Object::Tuple(values) = values { values.to_vec() } else { vec![values.clone()] }
            .into_iter();
    let (mut out, mut rest) = (String::new(), template);
    while let Some((before, after)) = rest.split_once('%') {
        out.push_str(before);
        if let Some(after) = after.strip_prefix('%') {
            out.push('%');
            rest = after;
            continue;
        }
        let (value, after) = match after.strip_prefix('(').and_then(|named| named.split_once(')')) {
            Some((name, after)) => {
                (values.as_dict().and_then(|_| sequences::item(values, &name.into()))?, after)
            }
            None => {
                (unused.next().ok_or_else(|| Error::new("too few values for the format"))?, after)
            }
        };
        let end = after
            .find(|c: char| c.is_ascii_alphabetic())
            .ok_or_else(|| Error::outside("this format"))?;
        let (align, spec) = after[..=end]
            .strip_prefix('-')
            .map_or(('>', &after[..=end]), |spec| ('<', spec.trim_start_matches('0')));
        out.push_str(&field(
            &value,
            if spec.ends_with('s') { spec.trim_start_matches('0') } else { spec },
            align,
        )?);
        check_size(out.len())?;
        rest = &after[end + 1..];
    }
    match (unused.next(), values) {
        (None, _) | (_, Object::Dict(_)) => Ok(out + rest),
        _ => outside("a format with values left over"),
    }
}

/// Takes `{}`, `{0}` and `{name}`, with a width, a precision and `d`, `x` or `f`.
pub(super) fn braces(template: &str, arguments: &Arguments) -> Result<String> {
    let (mut out, mut rest) = (String::new(), template);
    let (mut next, mut numbered) = (0, false);
    while let Some(at) = rest.find(['{', '}']) {
        let (brace, after) = rest[at..].split_at(1);
        out.push_str(&rest[..at]);
        if let Some(after) = after.strip_prefix(brace) {
            out.push_str(brace);
            rest = after;
            continue;
        }
        let (inside, after) = after
            .split_once('}')
            .filter(|_| brace == "{")
            .ok_or_else(|| Error::new("a lone brace in a format"))?;
        let (name, spec) = inside.split_once(':').unwrap_or((inside, ""));
        let value = match name.parse::<usize>() {
            Ok(index) => arguments.positional.get(index).inspect(|_| numbered = true),
            Err(_) if name.is_empty() => arguments.positional.get(next).inspect(|_| next += 1),
            Err(_) => {
                arguments.named.iter().find(|(known, _)| known == name).map(|(_, value)| value)
            }
        };
        out.push_str(&match value.filter(|_| !(numbered && next > 0)) {
            Some(value) if spec.is_empty() => value.to_text()?.to_string(),
            Some(value @ Object::Int(_)) if spec.ends_with(['d', 'x', 'f']) => {
                field(value, spec, '>')?
            }
            Some(value @ Object::Int(_)) => field(value, &format!("{spec}d"), '>')?,
            Some(value @ Object::Float(_)) if spec.ends_with('f') => field(value, spec, '>')?,
            _ => return outside("this format"),
        });
        check_size(out.len())?;
        rest = after;
    }
    Ok(out + rest)
}

/// `spec` is `[0][width][.precision]type`.
fn field(value: &Object, spec: &str, align: char) -> Result<String> {
    let (numbers, kind) = spec.split_at(spec.len() - 1);
    let (width, precision) = numbers
        .split_once('.')
        .map_or((numbers, None), |(width, precision)| (width, Some(precision)));
    let number = |digits: &str| match digits.parse::<u16>() {
        _ if digits.is_empty() => Ok(0),
        Ok(number) if !digits.starts_with('+') => Ok(usize::from(number)),
        _ => outside("this format"),
    };
    let text = match (kind, precision) {
        ("s", None) => value.to_text()?.to_string(),
        ("d" | "i", None) => value.as_int()?.to_string(),
        ("x", None) if value.as_int()? >= 0 => format!("{:x}", value.as_int()?),
        ("f", _) if operators::as_float(value)?.is_finite() => {
            format!("{:.*}", precision.map_or(Ok(6), number)?, operators::as_float(value)?)
        }
        _ => return outside("this format"),
    };
    if width.starts_with('0') {
        pad(&text, '0', '=', number(width)?)
    } else {
        pad(&text, ' ', align, number(width)?)
    }
}

/// `align` is Python's: `<`, `>`, or `=` to pad after a sign.
pub(super) fn pad(text: &str, fill: char, align: char, width: usize) -> Result<String> {
    check_size(width)?;
    let padding = fill.to_string().repeat(width.saturating_sub(text.chars().count()));
    let (before, after) = text.split_at(match align {
        '<' => text.len(),
        '=' => usize::from(text.starts_with(['+', '-'])),
        _ => 0,
    });
    Ok([before, &padding, after].concat())
}

/// As `json.dumps` writes it on one line.
pub(super) fn json(value: &Value, sort_keys: bool, ascii_only: bool) -> Result<String> {
    let nested = |value| json(value, sort_keys, ascii_only);
    Ok(match value {
        Value::Nil | Value::Bool(_) => value.to_json().to_string(),
        Value::Int(int) => int.to_string(),
        Value::Float(float) if float.is_finite() => python::float(*float),
        Value::Text(_) => {
            let escape = |c: char| match ascii_only && c > '~' {
                true => c
                    .encode_utf16(&mut [0; 2])
                    .iter()
                    .map(|unit| format!("\\u{unit:04x}"))
                    .collect(),
                false => c.to_string(),
            };
            value.to_json().to_string().chars().map(escape).collect()
        }
        Value::List(items) => {
            format!("[{}]", items.iter().map(nested).collect::<Result<Vec<_>>>()?.join(", "))
        }
        Value::Map(map) if map.keys().all(|key| key.as_str().is_some()) => {
            let mut entries: Vec<_> = map.iter().collect();
            entries.sort_by_key(|(key, _)| key.as_str().filter(|_| sort_keys));
            let entries = entries
                .into_iter()
                .map(|(key, value)| Ok(format!("{}: {}", nested(key)?, nested(value)?)));
            format!("{{{}}}", entries.collect::<Result<Vec<_>>>()?.join(", "))
        }
        _ => {
            return outside("JSON with binary data, an infinite number, or a key that is not text");
        }
    })
}
