//! How Python compares and prints values, where Salt's results depend on it.

use std::fmt::Write;

use indexmap::IndexMap;

use crate::Value;

/// Python's `==`, under which `1`, `1.0` and `True` are the same.
pub fn equal(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Float(a), Value::Float(b)) => a == b,
        (Value::List(a), Value::List(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| equal(a, b))
        }
        (Value::Map(a), Value::Map(b)) => {
            let is_in_b = |(key, value)| dict_get(b, key).is_some_and(|other| equal(value, other));
            a.len() == b.len() && a.iter().all(is_in_b)
        }
        _ => match (whole_number(a), whole_number(b)) {
            (Some(a), Some(b)) => a == b,
            _ => a == b,
        },
    }
}

/// Looks up `key` as a Python dict does, to which `1`, `1.0` and `True` are one key.
pub fn dict_get<'a, V>(dict: &'a IndexMap<Value, V>, key: &Value) -> Option<&'a V> {
    match whole_number(key) {
        Some(number) => spellings(number).find_map(|spelling| dict.get(&spelling)),
        None => dict.get(key),
    }
}

/// Returns the key under which a Python dict would store `key`: an equal one that it already has,
/// or else `key` itself. Use it before an insert or a removal.
pub fn dict_key<V>(dict: &IndexMap<Value, V>, key: Value) -> Value {
    let Some(number) = whole_number(&key) else { return key };
    spellings(number).find(|spelling| dict.contains_key(spelling)).unwrap_or(key)
}

/// Returns the integer that `value` is exactly equal to, if there is one.
fn whole_number(value: &Value) -> Option<i128> {
    match *value {
        Value::Bool(flag) => Some(flag.into()),
        Value::Int(int) => Some(int),
        Value::Float(float) => {
            let fits = (i128::MIN as f64..i128::MAX as f64).contains(&float);
            (fits && float.fract() == 0.0).then_some(float as i128)
        }
        _ => None,
    }
}

/// Returns every value that Python takes to be equal to `number`.
fn spellings(number: i128) -> impl Iterator<Item = Value> {
    let candidates = [
        Value::Int(number),
        Value::Bool(number == 1),
        Value::Float(number as f64),
        Value::Float(-0.0),
    ];
    candidates.into_iter().filter(move |candidate| whole_number(candidate) == Some(number))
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

/// Python's `repr()` of a float.
pub fn float(number: f64) -> String {
    // Rust picks the same digits and the same points at which to use an exponent.
    let shortest = format!("{number:?}").to_lowercase();
    if let Some((digits, exponent)) = shortest.split_once('e')
        && let Ok(exponent) = exponent.parse::<i32>()
    {
        return format!("{digits}e{exponent:+03}");
    }
    shortest
}

/// Python's `repr()` of a string.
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

/// Python's `str.isprintable()`, for one character.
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
    fn equal_numbers_are_one_key_whatever_their_type() {
        let ones = [Value::Int(1), Value::Float(1.0), Value::Bool(true)];
        let zeros = [Value::Int(0), Value::Float(0.0), Value::Float(-0.0), Value::Bool(false)];
        for group in [&ones[..], &zeros] {
            for stored in group {
                let dict = map! { stored => "found" };
                for asked in group {
                    assert!(equal(stored, asked));
                    assert_eq!(dict_get(&dict, asked), Some(&"found".into()));
                    assert_eq!(dict_key(&dict, asked.clone()), *stored);
                    assert!(equal(&dict.clone().into(), &map! { asked => "found" }.into()));
                }
            }
        }
    }

    #[test]
    fn values_that_are_only_alike_are_different_keys() {
        let beyond_floats = (1 << 53) + 1;
        let pairs = [
            (Value::Int(1), Value::from("1")),
            (Value::Int(1), Value::Float(1.5)),
            (Value::Int(2), Value::Bool(true)),
            (Value::Int(2), Value::Bool(false)),
            (Value::Int(0), Value::Nil),
            (Value::Int(beyond_floats), Value::Float(beyond_floats as f64)),
            (Value::Int(i128::MAX), Value::Float(1e300)),
        ];
        for (a, b) in &pairs {
            for (stored, asked) in [(a, b), (b, a)] {
                let dict = map! { stored => "found" };
                assert!(!equal(stored, asked));
                assert_eq!(dict_get(&dict, asked), None);
                assert_eq!(dict_key(&dict, asked.clone()), *asked);
            }
        }
    }

    #[test]
    fn a_merge_takes_equal_numbers_for_one_key() {
        let mut merged = map! { 1 => "old" };
        merged.merge(map! { true => "new" }, false);
        assert_eq!(merged, map! { 1 => "new" });
    }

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
