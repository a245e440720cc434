//! File lists and hashes. They are checked against the disk at every use, so they are never stale.

use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use jiff::Timestamp;
use saltern_common::crypto::HashType;
use saltern_config::Config;

use super::listing::Listing;
use super::root::{FoundFile, Root};
use super::roots::roots_of;
use super::stamp::FileStamp;
use crate::cache::{self, Cache};

const MAX_LISTINGS: usize = 64;
const MAX_DIGESTS: usize = 50_000;

pub(crate) struct FileCache {
    listings: Cache<Vec<Root>, Arc<Listing>>,
    /// The latest listing of each environment, and when its check against the disk began.
    checked: Cache<String, (Arc<Listing>, Instant)>,
    digests: Cache<PathBuf, (FileStamp, String)>,
}

impl Default for FileCache {
    fn default() -> Self {
        Self {
            listings: cache::with_capacity(MAX_LISTINGS),
            checked: cache::with_capacity(MAX_LISTINGS),
            digests: cache::with_capacity(MAX_DIGESTS),
        }
    }
}

impl FileCache {
    /// Returns a listing that has every change from before `asked`. So the requests of one batch
    /// share one look at the disk.
    pub(crate) fn listing_since(
        &self,
        config: &Config,
        environment: &str,
        asked: Instant,
    ) -> Result<Arc<Listing>> {
        if let Some((listing, checked)) = self.checked.get(environment)
            && checked >= asked
        {
            return Ok(listing);
        }
        let began = Instant::now();
        let listing = self.listing(config, roots_of(config, environment)?)?;
        self.checked.insert(environment.into(), (Arc::clone(&listing), began));
        Ok(listing)
    }

    fn listing(&self, config: &Config, roots: Vec<Root>) -> io::Result<Arc<Listing>> {
        if let Some(listing) = self.listings.get(&roots).filter(|listing| listing.is_current()) {
            return Ok(listing);
        }

        let began = Timestamp::now();
        let listing = Arc::new(Listing::read(config, &roots)?);
        let mut stamps = listing.sources.iter().filter_map(|(_, stamp)| *stamp);
        if stamps.all(|stamp| stamp.had_settled_by(began)) {
            self.listings.insert(roots, Arc::clone(&listing));
        }
        Ok(listing)
    }

    pub(crate) fn known_digest(&self, found: &FoundFile) -> Option<String> {
        let (stamp, digest) = self.digests.get(&found.path)?;
        (stamp == FileStamp::of(&found.metadata)).then_some(digest)
    }

    pub(crate) fn digest(&self, found: &FoundFile, kind: HashType) -> io::Result<String> {
        if let Some(digest) = self.known_digest(found) {
            return Ok(digest);
        }

        let began = Timestamp::now();
        let file = File::open(&found.path)?;
        let stamp = FileStamp::of(&file.metadata()?);
        let digest = kind.hex(io::BufReader::with_capacity(128 << 10, file))?;
        if stamp.had_settled_by(began) {
            self.digests.insert(found.path.clone(), (stamp, digest.clone()));
        }
        Ok(digest)
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn requests_share_a_listing_only_if_it_was_made_after_they_came() {
        let dir = tempfile::tempdir().unwrap();
        let config = crate::test_config(dir.path());
        let root = config.file_roots.of("base").unwrap().remove(0);
        fs::create_dir_all(&root).unwrap();
        let cache = FileCache::default();
        let has_file =
            |asked| cache.listing_since(&config, "base", asked).unwrap().files.contains("new");

        let before = Instant::now();
        assert!(!has_file(before));
        fs::write(root.join("new"), "").unwrap();
        assert!(!has_file(before));
        assert!(has_file(Instant::now()));
    }

    #[test]
    fn the_list_of_a_busy_environment_outlasts_many_that_are_asked_for_once() {
        let dir = tempfile::tempdir().unwrap();
        let config = crate::test_config(dir.path());
        let cache = FileCache::default();
        // A missing root has no stamp that must settle, so its list is cached at once.
        let list =
            |name: &str| cache.listing(&config, vec![Root::plain(dir.path().join(name))]).unwrap();

        let busy = list("busy");
        for number in 0..3 * MAX_LISTINGS {
            list(&number.to_string());
            assert!(Arc::ptr_eq(&list("busy"), &busy));
        }
        assert_eq!(cache.listings.len(), MAX_LISTINGS);
    }
}
