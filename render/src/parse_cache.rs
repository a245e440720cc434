//! Remembers the data of large YAML texts, which many minions' pillars have in common.
//!
//! A text is known by its content, after Jinja, so the answer can be neither stale nor another
//! minion's.

use std::sync::{Arc, LazyLock};

use quick_cache::Weighter;
use quick_cache::sync::Cache;
use saltern_common::crypto::sha256;
use saltern_common::msgpack;
use saltern_config::yaml::{self, SharedDocument};

/// A shorter text is parsed about as quickly as it is looked up and copied.
const MIN_TEXT_BYTES: usize = 8 << 10;
/// The bound on the data that is kept, as msgpack. In memory it takes about eight times as much.
const MAX_PACKED_BYTES: u64 = 8 << 20;
/// What a text counts as that has been seen only once.
const SIGHTING_BYTES: u64 = 1 << 10;

static DOCUMENTS: LazyLock<Cache<[u8; 32], Entry, BySize>> =
    LazyLock::new(|| Cache::with_weighter(32, MAX_PACKED_BYTES, BySize));

/// A text that differs for each minion is never seen twice, and so takes no room.
#[derive(Clone)]
enum Entry {
    SeenOnce,
    Parsed { document: Arc<SharedDocument>, packed_bytes: usize },
}

#[derive(Clone)]
struct BySize;

impl Weighter<[u8; 32], Entry> for BySize {
    fn weight(&self, _: &[u8; 32], entry: &Entry) -> u64 {
        match entry {
            Entry::SeenOnce => SIGHTING_BYTES,
            Entry::Parsed { packed_bytes, .. } => *packed_bytes as u64,
        }
    }
}

pub(crate) fn parse_yaml(text: &str) -> Result<SharedDocument, yaml::Error> {
    if text.len() < MIN_TEXT_BYTES {
        return yaml::parse_shared(text);
    }
    let digest = sha256(text.as_bytes());
    let known = DOCUMENTS.get(&digest);
    if let Some(Entry::Parsed { document, .. }) = &known {
        return Ok(SharedDocument::clone(document));
    }

    let document = yaml::parse_shared(text)?;
    let entry = match known {
        None => Entry::SeenOnce,
        Some(_) => {
            // Aliases can make data of any size from a short text, so the data is what counts.
            let packed_bytes = msgpack::encode(&document.value).len();
            Entry::Parsed { document: Arc::new(document.clone()), packed_bytes }
        }
    };
    DOCUMENTS.insert(digest, entry);
    Ok(document)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_large_text_is_kept_from_its_second_use_and_gives_the_same_data() {
        let text: String = (0..1000).map(|number| format!("key{number}: {number}\n")).collect();
        let is_kept =
            || matches!(DOCUMENTS.get(&sha256(text.as_bytes())), Some(Entry::Parsed { .. }));
        for expected in [false, true, true] {
            assert_eq!(parse_yaml(&text).unwrap().value, yaml::parse(&text).unwrap());
            assert_eq!(is_kept(), expected);
        }
    }
}
