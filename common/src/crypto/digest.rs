use std::io::{self, Read};

use openssl::hash::{Hasher, MessageDigest};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

/// The values of Salt's `hash_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum HashType {
    Md5,
    Sha1,
    Sha224,
    Sha256,
    Sha384,
    Sha512,
}

impl HashType {
    pub fn name(self) -> &'static str {
        self.name_and_digest().0
    }

    /// Returns the hex digest of all that `input` yields.
    pub fn hex(self, mut input: impl Read) -> io::Result<String> {
        let mut hasher = Hasher::new(self.name_and_digest().1)?;
        io::copy(&mut input, &mut hasher)?;
        Ok(hex::encode(hasher.finish()?))
    }

    /// Returns the digest of `input`, in base64.
    pub fn base64(self, input: &[u8]) -> io::Result<String> {
        Ok(super::base64(&openssl::hash::hash(self.name_and_digest().1, input)?))
    }

    fn name_and_digest(self) -> (&'static str, MessageDigest) {
        match self {
            Self::Md5 => ("md5", MessageDigest::md5()),
            Self::Sha1 => ("sha1", MessageDigest::sha1()),
            Self::Sha224 => ("sha224", MessageDigest::sha224()),
            Self::Sha256 => ("sha256", MessageDigest::sha256()),
            Self::Sha384 => ("sha384", MessageDigest::sha384()),
            Self::Sha512 => ("sha512", MessageDigest::sha512()),
        }
    }
}

pub fn sha256(bytes: &[u8]) -> [u8; 32] {
    Sha256::digest(bytes).into()
}

/// Returns a key's fingerprint, as `salt-call key.finger` prints it on the minion.
pub fn fingerprint(pem: &str, hash: HashType) -> io::Result<String> {
    let is_body = |line: &&str| !line.trim().is_empty() && !line.starts_with("-----");
    let body: String = pem.lines().filter(is_body).flat_map(|line| [line, "\n"]).collect();
    let digits = hash.hex(body.as_bytes())?;
    let pairs: Vec<_> = (0..digits.len()).step_by(2).map(|at| &digits[at..at + 2]).collect();
    Ok(pairs.join(":"))
}
