//! The address and credentials of a git repository.

use crate::crypto::Secret;

/// How to fetch one git repository.
#[derive(Clone, Debug)]
pub struct GitSource {
    /// The URL is a secret because it may hold a login.
    pub url: Secret,
    pub refspecs: Vec<String>,
    /// The user name and password for http and https.
    pub login: Option<(String, Secret)>,
    /// The path of an SSH key.
    pub private_key: Option<String>,
    pub proxy: Option<Secret>,
    pub verifies_tls: bool,
}
