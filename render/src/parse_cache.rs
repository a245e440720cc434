//! Remembers the data of YAML texts, which many minions' pillars have in common.
//!
//! A text is known by its content, after Jinja, so the answer can be neither stale nor another
//! minion's.

use std::sync::{Arc, LazyLock};

use quick_cache::Weighter;
use quick_cache::sync::Cache;
use saltern_common::crypto::sha256;
use saltern_common::msgpack;
use saltern_config::yaml::{self, SharedDocument};

/// A shorter text is parsed about as quickly as it is looked up.
const MIN_TEXT_BYTES: usize = 256;
/// The bound on the data that is kept, as msgpack. In memory it takes about eight times as much.
const MAX_PACKED_BYTES: u64 = 8 << 20;
/// The least that a text counts as.
const ENTRY_BYTES: u64 = 1 << 10;

static DOCUMENTS: LazyLock<Cache<[u8; 32], Entry, BySize>> =
    LazyLock::new(|| Cache::with_weighter(4096, MAX_PACKED_BYTES, BySize));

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
            Entry::SeenOnce => ENTRY_BYTES,
            Entry::Parsed { packed_bytes, .. } => ENTRY_BYTES.max(*packed_bytes as u64),
        }
    }
}

/// Whether a text is the same for every minion.
#[derive(Clone, Copy)]
pub(crate) enum Sameness {
    /// It is a file's own content.
    Certain,
    Unknown,
}

pub(crate) fn parse_yaml(text: &str, sameness: Sameness) -> Result<SharedDocument, yaml::Error> {
    if text.len() < MIN_TEXT_BYTES {
        return yaml::parse_shared(text);
    }
    let digest = sha256(text.as_bytes());
    let known = DOCUMENTS.get(&digest);
    if let Some(Entry::Parsed { document, .. }) = &known {
        return Ok(SharedDocument::clone(document));
    }

    let document = yaml::parse_shared(text)?;
    let entry = match (known, sameness) {
        (None, Sameness::Unknown) => Entry::SeenOnce,
        _ => {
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

    fn is_kept_after_parsing(text: &str, sameness: Sameness) -> bool {
        assert_eq!(parse_yaml(text, sameness).unwrap().value, yaml::parse(text).unwrap());
        matches!(DOCUMENTS.get(&sha256(text.as_bytes())), Some(Entry::Parsed { .. }))
    }

    #[test]
    fn a_file_is_kept_at_once_and_a_rendered_text_from_its_second_use() {
        let text: String = (0..1000).map(|number| format!("key{number}: {number}\n")).collect();
        for expected in [false, true, true] {
            assert_eq!(is_kept_after_parsing(&text, Sameness::Unknown), expected);
        }
        assert!(is_kept_after_parsing(&format!("{text}other: 1"), Sameness::Certain));
    }
}
