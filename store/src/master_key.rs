//! The master's own key pair, which every minion has pinned.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use saltern_common::crypto::{PrivateKey, Secret};

use crate::disk::{self, At, Draft, Error, Result, SHARED_FILE};

const PRIVATE_KEY_MODE: u32 = 0o400;

/// Returns `None` if there has never been such a key. Nothing on disk is changed.
pub fn load(pki_dir: &Path, name: &str, passphrase: Option<&Secret>) -> Result<Option<PrivateKey>> {
    let [private, public] = paths(pki_dir, name);
    let Some(pem) = disk::read(&private)? else {
        let has_left_traces = private.is_symlink() || public.symlink_metadata().is_ok();
        if has_left_traces {
            let remedy =
                format!("restore it, or remove {name}.pem and {name}.pub to make a new one");
            return Err(Error::other(&private, format!("the key is gone; {remedy}")));
        }
        return Ok(None);
    };
    PrivateKey::parse(&pem, passphrase).map(Some).map_err(|error| {
        let remedy = "check `key_pass` or `signing_key_pass`, or restore the file from a backup";
        Error::other(&private, format!("{error}; {remedy}"))
    })
}

/// Makes a key only where there has never been one: a new key would lock the whole fleet out.
pub fn load_or_create(
    pki_dir: &Path,
    name: &str,
    passphrase: Option<&Secret>,
    bits: u32,
) -> Result<PrivateKey> {
    let [private, public] = paths(pki_dir, name);
    let failed = |error| Error::other(&private, error);
    let key = match load(pki_dir, name, passphrase)? {
        Some(key) => key,
        None => {
            let key = PrivateKey::generate(bits).map_err(failed)?;
            let pem = key.pem(passphrase).map_err(failed)?;
            let draft = Draft::new(&private, pem.expose().as_bytes(), PRIVATE_KEY_MODE)?;
            if !draft.durable()?.create()? {
                // Another process has made a key meanwhile, and that one counts.
                return load_or_create(pki_dir, name, passphrase, bits);
            }
            key
        }
    };
    if !public.exists() {
        let pem = key.public_pem().map_err(failed)?;
        Draft::new(&public, pem.as_bytes(), SHARED_FILE)?.durable()?.replace()?;
    }
    Ok(key)
}

/// Turns each file of the pair `from` into a link to its equal in `to`, as Salt 3008 does.
pub fn link(pki_dir: &Path, from: &str, to: &str) -> Result<()> {
    for (original, copy) in paths(pki_dir, from).into_iter().zip(paths(pki_dir, to)) {
        let are_files = !original.is_symlink() && !copy.is_symlink();
        if are_files && disk::read(&original)? == disk::read(&copy)? {
            let target = copy.file_name().unwrap_or_default();
            let draft = tempfile::Builder::new().make_in(pki_dir, |path| symlink(target, path));
            draft.at(pki_dir)?.persist(&original).map_err(|error| error.error).at(&original)?;
        }
    }
    Ok(())
}

/// Gives a pair a second name, unless that is taken. Salt 3008 refuses a key that is a link.
pub fn copy(pki_dir: &Path, from: &str, to: &str) -> Result<()> {
    let files = paths(pki_dir, from).into_iter().zip(paths(pki_dir, to));
    for ((original, copy), mode) in files.zip([PRIVATE_KEY_MODE, SHARED_FILE]) {
        if copy.symlink_metadata().is_err() {
            Draft::new(&copy, &fs::read(&original).at(&original)?, mode)?.durable()?.create()?;
        }
    }
    Ok(())
}

/// Returns the path of the private key, and then that of the public one.
pub fn paths(pki_dir: &Path, name: &str) -> [PathBuf; 2] {
    ["pem", "pub"].map(|suffix| pki_dir.join(format!("{name}.{suffix}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lost_or_damaged_key_is_never_replaced() {
        let dir = tempfile::tempdir().unwrap();
        let passphrase = Secret::new("open sesame");
        let load = |passphrase| {
            load_or_create(dir.path(), "master", passphrase, 2048)
                .map(|key| key.public_pem().unwrap())
        };
        assert_eq!(load(Some(&passphrase)).unwrap(), load(Some(&passphrase)).unwrap());
        assert!(load(None).unwrap_err().to_string().contains("key_pass"));
        fs::remove_file(dir.path().join("master.pem")).unwrap();
        assert!(load(None).unwrap_err().to_string().contains("restore it"));
    }
}
