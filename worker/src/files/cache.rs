//! File lists and hashes, checked against the disk on every use, so never stale.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::hash::Hash;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard};

use jiff::Timestamp;
use saltern_common::crypto::HashType;
use saltern_config::Config;

use super::listing::Listing;
use super::roots::{Found, Root};

const MAX_LISTINGS: usize = 64;
const MAX_DIGESTS: usize = 50_000;
/// File times are coarse, so a file this fresh could change again and keep its stamp.
const SETTLING_SECONDS: i64 = 2;

/// Differs after any change. The change time is in it because no tool can set that back.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    identity: (u64, u64),
    size: u64,
    changed: (i64, i64),
}

#[derive(Default)]
pub(crate) struct FileCache {
    listings: Table<Vec<Root>, Arc<Listing>>,
    digests: Table<PathBuf, (Stamp, String)>,
}

struct Table<K, V>(Mutex<HashMap<K, V>>);

impl Stamp {
    fn of(file: &Metadata) -> Self {
        Self {
            identity: (file.dev(), file.ino()),
            size: file.size(),
            changed: (file.ctime(), file.ctime_nsec()),
        }
    }

    pub(crate) fn of_path(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().as_ref().map(Self::of)
    }

    pub(crate) fn had_settled_by(self, time: Timestamp) -> bool {
        self.changed.0 + SETTLING_SECONDS < time.as_second()
    }
}

impl FileCache {
    pub(super) fn listing(&self, config: &Config, roots: Vec<Root>) -> io::Result<Arc<Listing>> {
        let cached = self.listings.lock().get(&roots).cloned();
        if let Some(listing) = cached.filter(|listing| listing.is_current()) {
            return Ok(listing);
        }

        let began = Timestamp::now();
        let listing = Arc::new(Listing::read(config, &roots)?);
        if listing
            .sources
            .iter()
            .filter_map(|(_, stamp)| *stamp)
            .all(|stamp| stamp.had_settled_by(began))
        {
            self.listings.put(roots, Arc::clone(&listing), MAX_LISTINGS);
        }
        Ok(listing)
    }

    pub(super) fn known_digest(&self, found: &Found) -> Option<String> {
        let (stamp, digest) = self.digests.lock().get(&found.path).cloned()?;
        (stamp == Stamp::of(&found.metadata)).then_some(digest)
    }

    pub(crate) fn digest(&self, found: &Found, kind: HashType) -> io::Result<String> {
        if let Some(digest) = self.known_digest(found) {
            return Ok(digest);
        }
        let (began, file) = (Timestamp::now(), File::open(&found.path)?);
        let stamp = Stamp::of(&file.metadata()?);
        let digest = kind.hex(io::BufReader::with_capacity(128 << 10, file))?;
        if stamp.had_settled_by(began) {
            self.digests.put(found.path.clone(), (stamp, digest.clone()), MAX_DIGESTS);
        }
        Ok(digest)
    }
}

impl<K: Eq + Hash, V> Table<K, V> {
    fn lock(&self) -> MutexGuard<'_, HashMap<K, V>> {
        saltern_common::lock(&self.0)
    }

    fn put(&self, key: K, value: V, limit: usize) {
        let mut table = self.lock();
        if table.len() >= limit {
            table.clear();
        }
        table.insert(key, value);
    }
}

impl<K, V> Default for Table<K, V> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}
