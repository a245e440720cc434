//! The kind of cache that a worker keeps in memory.

use std::hash::{Hash, RandomState};

use quick_cache::sync::DefaultLifecycle;
use quick_cache::{Options, OptionsBuilder, UnitWeighter, Weighter};

/// A full cache drops the entries that are least used. Minions choose many of the keys, so the
/// hasher is the standard library's, for which nobody can find collisions in advance.
pub(crate) type Cache<K, V> = quick_cache::sync::Cache<K, V, UnitWeighter, RandomState>;

/// A cache that is bounded by the memory of its values.
pub(crate) type SizedCache<K, V> = quick_cache::sync::Cache<K, V, ByBytes, RandomState>;

/// About what an entry takes besides its value.
const ENTRY_BYTES: u64 = 512;

pub(crate) trait Weight {
    /// Returns about how much memory this takes.
    fn bytes(&self) -> usize;
}

#[derive(Clone)]
pub(crate) struct ByBytes;

impl<K, V: Weight> Weighter<K, V> for ByBytes {
    fn weight(&self, _: &K, value: &V) -> u64 {
        ENTRY_BYTES + value.bytes() as u64
    }
}

pub(crate) fn with_capacity<K: Eq + Hash, V: Clone>(entries: usize) -> Cache<K, V> {
    let options = options(entries, entries as u64);
    Cache::with_options(options, UnitWeighter, RandomState::new(), DefaultLifecycle::default())
}

pub(crate) fn with_bytes<K: Eq + Hash, V: Clone + Weight>(bytes: u64) -> SizedCache<K, V> {
    let options = options((bytes / ENTRY_BYTES) as usize, bytes);
    SizedCache::with_options(options, ByBytes, RandomState::new(), DefaultLifecycle::default())
}

fn options(entries: usize, weight: u64) -> Options {
    // With several shards, one of them would drop entries before the whole cache is full.
    OptionsBuilder::new()
        .shards(1)
        .estimated_items_capacity(entries)
        .weight_capacity(weight)
        .build()
        .expect("the capacity is given")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_cache_keeps_a_hot_entry_and_stays_within_its_bound() {
        let cache = with_capacity(64);
        cache.insert(0, "hot");
        for key in 1..1000 {
            cache.insert(key, "used once");
            assert_eq!(cache.get(&0), Some("hot"));
            assert_eq!(cache.len(), 64.min(key + 1));
        }
    }
}
