//! Makes an event's data fit its limit. As in Salt, values go and keys stay.

use std::cmp::Reverse;
use std::ops::Range;

use bytes::Bytes;

use super::TRIMMED;
use crate::Value;
use crate::msgpack::{self, Leaf, PackedMap};

/// An event whose keys alone are over its limit is still sent with all of them, up to this size.
const MAX_WITH_KEYS: usize = 16 << 20;
/// Salt trims what is larger than each of these percentages of the limit in turn.
const SALT_STEPS: [usize; 5] = [50, 40, 30, 20, 10];
/// Listeners cannot place an event without these, so they stay if they are short.
const ESSENTIAL: [&str; 6] = ["_stamp", "fun", "id", "jid", "tag", "user"];
const MAX_ESSENTIAL: usize = 256;
/// The packed size of [`TRIMMED`], which has a header of one byte.
const TRIMMED_SIZE: usize = TRIMMED.len() + 1;

/// A value that is longer than [`TRIMMED`].
struct Candidate {
    /// The index of the event's entry that holds it.
    entry: usize,
    /// Its place in that entry's packed value.
    place: Range<usize>,
    size_in_python: usize,
}

/// Replaces values until `data` fits in `limit`.
pub(super) fn trim(data: &mut PackedMap, limit: usize) {
    let mut size = data.size();
    if size <= limit {
        return;
    }

    let mut candidates = leaves(data);
    let mut chosen = Vec::new();
    for percent in SALT_STEPS {
        if size <= limit {
            break;
        }
        let is_large = |leaf: &mut Candidate| leaf.size_in_python > limit * percent / 100;
        for leaf in candidates.extract_if(.., is_large) {
            size -= leaf.saving();
            chosen.push(leaf);
        }
    }
    // Salt's last step trims every value. Only as many go here as must.
    chosen.extend(largest(candidates, size, limit));
    replace(data, chosen);

    // If the keys alone are too large, whole maps go, and at last all but the essential entries.
    let hard_limit = limit.max(MAX_WITH_KEYS);
    replace(data, largest(whole_entries(data), data.size(), hard_limit));
    if data.size() > hard_limit {
        data.entries_mut().retain(|key, packed| is_essential(key, packed));
    }
}

impl Candidate {
    fn saving(&self) -> usize {
        self.place.len() - TRIMMED_SIZE
    }
}

fn is_essential(key: &Value, packed: &[u8]) -> bool {
    let is_short_text = |raw: &[u8]| raw.len() <= MAX_ESSENTIAL && str::from_utf8(raw).is_ok();
    key.as_str().is_some_and(|key| ESSENTIAL.contains(&key))
        && msgpack::peek(packed, &[]).is_some_and(is_short_text)
}

/// Returns the values that can be trimmed. As in Salt, a list counts as one value.
fn leaves(data: &PackedMap) -> Vec<Candidate> {
    let mut candidates = Vec::new();
    for (entry, (key, packed)) in data.iter().enumerate() {
        if is_essential(key, packed) {
            continue;
        }
        msgpack::leaves(packed, |place, leaf| {
            if place.len() > TRIMMED_SIZE {
                candidates.push(Candidate { entry, place, size_in_python: size_in_python(&leaf) });
            }
        });
    }
    candidates
}

fn whole_entries(data: &PackedMap) -> Vec<Candidate> {
    let mut candidates = Vec::new();
    for (entry, (key, packed)) in data.iter().enumerate() {
        if packed.len() > TRIMMED_SIZE && !is_essential(key, packed) {
            candidates.push(Candidate { entry, place: 0..packed.len(), size_in_python: 0 });
        }
    }
    candidates
}

/// Estimates `sys.getsizeof`, which for a list leaves out the items.
fn size_in_python(leaf: &Leaf<'_>) -> usize {
    match leaf {
        Leaf::List(len) => 56 + 8 * len,
        Leaf::Raw(raw) => {
            str::from_utf8(raw).map_or(33 + raw.len(), |text| 49 + text.chars().count())
        }
        Leaf::Ext => 33,
    }
}

/// Returns as many of the largest `candidates` as must go to bring `size` within `limit`.
fn largest(mut candidates: Vec<Candidate>, mut size: usize, limit: usize) -> Vec<Candidate> {
    candidates.sort_by_key(|candidate| Reverse(candidate.place.len()));
    let mut count = 0;
    while size > limit && count < candidates.len() {
        size -= candidates[count].saving();
        count += 1;
    }
    candidates.truncate(count);
    candidates
}

/// Puts [`TRIMMED`] in the place of each of `chosen`.
fn replace(data: &mut PackedMap, mut chosen: Vec<Candidate>) {
    let mark = msgpack::encode(&TRIMMED.into());
    chosen.sort_unstable_by_key(|candidate| (candidate.entry, candidate.place.start));
    for of_entry in chosen.chunk_by(|one, next| one.entry == next.entry) {
        let packed = &mut data.entries_mut()[of_entry[0].entry];
        let saving: usize = of_entry.iter().map(Candidate::saving).sum();
        let mut trimmed = Vec::with_capacity(packed.len() - saving);
        let mut copied = 0;
        for Candidate { place, .. } in of_entry {
            trimmed.extend_from_slice(&packed[copied..place.start]);
            trimmed.extend_from_slice(&mark);
            copied = place.end;
        }
        trimmed.extend_from_slice(&packed[copied..]);
        *packed = Bytes::from(trimmed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Map, map};

    fn trimmed(data: Map, limit: usize) -> Map {
        let mut packed = PackedMap::from(&data);
        trim(&mut packed, limit);
        packed.unpack()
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
