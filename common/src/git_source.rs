use crate::crypto::Secret;

/// How to fetch one git repository.
#[derive(Clone, Debug)]
pub struct GitSource {
    /// It may hold a login.
    pub url: Secret,
    pub refspecs: Vec<String>,
    pub login: Option<(String, Secret)>,
    /// The path of an SSH key.
    pub private_key: Option<String>,
    pub proxy: Option<Secret>,
    pub verifies_tls: bool,
}
