//! What type an unquoted scalar has.

use saltern_common::{Value, crypto};

pub(super) const UNKNOWN_TAG: &str =
    "this YAML tag is not supported; if the `!` belongs to the text, put the text in quotes";

/// Returns the value of an unquoted scalar.
pub fn resolve(text: &str) -> Result<Value, &'static str> {
    Ok(match text {
        "" | "~" | "null" | "Null" | "NULL" => Value::Nil,
        "yes" | "Yes" | "YES" | "true" | "True" | "TRUE" | "on" | "On" | "ON" => true.into(),
        "no" | "No" | "NO" | "false" | "False" | "FALSE" | "off" | "Off" | "OFF" => false.into(),
        ".nan" | ".NaN" | ".NAN" => f64::NAN.into(),
        "=" | "<<" => {
            return Err("YAML gives `=` and `<<` a meaning of their own; put this one in quotes");
        }
        _ if text.starts_with(|c: char| c.is_ascii_digit() || "+-.".contains(c)) => {
            number(text)?.unwrap_or_else(|| text.into())
        }
        _ => text.into(),
    })
}

/// Returns the value of a scalar that has a tag such as `!!str`.
pub(super) fn tagged(tag: Option<&str>, text: &str) -> Result<Value, &'static str> {
    match (tag, resolve(text)) {
        (Some("str"), _) => Ok(text.into()),
        (Some("binary"), _) => {
            crypto::from_base64(text).map(Value::Bytes).ok_or("this `!!binary` is not base64")
        }
        (Some("float"), Ok(Value::Int(int))) => Ok((int as f64).into()),
        (Some("null"), Ok(value @ Value::Nil))
        | (Some("bool"), Ok(value @ Value::Bool(_)))
        | (Some("int"), Ok(value @ Value::Int(_)))
        | (Some("float"), Ok(value @ Value::Float(_))) => Ok(value),
        _ => Err(UNKNOWN_TAG),
    }
}

/// Returns `None` if `text` is not spelt as a number.
fn number(text: &str) -> Result<Option<Value>, &'static str> {
    let unsigned = text.strip_prefix(['+', '-']).unwrap_or(text);
    let signed = unsigned.len() < text.len();
    let negative = text.starts_with('-');
    if let Some(magnitude) = float(unsigned, signed) {
        return Ok(Some(Value::Float(if negative { -magnitude } else { magnitude })));
    }

    let (digits, radix) = match unsigned.as_bytes() {
        [b'0', b'b', _, ..] => (&unsigned[2..], 2),
        [b'0', b'x', _, ..] => (&unsigned[2..], 16),
        // Salt drops leading zeros before the number is read, but not after a sign.
        [b'0', ..] if signed && is_digits(unsigned, 8) => (unsigned, 8),
        [b'0', ..] if is_digits(unsigned, 8) => match unsigned.trim_start_matches('0') {
            "" => ("0", 10),
            rest => (rest, if rest.trim_start_matches('_').starts_with('0') { 8 } else { 10 }),
        },
        [b'1'..=b'9', ..] => (unsigned, 10),
        _ => return Ok(None),
    };
    let (digits, places) = if radix == 10 { split_base_60(digits) } else { (digits, Vec::new()) };
    if !is_digits(digits, radix) {
        return Ok(None);
    }

    let plain = digits.replace('_', "");
    if plain.is_empty() {
        return Err("this reads as a malformed number; put it in quotes");
    }

    let add_place = |sum: i128, place: &u8| sum.checked_mul(60)?.checked_add((*place).into());
    let head = i128::from_str_radix(&plain, radix).ok();
    match head.and_then(|head| places.iter().try_fold(head, add_place)) {
        Some(magnitude) => Ok(Some(Value::Int(if negative { -magnitude } else { magnitude }))),
        // Salt sends a number this large as its decimal digits.
        None if radix == 10 && places.is_empty() => {
            Ok(Some(format!("{}{plain}", if negative { "-" } else { "" }).into()))
        }
        None => Err("this number has more than 127 bits; put it in quotes"),
    }
}

fn float(unsigned: &str, signed: bool) -> Option<f64> {
    if matches!(unsigned, ".inf" | ".Inf" | ".INF") {
        return Some(f64::INFINITY);
    }
    let (whole, rest) = unsigned.split_once('.')?;
    let (fraction, exponent) = rest.split_at(rest.find(['e', 'E']).unwrap_or(rest.len()));
    let (whole, places) = split_base_60(whole);
    let starts_with_digit = |text: &str| text.starts_with(|c: char| c.is_ascii_digit());
    let has_digits = if whole.is_empty() {
        !signed && places.is_empty() && starts_with_digit(fraction)
    } else {
        starts_with_digit(whole)
    };
    // An exponent needs its sign: `1.0e3` is text.
    let exponent_fits = exponent.is_empty()
        || (places.is_empty() && exponent[1..].starts_with(['+', '-']) && !exponent.contains('_'));
    if !has_digits || !exponent_fits || !is_digits(whole, 10) || !is_digits(fraction, 10) {
        return None;
    }

    let parse = |text: String| text.replace('_', "").parse::<f64>().ok();
    let Some((last, middle)) = places.split_last() else { return parse(unsigned.into()) };
    let minutes =
        middle.iter().fold(parse(whole.into())?, |sum, part| sum * 60.0 + f64::from(*part));
    Some(minutes * 60.0 + parse(format!("{last}.{fraction}"))?)
}

/// Splits base-60 `1:30:05` into its head and its further places, if that is what it is.
fn split_base_60(text: &str) -> (&str, Vec<u8>) {
    let place = |part: &str| {
        part.parse().ok().filter(|place| *place < 60 && part.len() <= 2 && !part.starts_with('+'))
    };
    let Some((head, rest)) = text.split_once(':') else { return (text, Vec::new()) };
    match rest.split(':').map(place).collect() {
        Some(places) => (head, places),
        None => (text, Vec::new()),
    }
}

fn is_digits(text: &str, radix: u32) -> bool {
    text.chars().all(|c| c == '_' || c.is_digit(radix))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn scalars_have_salts_types() {
        let ints = [
            ("0644", 644),
            ("-010", -8),
            ("0x1F", 31),
            ("1_000", 1000),
            ("22:22", 1342),
            ("000", 0),
        ];
        for (text, int) in ints {
            assert_eq!(resolve(text), Ok(Value::Int(int)), "{text}");
        }
        for (text, float) in [("1.", 1.0), (".5", 0.5), ("-1.5e+3", -1500.0), ("1:30.5", 90.5)] {
            assert_eq!(resolve(text), Ok(Value::Float(float)), "{text}");
        }
        for text in [
            "y",
            "089",
            "1e3",
            "1.0e3",
            "1.2.3",
            "80:80",
            "2026-01-01",
            "-",
            ".",
            "-.5",
            "0o7",
            "00:30",
        ] {
            assert_eq!(resolve(text), Ok(text.into()), "{text}");
        }
    }
}
