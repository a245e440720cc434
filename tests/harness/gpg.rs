//! A GPG keyring for a site's master.

use std::path::PathBuf;
use std::process::Command;

use crate::{Ran, Site, run};

/// Dropping this ends the keyring's agent.
pub struct Keyring {
    dir: PathBuf,
}

impl Keyring {
    /// Makes a key in this directory of the site. `algorithm` is one of gpg's, such as `rsa2048`.
    pub fn new(site: &Site, dir: &str, algorithm: &str) -> Self {
        site.write(&format!("{dir}/gpg.conf"), "");
        let keyring = Self { dir: site.path(dir) };
        keyring.gpg(&["--passphrase=", "--quick-generate-key", "master", algorithm, "default"]);
        keyring
    }

    /// Returns a PGP message, as a string in JSON or YAML.
    pub fn encrypt(&self, plaintext: &str) -> String {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, plaintext).unwrap();
        let path = file.path().to_str().unwrap();
        let message = self.gpg(&["--armor", "--recipient=master", "--output=-", "--encrypt", path]);
        serde_json::Value::from(message.out).to_string()
    }

    fn gpg(&self, arguments: &[&str]) -> Ran {
        run(Command::new("gpg").arg("--homedir").arg(&self.dir).arg("--batch").args(arguments)).ok()
    }
}

impl Drop for Keyring {
    fn drop(&mut self) {
        run(Command::new("gpgconf").arg("--homedir").arg(&self.dir).args(["--kill", "all"]));
    }
}
