//! Version 1 of the tokens: JSON in `tokens.json`, and in a cluster msgpack in etcd.

use saltern_protocol::TokenInfo;
use serde::{Deserialize, Serialize};

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Tokens {
    pub(crate) tokens: Vec<Token>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Token {
    pub(crate) info: TokenInfo,
    /// The SHA-256 of the secret, in base64. A secret has 256 random bits, so it needs no salt.
    pub(crate) digest: String,
}
