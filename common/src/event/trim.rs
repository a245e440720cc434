//! Makes an event's data fit its limit. As in Salt, values go and keys stay.

use std::cmp::Reverse;

use super::TRIMMED;
use crate::{Map, Value, msgpack};

/// An event whose keys alone are over its limit is still sent with all of them, up to this size.
const MAX_WITH_KEYS: usize = 16 << 20;
/// Salt trims what is larger than each of these percentages of the limit in turn.
const SALT_STEPS: [usize; 5] = [50, 40, 30, 20, 10];
/// Listeners cannot place an event without these, so they stay if they are short.
const ESSENTIAL: [&str; 6] = ["_stamp", "fun", "id", "jid", "tag", "user"];
const MAX_ESSENTIAL: usize = 256;
/// The packed size of [`TRIMMED`], which has a header of one byte.
const TRIMMED_SIZE: usize = TRIMMED.len() + 1;

/// Replaces values until `data`, whose packed size is `size`, fits in `limit`.
pub(super) fn trim(data: &mut Map, mut size: usize, limit: usize) {
    let mut leaves = Vec::new();
    for (key, value) in data.iter_mut() {
        if !is_essential(key, value) {
            collect_leaves(value, &mut leaves);
        }
    }
    for percent in SALT_STEPS {
        if size <= limit {
            return;
        }
        let is_large = |leaf: &mut &mut Value| size_in_python(leaf) > limit * percent / 100;
        for leaf in leaves.extract_if(.., is_large) {
            size -= replace(leaf);
        }
    }
    // Salt's last step trims every value. Only as many go here as must.
    size = trim_largest(leaves, size, limit);

    // If the keys alone are too large, whole maps go, and at last all but the essential entries.
    let hard_limit = limit.max(MAX_WITH_KEYS);
    let maps = data.values_mut().filter(|value| value.as_map().is_some()).collect();
    size = trim_largest(maps, size, hard_limit);
    if size > hard_limit {
        data.retain(|key, value| is_essential(key, value));
    }
}

fn is_essential(key: &Value, value: &Value) -> bool {
    key.as_str().is_some_and(|key| ESSENTIAL.contains(&key))
        && value.as_str().is_some_and(|text| text.len() <= MAX_ESSENTIAL)
}

/// Collects the values that can be trimmed. As in Salt, a list counts as one value.
fn collect_leaves<'a>(value: &'a mut Value, leaves: &mut Vec<&'a mut Value>) {
    match value {
        Value::Map(map) => {
            for inner in map.values_mut() {
                collect_leaves(inner, leaves);
            }
        }
        Value::Text(_) | Value::Bytes(_) | Value::List(_) | Value::Ext(..) => leaves.push(value),
        _ => {}
    }
}

/// Estimates `sys.getsizeof`, which for a list leaves out the items.
fn size_in_python(value: &Value) -> usize {
    match value {
        Value::List(items) => 56 + 8 * items.len(),
        Value::Text(text) => 49 + text.chars().count(),
        other => 33 + other.as_bytes().map_or(0, <[u8]>::len),
    }
}

/// Trims the largest of `values` until `size` is within `limit`, and returns the size that is left.
fn trim_largest(mut values: Vec<&mut Value>, mut size: usize, limit: usize) -> usize {
    if size > limit {
        values.sort_by_cached_key(|value| Reverse(msgpack::encode(value).len()));
    }
    for value in values {
        if size <= limit {
            break;
        }
        size -= replace(value);
    }
    size
}

/// Replaces `value` with [`TRIMMED`] if that is shorter, and returns the bytes saved.
fn replace(value: &mut Value) -> usize {
    let saved = msgpack::encode(value).len().saturating_sub(TRIMMED_SIZE);
    if saved > 0 {
        *value = TRIMMED.into();
    }
    saved
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::map;

    fn trimmed(mut data: Map, limit: usize) -> Map {
        let size = msgpack::encode_map(&data).len();
        trim(&mut data, size, limit);
        data
    }

    fn many(count: usize, key_width: usize) -> Map {
        (0..count).map(|n| (format!("{n:key_width$}").into(), "x".repeat(100).into())).collect()
    }

    #[test]
    fn many_small_values_keep_their_keys() {
        let data = trimmed(map! { "id" => "web", "data" => many(10_000, 8) }, 1 << 20);
        let values = data.field("data").as_map().unwrap();
        assert!(values.keys().eq(many(10_000, 8).keys()));
        assert!(msgpack::encode_map(&data).len() <= 1 << 20);
        assert_eq!(values.values().filter(|value| value.as_str() == Some(TRIMMED)).count(), 699);
    }

    #[test]
    fn a_list_that_salt_keeps_is_kept() {
        let list = Value::from_iter(["x".repeat(6000)]);
        let data = trimmed(map! { "list" => &list, "text" => "x".repeat(4500) }, 10_000);
        assert_eq!(data, map! { "list" => list, "text" => TRIMMED });
    }

    #[test]
    fn keys_stay_beyond_the_limit_but_not_beyond_the_hard_one() {
        let jid = "20260101000000000000";
        let event = |values| map! { "jid" => jid, "return" => values };
        let data = trimmed(event(many(1000, 8)), 1024);
        assert_eq!(data.text("jid"), Some(jid));
        assert_eq!(data.field("return").as_map().map(|values| values.len()), Some(1000));

        let huge = many(300, 60_000);
        assert_eq!(trimmed(event(huge.clone()), 1024), map! { "jid" => jid, "return" => TRIMMED });
        let flat = huge.into_iter().chain(map! { "jid" => jid }).collect();
        assert_eq!(trimmed(flat, 1024), map! { "jid" => jid });
    }
}
