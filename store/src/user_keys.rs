//! The secrets with which local users publish: `cachedir/.USER_key`, readable by that user alone.

use std::fs::{self, File, Permissions};
use std::io::Read;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use saltern_common::crypto::{SealingKey, Secret};

use crate::disk::{At, Draft, Error, PRIVATE_FILE, Result};

pub fn read(cachedir: &Path, user: &str) -> Result<Option<Secret>> {
    let path = path(cachedir, user)?;
    let mut key = Vec::new();
    // The user owns the file, and can make it any size.
    let found = File::open(&path)
        .and_then(|file| file.take(256).read_to_end(&mut key))
        .if_present(&path)?;
    Ok(found.map(|_| Secret::new(String::from_utf8_lossy(&key))))
}

/// Returns the user's key, and makes one if needed. A sound key that is there already is kept, so
/// that a running `salt-api` outlives a restart.
pub fn ensure(cachedir: &Path, user: &str, owner: Option<u32>) -> Result<Secret> {
    if let Some(key) = read(cachedir, user)?.filter(|key| SealingKey::parse(key.expose()).is_ok()) {
        return Ok(key);
    }
    let path = path(cachedir, user)?;
    let key = SealingKey::generate().map_err(|error| Error::other(&path, error))?.key_string();
    let draft = Draft::new(&path, key.expose().as_bytes(), PRIVATE_FILE)?;
    fchown(draft.file(), owner, None).at(&path)?;
    draft.replace()?;
    Ok(key)
}

/// Lets other users reach their keys in `cachedir`, without letting them list it.
pub fn make_reachable(cachedir: &Path) -> Result<()> {
    const OTHERS_MAY_ENTER: u32 = 0o001;
    let mode = fs::metadata(cachedir).at(cachedir)?.permissions().mode();
    if mode & OTHERS_MAY_ENTER != 0 {
        return Ok(());
    }
    fs::set_permissions(cachedir, Permissions::from_mode(mode | OTHERS_MAY_ENTER)).at(cachedir)
}

fn path(cachedir: &Path, user: &str) -> Result<PathBuf> {
    if user.contains('/') {
        return Err(Error::other(cachedir, "a user's name cannot hold a slash"));
    }
    Ok(cachedir.join(format!(".{user}_key")))
}
