//! Tells the master what the other masters of its cluster must hear of. Outside a cluster, none of
//! this does anything.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use saltern_common::ipc::{Copies, Effect};
use saltern_common::msgpack::PackedMap;
use saltern_common::{MinionId, crypto};

use crate::context::Context;

impl Context<'_> {
    pub(crate) fn is_in_cluster(&self) -> bool {
        self.config.saltern.cluster.is_some()
    }

    /// Has these files of the cache copied to the other masters. The reply waits for `copies`.
    pub(crate) fn share(
        &mut self,
        copies: Copies,
        paths: impl FnOnce() -> saltern_store::Result<Vec<PathBuf>>,
    ) -> saltern_store::Result<()> {
        if self.is_in_cluster() {
            self.effects.push(Effect::Share { paths: paths()?, copies });
        }
        Ok(())
    }

    /// Runs `save`, and shares those of `paths` that it has written, or all in a refresh, which
    /// is how a cache that a runner has cleared is filled again. The minion's next request may go
    /// to any master, so the reply waits for all.
    pub(crate) fn sharing_changes<T>(
        &mut self,
        paths: impl FnOnce() -> Vec<PathBuf>,
        is_refresh: bool,
        save: impl FnOnce(&mut Self) -> T,
    ) -> T {
        if !self.is_in_cluster() {
            return save(self);
        }
        // A file is replaced whole, so a new version has another inode.
        let inode = |path: &PathBuf| path.metadata().map(|file| file.ino()).ok();
        let before: Vec<_> = paths().into_iter().map(|path| (inode(&path), path)).collect();
        let first_effect = self.effects.len();
        let saved = save(self);
        let changed =
            before.into_iter().filter(|(before, path)| is_refresh || inode(path) != *before);
        let paths: Vec<_> = changed.map(|(_, path)| path).collect();
        if !paths.is_empty() {
            self.effects.insert(first_effect, Effect::Share { paths, copies: Copies::All });
        }
        saved
    }

    /// Marks the effects that follow as those of a request that a minion with a list of masters
    /// makes to each of them. `load` has what is the same in each copy.
    pub(crate) fn mark_as_sent_to_each(&mut self, id: &MinionId, load: &PackedMap, is_start: bool) {
        let digest = crypto::sha256(&load.encode());
        let digest = u64::from_be_bytes(*digest.first_chunk().unwrap_or(&[0; 8]));
        self.effects.push(Effect::SentToEachMaster { minion: id.clone(), digest, is_start });
    }
}
