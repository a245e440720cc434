//! How Python compares and prints values, where Salt's results depend on it.

use std::fmt::Write;

use crate::Value;

/// Python's `==`, under which `1`, `1.0` and `True` are the same.
pub fn equal(a: &Value, b: &Value) -> bool {
    let number = |value: &Value| match value {
        Value::Bool(flag) => Some(f64::from(*flag)),
        Value::Int(int) => Some(*int as f64),
        Value::Float(float) => Some(*float),
        _ => None,
    };
    match (a, b) {
        (Value::Int(a), Value::Int(b)) => a == b,
        (Value::List(a), Value::List(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| equal(a, b))
        }
        (Value::Map(a), Value::Map(b)) => {
            a.len() == b.len() && a.iter().all(|(key, a)| b.get(key).is_some_and(|b| equal(a, b)))
        }
        _ => number(a).zip(number(b)).map_or_else(|| a == b, |(a, b)| a == b),
    }
}

/// Python's `str()`.
pub fn str(value: &Value) -> String {
    value.as_str().map_or_else(|| repr(value), str::to_owned)
}

/// Python's `repr()`.
pub fn repr(value: &Value) -> String {
    match value {
        Value::Nil => "None".into(),
        Value::Bool(flag) => if *flag { "True" } else { "False" }.into(),
        Value::Int(number) => number.to_string(),
        Value::Float(number) => float(*number),
        Value::Text(text) => quote(text),
        Value::Bytes(bytes) => format!("b'{}'", bytes.escape_ascii()),
        Value::Ext(_, bytes) => format!("b'{}'", bytes.escape_ascii()),
        Value::List(items) => {
            format!("[{}]", items.iter().map(repr).collect::<Vec<_>>().join(", "))
        }
        Value::Map(map) => {
            let entries: Vec<_> =
                map.iter().map(|(key, value)| format!("{}: {}", repr(key), repr(value))).collect();
            format!("{{{}}}", entries.join(", "))
        }
    }
}

pub fn float(number: f64) -> String {
    // Rust picks the same digits and the same points at which to use an exponent.
    let shortest = format!("{number:?}").to_lowercase();
    match shortest
        .split_once('e')
        .and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?)))
    {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => shortest,
    }
}

pub fn quote(text: &str) -> String {
    let mark = if text.contains('\'') && !text.contains('"') { '"' } else { '\'' };
    let mut out = String::from(mark);
    for character in text.chars() {
        let code = u32::from(character);
        let _ = match character {
            '\\' | '\n' | '\r' | '\t' => write!(out, "{}", character.escape_default()),
            _ if character == mark => write!(out, "\\{mark}"),
            _ if is_printable(character) => write!(out, "{character}"),
            _ if code <= 0xff => write!(out, "\\x{code:02x}"),
            _ if code <= 0xffff => write!(out, "\\u{code:04x}"),
            _ => write!(out, "\\U{code:08x}"),
        };
    }
    out.push(mark);
    out
}

pub(crate) fn is_printable(character: char) -> bool {
    if character.is_ascii() {
        return !character.is_ascii_control();
    }
    // The standard library has the same table. The leading letter keeps combining marks unescaped.
    format!("a{character}").escape_debug().count() == 2
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::map;

    #[test]
    fn floats_print_as_in_python() {
        let printed = [1.0, 1e15, 1e16, 0.0001, 0.00001, 1.5e300, f64::NAN].map(float);
        assert_eq!(
            printed,
            ["1.0", "1000000000000000.0", "1e+16", "0.0001", "1e-05", "1.5e+300", "nan"]
        );
    }

    #[test]
    fn collections_print_as_in_python() {
        let value =
            map! { "it's" => vec![Value::Nil, true.into(), "e\u{301}\n\u{a0}".into()] }.into();
        assert_eq!(repr(&value), "{\"it's\": [None, True, 'e\u{301}\\n\\xa0']}");
    }
}
