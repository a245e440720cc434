//! Writes YAML that both Salt and [`parse`](super::parse) read back as the same value.

use saltern_common::text::printable;
use saltern_common::{Value, crypto, python};

use super::resolve;

/// YAML takes a longer key only after a `?`.
const MAX_SIMPLE_KEY: usize = 128;

pub fn emit(value: &Value) -> String {
    let mut out = String::new();
    block(value, "", "", &mut out);
    out
}

/// Writes `value` in block style. Its first line starts with `first`, and the others with `indent`.
fn block(value: &Value, first: &str, indent: &str, out: &mut String) {
    let deeper = format!("{indent}  ");
    let lead = |index| if index == 0 { first } else { indent };
    match value {
        Value::List(items) if !items.is_empty() => {
            for (index, item) in items.iter().enumerate() {
                block(item, &format!("{}- ", lead(index)), &deeper, out);
            }
        }
        Value::Map(map) if !map.is_empty() => {
            for (index, (key, value)) in map.iter().enumerate() {
                let key = match inline(key) {
                    key if key.len() > MAX_SIMPLE_KEY => {
                        format!("{}? {key}\n{indent}:", lead(index))
                    }
                    key => format!("{}{key}:", lead(index)),
                };
                let is_nested =
                    matches!(value, Value::List(_) | Value::Map(_)) && value.is_truthy();
                let start = if is_nested { format!("{key}\n{deeper}") } else { key + " " };
                block(value, &start, &deeper, out);
            }
        }
        _ => out.extend([first, &inline(value), "\n"]),
    }
}

fn inline(value: &Value) -> String {
    match value {
        Value::Nil => "null".into(),
        Value::Bool(flag) => flag.to_string(),
        Value::Int(int) => int.to_string(),
        Value::Float(float) => match python::float(*float) {
            digits if !float.is_finite() => digits.replace("inf", ".inf").replace("nan", ".nan"),
            digits if !digits.contains('.') => digits.replace('e', ".0e"),
            digits => digits,
        },
        Value::Text(text) if needs_no_quotes(text) => text.clone(),
        Value::Text(text) => quoted(text),
        Value::Bytes(bytes) => format!("!!binary \"{}\"", crypto::base64(bytes)),
        Value::Ext(_, bytes) => quoted(&String::from_utf8_lossy(bytes)),
        Value::List(_) => "[]".into(),
        Value::Map(_) => "{}".into(),
    }
}

fn needs_no_quotes(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphanumeric() || "/_".contains(c))
        && text.chars().all(|c| c.is_ascii_alphanumeric() || " /_-.@*,()=+:".contains(c))
        && !text.ends_with([' ', ':'])
        && !text.contains(": ")
        && resolve(text) == Ok(text.into())
}

fn quoted(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' | '\n' | '\t' | '\r' => c.escape_default().to_string(),
        _ if printable(&c.to_string()).chars().count() == 1 => c.to_string(),
        _ if c <= '\u{ffff}' => format!("\\u{:04x}", u32::from(c)),
        _ => format!("\\U{:08x}", u32::from(c)),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::yaml::parse;

    fn scalars() -> impl Strategy<Value = Value> {
        prop_oneof![
            Just(Value::Nil),
            any::<bool>().prop_map(Value::from),
            any::<i64>().prop_map(Value::from),
            any::<f64>().prop_map(Value::from),
            "[a-z0-9:#. _=<-]{0,5}|.{0,4}|x{1100}|no|\n".prop_map(Value::from),
            prop::collection::vec(any::<u8>(), 1..5).prop_map(Value::from),
        ]
    }

    fn values() -> impl Strategy<Value = Value> {
        scalars().prop_recursive(4, 32, 4, |inner| {
            let keys = "[a-z0-9:<=]{0,3}|x{1100}".prop_map(Value::from);
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..4).prop_map(Value::List),
                prop::collection::vec((keys, inner), 0..4)
                    .prop_map(|entries| Value::Map(entries.into_iter().collect())),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            cases: 1000,
            ..ProptestConfig::default()
        })]

        #[test]
        fn what_is_written_reads_back_the_same(value in values()) {
            prop_assert_eq!(parse(&emit(&value)), Ok(value));
        }
    }
}
