//! Minions' public keys: one file each, in a directory for each state.

use std::fs::{self, Metadata};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use saltern_common::MinionId;
use saltern_common::crypto::{clean_pem, sha256};

use crate::disk::{self, At, Draft, Result, SHARED_DIR, SHARED_FILE};

/// The file in `cachedir` by which `salt-key -d` asks for a new publish key.
pub const ROTATION_REQUEST: &str = ".dfn";
const DRAFT_TIME: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyState {
    Accepted,
    Pending,
    Rejected,
    /// The key was offered under an id that already has another key.
    Denied,
}

impl KeyState {
    pub const ALL: [Self; 4] = [Self::Accepted, Self::Pending, Self::Rejected, Self::Denied];

    pub fn name(self) -> &'static str {
        match self {
            Self::Accepted => "accepted",
            Self::Pending => "pending",
            Self::Rejected => "rejected",
            Self::Denied => "denied",
        }
    }

    pub fn dir_name(self) -> &'static str {
        match self {
            Self::Accepted => "minions",
            Self::Pending => "minions_pre",
            Self::Rejected => "minions_rejected",
            Self::Denied => "minions_denied",
        }
    }
}

/// The files themselves. To change a key, with all that follows from it, use
/// [`key_change::apply`](crate::key_change::apply).
#[derive(Clone, Copy)]
pub struct KeyStore<'a> {
    pki_dir: &'a Path,
}

impl<'a> KeyStore<'a> {
    pub fn new(pki_dir: &'a Path) -> Self {
        Self { pki_dir }
    }

    pub fn create_dirs(self) -> Result<()> {
        for state in KeyState::ALL {
            disk::create_dir(&self.dir(state), SHARED_DIR)?;
        }
        disk::create_dir(&self.autosign_dir(), SHARED_DIR)
    }

    pub fn dir(self, state: KeyState) -> PathBuf {
        self.pki_dir.join(state.dir_name())
    }

    /// A file here, named for a minion, gets its key accepted once.
    pub fn autosign_dir(self) -> PathBuf {
        self.pki_dir.join("minions_autosign")
    }

    pub fn list(self, state: KeyState) -> Result<Vec<MinionId>> {
        let mut ids: Vec<_> = disk::list(&self.dir(state))?
            .iter()
            .filter_map(|name| MinionId::parse(name).ok())
            .collect();
        ids.sort();
        Ok(ids)
    }

    /// Lists the accepted minions, for a master that has made their directory. A missing directory
    /// is an error: then nothing is known, which is not the same as there being no minions.
    pub fn accepted(self) -> Result<Vec<MinionId>> {
        let ids = self.list(KeyState::Accepted)?;
        if ids.is_empty() {
            // The directory may have been missing only while it was listed.
            self.accepted_dir()?;
            return self.list(KeyState::Accepted);
        }
        Ok(ids)
    }

    /// Says whether [`accepted`](Self::accepted) would list this id, without listing any other.
    pub fn is_accepted(self, id: &MinionId) -> Result<bool> {
        let path = self.path(KeyState::Accepted, id);
        let is_there = fs::symlink_metadata(&path).if_present(&path)?.is_some();
        if !is_there {
            self.accepted_dir()?;
        }
        Ok(is_there)
    }

    /// Fails, with a remedy, if the directory of accepted keys is missing.
    pub fn accepted_dir(self) -> Result<Metadata> {
        let dir = self.dir(KeyState::Accepted);
        let remedy = "the directory is gone; restore it, or create an empty one if that is meant";
        let found = fs::metadata(&dir).if_present(&dir)?;
        found.filter(Metadata::is_dir).ok_or_else(|| disk::Error::other(&dir, remedy))
    }

    /// Whether this may be no key, but a file that 3008's `salt-key` is about to rename to one.
    #[doc(hidden)]
    pub fn is_draft(self, state: KeyState, id: &MinionId) -> bool {
        let is_random = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
        let random_part = id.as_str().strip_prefix("tmp");
        let written = || self.path(state, id).metadata().ok()?.modified().ok();
        random_part.is_some_and(|part| part.len() == 8 && part.chars().all(is_random))
            && written().is_some_and(|time| time + DRAFT_TIME >= SystemTime::now())
    }

    /// Returns a short text that tells one key from another. `pem` is from [`read`](Self::read).
    pub fn digest(pem: &str) -> String {
        hex::encode(&sha256(pem.as_bytes())[..16])
    }

    /// Returns the PEM text, cleaned for comparing.
    pub fn read(self, state: KeyState, id: &MinionId) -> Result<Option<String>> {
        Ok(disk::read_text(&self.path(state, id))?.map(|pem| clean_pem(&pem)))
    }

    /// Returns `false`, and does nothing, if the id has a key in that state already.
    pub fn add(self, state: KeyState, id: &MinionId, pem: &str) -> Result<bool> {
        Draft::new(&self.path(state, id), pem.as_bytes(), SHARED_FILE)?.create()
    }

    pub fn replace(self, state: KeyState, id: &MinionId, pem: &str) -> Result<()> {
        Draft::new(&self.path(state, id), pem.as_bytes(), SHARED_FILE)?.replace()
    }

    /// Returns whether the key was still there to be moved.
    pub fn transfer(self, id: &MinionId, from: KeyState, to: KeyState) -> Result<bool> {
        let from = self.path(from, id);
        disk::create_dir(&self.dir(to), SHARED_DIR)?;
        Ok(fs::rename(&from, self.path(to, id)).if_present(&from)?.is_some())
    }

    /// Returns whether there was such a key.
    pub fn remove(self, state: KeyState, id: &MinionId) -> Result<bool> {
        disk::remove(&self.path(state, id))
    }

    /// Asks for a new publish key, as `salt-key` does.
    pub fn request_rotation(cachedir: &Path) -> Result<()> {
        Draft::new(&cachedir.join(ROTATION_REQUEST), b"", 0o400)?.replace()
    }

    fn path(self, state: KeyState, id: &MinionId) -> PathBuf {
        self.dir(state).join(id.as_str())
    }
}
