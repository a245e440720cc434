//! The secret that the masters share, and the keys that are derived from it.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use saltern_common::crypto::{self, SealingKey, Secret};
use serde::{Deserialize, Serialize};

const MIN_BYTES: usize = 32;
const MAX_BYTES: u64 = 64 << 10;
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
/// A [`SealingKey`] has this many bytes.
const KEY_BYTES: usize = 56;

/// This is a key that was made from the secret's file.
#[derive(Clone, Serialize, Deserialize)]
pub struct ClusterSecret(Secret);

impl ClusterSecret {
    /// What an editor adds around the secret is no part of it.
    pub fn read(path: &Path) -> Result<Self> {
        let shown = path.display();
        let mut bytes = Vec::new();
        File::open(path)
            .and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes))
            .with_context(|| {
                format!("cannot read {shown}, which must be the same on each master")
            })?;
        ensure!(
            bytes.len() >= MIN_BYTES,
            "{shown} has {} bytes, and needs {MIN_BYTES}; `openssl rand -hex 32` makes a secret",
            bytes.len()
        );
        let secret = bytes.strip_prefix(BYTE_ORDER_MARK).unwrap_or(&bytes).trim_ascii();
        ensure!(secret.len() >= MIN_BYTES / 2, "{shown} holds little but white space");
        Ok(Self::new(secret))
    }

    pub(crate) fn new(secret: &[u8]) -> Self {
        let digest = openssl::sha::sha512(secret);
        Self(Secret::new(crypto::base64(&digest[..KEY_BYTES])))
    }

    pub(crate) fn records_key(&self) -> Result<SealingKey> {
        Ok(SealingKey::parse(self.0.expose())?.derive(&[b"records"])?)
    }

    /// Clusters that share a secret by mistake still have other links, if their `identity` differs.
    pub(crate) fn links_key(&self, identity: &[u8]) -> Result<[u8; 32]> {
        let key = SealingKey::parse(self.0.expose())?.derive(&[b"links", identity])?;
        Ok(crypto::sha256(key.key_string().expose().as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key_of(content: &str) -> Result<[u8; 32]> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, content).unwrap();
        ClusterSecret::read(file.path())?.links_key(b"")
    }

    #[test]
    fn a_secret_is_the_same_however_an_editor_saves_it() {
        let secret = "0123456789abcdef0123456789abcdef";
        let clean = key_of(secret).unwrap();
        assert_eq!(key_of(&format!("\u{feff}{secret}\r\n")).unwrap(), clean);
        assert_ne!(key_of(&format!("{secret}x")).unwrap(), clean);
    }

    #[test]
    fn a_short_or_blank_secret_is_refused() {
        assert!(key_of("hunter2").unwrap_err().to_string().contains("has 7 bytes, and needs 32"));
        assert!(key_of(&"\n".repeat(40)).unwrap_err().to_string().contains("white space"));
    }
}
