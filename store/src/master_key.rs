//! The master's own key pair, which every minion has pinned.

use std::path::Path;

use saltern_common::crypto::{PrivateKey, Secret};

use crate::disk::{self, Draft, Error, Result, SHARED_FILE};

/// Makes a key only where there has never been one: a new key would lock the whole fleet out.
pub fn load_or_create(
    pki_dir: &Path,
    name: &str,
    passphrase: Option<&Secret>,
    bits: u32,
) -> Result<PrivateKey> {
    let (private, public) =
        (pki_dir.join(format!("{name}.pem")), pki_dir.join(format!("{name}.pub")));
    let failed = |error| Error::other(&private, error);
    let key = match disk::read(&private)? {
        Some(pem) => PrivateKey::parse(&pem, passphrase).map_err(|error| {
            Error::other(
                &private,
                format!("{error}; check `key_pass` or `signing_key_pass`, or restore the file from a backup"),
            )
        })?,
        None if private.is_symlink() || public.symlink_metadata().is_ok() => {
            return Err(Error::other(
                &private,
                format!("the key is gone; restore it, or remove {name}.pem and {name}.pub to make a new one"),
            ));
        }
        None => {
            let key = PrivateKey::generate(bits).map_err(failed)?;
            let pem = key.pem(passphrase).map_err(failed)?;
            if !Draft::new(&private, pem.expose().as_bytes(), 0o400)?.durable()?.create()? {
                return load_or_create(pki_dir, name, passphrase, bits);
            }
            key
        }
    };
    if !public.exists() {
        Draft::new(&public, key.public_pem().map_err(failed)?.as_bytes(), SHARED_FILE)?
            .durable()?
            .replace()?;
    }
    Ok(key)
}

#[cfg(test)]
mod tests {
    use std::fs;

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
