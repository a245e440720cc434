//! Salt's cryptography, done by OpenSSL and, for AES and HMAC, by RustCrypto.

mod digest;
mod rsa;
mod sealing;

use std::fmt;

use serde::{Deserialize, Serialize};

pub use digest::{HashType, fingerprint, sha256};
pub use rsa::{Encryption, PrivateKey, PublicKey, Signing, clean_pem};
pub use sealing::SealingKey;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the message was not sealed with this key")]
    NotAuthentic,
    #[error("not a valid key: {0}")]
    BadKey(&'static str),
    #[error("OpenSSL: {0}")]
    OpenSsl(#[from] openssl::error::ErrorStack),
}

/// Text that must not be printed, and is compared in constant time.
#[derive(Clone, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn new(text: impl Into<String>) -> Self {
        Self(text.into())
    }

    pub fn expose(&self) -> &str {
        &self.0
    }

    /// Returns whether `offered` is this secret, in constant time.
    pub fn is(&self, offered: &[u8]) -> bool {
        same_bytes(self.0.as_bytes(), offered)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Secret(..)")
    }
}

/// Compares in constant time.
pub fn same_bytes(a: &[u8], b: &[u8]) -> bool {
    a.len() == b.len() && openssl::memcmp::eq(a, b)
}

/// Returns 32 random hex characters.
pub fn nonce() -> Result<String, Error> {
    Ok(hex::encode(random::<16>()?))
}

pub fn base64(bytes: &[u8]) -> String {
    openssl::base64::encode_block(bytes)
}

pub fn from_base64(text: &str) -> Option<Vec<u8>> {
    openssl::base64::decode_block(&text.split_whitespace().collect::<String>()).ok()
}

fn random<const N: usize>() -> Result<[u8; N], Error> {
    let mut bytes = [0; N];
    // The kernel's generator is the quicker for a few bytes. OpenSSL's has other sources too.
    getrandom::fill(&mut bytes).or_else(|_| openssl::rand::rand_bytes(&mut bytes))?;
    Ok(bytes)
}
