//! The kind of cache that a worker keeps in memory.

use std::hash::{Hash, RandomState};

use quick_cache::sync::DefaultLifecycle;
use quick_cache::{OptionsBuilder, UnitWeighter};

/// A full cache drops the entries that are least used. Minions choose many of the keys, so the
/// hasher is the standard library's, for which nobody can find collisions in advance.
pub(crate) type Cache<K, V> = quick_cache::sync::Cache<K, V, UnitWeighter, RandomState>;

pub(crate) fn with_capacity<K: Eq + Hash, V: Clone>(entries: usize) -> Cache<K, V> {
    // With several shards, one of them would drop entries before the whole cache is full.
    let options = OptionsBuilder::new()
        .shards(1)
        .estimated_items_capacity(entries)
        .weight_capacity(entries as u64)
        .build()
        .expect("the capacity is given");
    Cache::with_options(options, UnitWeighter, RandomState::new(), DefaultLifecycle::default())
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
