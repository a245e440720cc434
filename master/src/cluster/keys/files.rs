//! Reads, watches and changes the minions' key files, for the thread that keeps them in step.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::time::Duration;

use saltern_common::MinionId;
use saltern_config::Config;
use saltern_store::disk::{self, At};
use saltern_store::key_change::{self, Action, Change, Settings};
use saltern_store::{KeyChanges, KeyState, KeyStore, KeyWatch};

use crate::format::v1::cluster::records::KeyFiles;

/// A key that is incomplete, and no older than this, is still being written.
const WRITING_TIME: Duration = Duration::from_secs(2);
const MAX_PEM: usize = 8192;
/// For more minions than this, flushing the whole file system is quicker than flushing each file.
const FLUSHED_ONE_BY_ONE: usize = 50;

#[derive(Default)]
pub(super) struct Watches([KeyWatch; 4]);

impl Watches {
    /// Adds the minions whose keys may have changed. If that is not known, adds all that have a
    /// key, and returns true.
    pub(super) fn look(
        &mut self,
        keys: KeyStore<'_>,
        ids: &mut BTreeSet<MinionId>,
    ) -> disk::Result<bool> {
        let mut is_unknown = false;
        for (watch, state) in self.0.iter_mut().zip(KeyState::ALL) {
            let dir = keys.dir(state);
            match watch.changes_in(&dir, &fs::metadata(&dir).at(&dir)?)? {
                KeyChanges::These(touched) => ids.extend(touched),
                KeyChanges::Unlisted(_) | KeyChanges::Unknown => {
                    ids.extend(keys.list(state)?);
                    is_unknown = true;
                }
            }
        }
        Ok(is_unknown)
    }
}

/// Returns `None` while one of the files is being written.
pub(super) fn read(keys: KeyStore<'_>, id: &MinionId) -> disk::Result<Option<KeyFiles>> {
    let mut files = KeyFiles::default();
    // A key moves towards accepted, so in this order it cannot slip between two reads.
    for state in [KeyState::Pending, KeyState::Denied, KeyState::Rejected, KeyState::Accepted] {
        if keys.is_draft(state, id) {
            return Ok(None);
        }
        let Some(pem) = keys.read(state, id)? else { continue };
        let path = keys.dir(state).join(id.as_str());
        if pem.len() > MAX_PEM {
            return Err(disk::Error::other(&path, "it is too large for a key; remove it"));
        }
        let age = || fs::metadata(&path).and_then(|file| file.modified()).ok()?.elapsed().ok();
        if !pem.ends_with("KEY-----") && age().is_some_and(|age| age <= WRITING_TIME) {
            return Ok(None);
        }
        *slot(&mut files, state) = Some(pem);
    }
    Ok(Some(files))
}

/// Makes the files of each minion what its last item says. The other is what they are now.
pub(super) fn write(
    config: &Config,
    changes: &[(MinionId, KeyFiles, KeyFiles)],
) -> disk::Result<()> {
    let keys = KeyStore::new(&config.pki_dir);
    let mut deletions = Vec::new();
    for (id, before, after) in changes {
        if before.accepted.is_none() && after.accepted.is_some() {
            // A ticket admits one key, whichever master took it.
            disk::remove(&keys.autosign_dir().join(id.as_str()))?;
        }
        let [mut before, mut after] = [before.clone(), after.clone()];
        for state in KeyState::ALL {
            match (slot(&mut before, state).take(), slot(&mut after, state).take()) {
                (Some(_), None) => {
                    deletions.push(Change { id, action: Action::Delete { from: state } });
                }
                (old, Some(pem)) if old.as_ref() != Some(&pem) => keys.replace(state, id, &pem)?,
                _ => {}
            }
        }
    }
    // The caller has asked for a rotation, if one is needed.
    let settings = Settings {
        pki_dir: &config.pki_dir,
        cachedir: &config.cachedir,
        salt_version: config.saltern.salt_version,
        rotate_aes_key: false,
        preserve_minion_cache: config.preserve_minion_cache,
    };
    key_change::apply(settings, &deletions).result
}

/// Makes the keys of these minions survive a power loss. A file that came back or vanished after
/// one would pass for an operator's change.
pub(super) fn flush(keys: KeyStore<'_>, ids: &BTreeSet<MinionId>) -> disk::Result<()> {
    for dir in KeyState::ALL.map(|state| keys.dir(state)) {
        let opened = File::open(&dir).at(&dir)?;
        if ids.len() > FLUSHED_ONE_BY_ONE {
            return nix::unistd::syncfs(&opened).map_err(Into::into).at(&dir);
        }
        for path in ids.iter().map(|id| dir.join(id.as_str())) {
            File::open(&path).and_then(|file| file.sync_all()).if_present(&path)?;
        }
        opened.sync_all().at(&dir)?;
    }
    Ok(())
}

fn slot(files: &mut KeyFiles, state: KeyState) -> &mut Option<String> {
    match state {
        KeyState::Accepted => &mut files.accepted,
        KeyState::Pending => &mut files.pending,
        KeyState::Rejected => &mut files.rejected,
        KeyState::Denied => &mut files.denied,
    }
}
