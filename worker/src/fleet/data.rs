//! The few keys of each minion's grains, pillar and mine that have been asked for.

use std::sync::{Arc, Mutex};

use saltern_common::target::DataKeys;
use saltern_common::{MinionId, Value, lock, msgpack};
use saltern_config::Config;
use saltern_store::{Kind, MinionData};

use super::changes::Tracker;
use crate::cache::{self, SizedCache, Weight};

const CACHE_BYTES: u64 = 128 << 20;
/// An excerpt that packs to more than this is read from its file each time.
const MAX_PACKED_BYTES: usize = 16 << 10;
/// A value takes about this many times more memory than its msgpack.
const GROWTH_IN_MEMORY: usize = 8;
/// An excerpt gathers the keys of different targets, up to this many.
const MAX_KEYS: usize = 32;

pub(super) struct Excerpts(SizedCache<(MinionId, Kind), Arc<Excerpt>>);

/// Some top-level keys of one minion's grains, pillar or mine.
pub(crate) struct Excerpt {
    /// A map of those of the keys that the minion has, or nil if it has no such data.
    pub(crate) value: Value,
    keys: DataKeys,
    packed_bytes: usize,
    /// Whether a change of its file will be noticed.
    pub(super) is_watched: bool,
}

impl Default for Excerpts {
    fn default() -> Self {
        Self(cache::with_bytes(CACHE_BYTES))
    }
}

impl Excerpts {
    pub(super) fn get(
        &self,
        tracker: &Mutex<Tracker>,
        config: &Config,
        id: &MinionId,
        kind: Kind,
        wanted: &DataKeys,
    ) -> Arc<Excerpt> {
        let cache_key = (id.clone(), kind);
        let keys = match self.0.get(&cache_key) {
            Some(known) if known.keys.includes(wanted) => return known,
            Some(known) => combined(&known.keys, wanted),
            None => wanted.clone(),
        };

        // The watch comes first, so that no change falls between the read and the watch.
        let series = config.saltern.salt_version;
        let (is_watched, position) = {
            let mut tracker = lock(tracker);
            (tracker.watch(series, id, kind), tracker.position())
        };
        // One minion's damaged file must not stop a job for all the others.
        let read = MinionData::new(&config.cachedir, series).read_part(kind, id, &keys);
        let read = read.inspect_err(|error| log::warn!("{error}; it counts as empty"));
        // A read may fail for a moment, and no change of the file would then mend the excerpt.
        let is_watched = is_watched && read.is_ok();
        let value = read.unwrap_or_default();
        let packed_bytes = msgpack::encode(&value).len() + size_of_names(&keys);
        let excerpt = Arc::new(Excerpt { value, keys, packed_bytes, is_watched });

        // Another thread may have taken in a change of this file meanwhile.
        let tracker = lock(tracker);
        let is_current = tracker.changed_since(position).is_some_and(|ids| !ids.contains(id));
        if is_watched && is_current && packed_bytes <= MAX_PACKED_BYTES {
            self.0.insert(cache_key, Arc::clone(&excerpt));
        }
        excerpt
    }

    /// Drops the excerpts that changes of the minions' data have outdated.
    pub(super) fn follow(&self, tracker: &mut Tracker, config: &Config) {
        let Some(changes) = tracker.follow_data(config) else { return self.0.clear() };
        for changed in &changes {
            self.0.remove(changed);
        }
    }
}

impl Weight for Arc<Excerpt> {
    fn bytes(&self) -> usize {
        self.packed_bytes * GROWTH_IN_MEMORY
    }
}

/// Keeps the keys of earlier targets, so that two targets do not push each other out.
fn combined(known: &DataKeys, wanted: &DataKeys) -> DataKeys {
    match (known, wanted) {
        (DataKeys::These(known), DataKeys::These(wanted)) if known.len() < MAX_KEYS => {
            DataKeys::These(known | wanted)
        }
        _ => wanted.clone(),
    }
}

fn size_of_names(keys: &DataKeys) -> usize {
    match keys {
        DataKeys::These(names) => names.iter().map(String::len).sum(),
        DataKeys::All => 0,
    }
}
