//! The master's key, which all masters of a cluster share.

use std::collections::BTreeMap;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use saltern_cluster::{Transaction, Unavailable};
use saltern_common::crypto::{self, PrivateKey, Secret};
use saltern_config::Config;
use saltern_store::disk::{self, Draft, SHARED_FILE};
use saltern_store::{KeyState, KeyStore, master_key};

use super::{Joining, RETRY_DELAY, TRIES};
use crate::format::v1::cluster::records::{IDENTITY, Identity};
use crate::state::Store;

/// A master that has never joined waits this long for etcd.
const FIRST_CONTACT: Duration = Duration::from_secs(10);
const PRIVATE_KEY_MODE: u32 = 0o400;

impl Joining {
    /// Gives this master the cluster's key, or the cluster this master's. A master that has another
    /// key is refused before anything of it is touched.
    pub(crate) fn agree_on_identity(&mut self, config: &Config, store: &Store) -> Result<()> {
        let has_joined = self.membership(store)?.is_some_and(|before| !before.has_run_alone);
        let own = master_key::load(&config.pki_dir, "master", config.key_pass.as_ref())?;
        let began = Instant::now();
        let identity = loop {
            match self.runtime.block_on(self.find_or_seed(config, own.as_ref())) {
                Err(error) if error.is::<Unavailable>() && has_joined && own.is_some() => {
                    log::error!("starting without etcd: {error}");
                    return Ok(());
                }
                Err(error) if error.is::<Unavailable>() => ensure!(
                    began.elapsed() < FIRST_CONTACT,
                    "etcd must answer when a master first joins its cluster: {error}"
                ),
                found => break found?,
            }
            thread::sleep(RETRY_DELAY);
        };
        let agreed = PrivateKey::parse(identity.master_pem.expose().as_bytes(), None)?;
        match own {
            Some(own) => self.ensure_same_key(config, &own, &agreed)?,
            None => {
                let pem = agreed.pem(config.key_pass.as_ref())?;
                add_file(&config.pki_dir.join("master.pem"), &pem)?;
            }
        }
        for (name, content) in identity.signing_files.iter().filter(|(name, _)| !name.contains('/'))
        {
            add_file(&config.pki_dir.join(name), content)?;
        }
        self.has_etcd = true;
        Ok(())
    }

    async fn find_or_seed(&self, config: &Config, own: Option<&PrivateKey>) -> Result<Identity> {
        for _ in 0..TRIES {
            if let Some(record) = self.records.get(IDENTITY).await? {
                ensure!(
                    record.value.is_some(),
                    "the cluster under {} in etcd has another secret than {}; copy that file from \
                     one of its masters, or choose another `saltern.cluster.prefix`",
                    self.settings.prefix,
                    self.settings.secret_file.display()
                );
                return record.decode();
            }
            let master_pem = match own {
                Some(own) => own.pem(None)?,
                None => PrivateKey::generate(config.keysize.count() as u32)?.pem(None)?,
            };
            if config.master_sign_pubkey && !config.master_use_pubkey_signature {
                let passphrase = config.signing_key_pass.as_ref();
                let bits = config.keysize.count() as u32;
                let name = &config.master_sign_key_name;
                master_key::load_or_create(&config.pki_dir, name, passphrase, bits)?;
            }
            let identity = self.identity(config, master_pem)?;
            let mut seed = Transaction::default();
            if self
                .records
                .commit(seed.if_at(IDENTITY, 0).put(IDENTITY, &identity))
                .await?
                .is_some()
            {
                let prefix = &self.settings.prefix;
                match own {
                    Some(_) => log::info!("this master is the first of its cluster"),
                    None => log::warn!(
                        "there was no cluster under {prefix} in etcd, so this master has begun \
                        one with a new key, which no minion knows; if it was to join one, stop \
                        it, and see docs/cluster.md"
                    ),
                }
                return Ok(identity);
            }
        }
        bail!("the cluster's identity in etcd keeps changing")
    }

    pub(super) fn identity(&self, config: &Config, master_pem: Secret) -> Result<Identity> {
        let mut signing_files = BTreeMap::new();
        let pair = ["pem", "pub"].map(|suffix| format!("{}.{suffix}", config.master_sign_key_name));
        let is_for_signing = |name: &String| {
            pair.contains(name)
                || name.ends_with("_pubkey_signature")
                || config.master_pubkey_signature.as_ref() == Some(name)
        };
        for name in disk::list(&config.pki_dir)?.into_iter().filter(is_for_signing) {
            let content = disk::read_text(&config.pki_dir.join(&name))?.unwrap_or_default();
            signing_files.insert(name, Secret::new(content));
        }
        Ok(Identity { master_pem, signing_files, seeder: self.settings.name.clone() })
    }

    fn ensure_same_key(
        &self,
        config: &Config,
        own: &PrivateKey,
        agreed: &PrivateKey,
    ) -> Result<()> {
        let own = crypto::fingerprint(&own.public_pem()?, config.hash_type)?;
        let agreed = crypto::fingerprint(&agreed.public_pem()?, config.hash_type)?;
        let accepted = KeyStore::new(&config.pki_dir).list(KeyState::Accepted)?.len();
        ensure!(
            own == agreed,
            "this master has another identity than its cluster, and nothing was changed: its key \
             is {own}, and the cluster's is {agreed}\n\
             if its {accepted} accepted minions are your fleet, stop the other masters, remove \
             their `pki_dir`, run `etcdctl del --prefix {}`, and start this one first\n\
             if the cluster has your fleet, move {} away",
            self.settings.prefix,
            config.pki_dir.display()
        );
        Ok(())
    }
}

/// A file that is there already stays.
fn add_file(path: &Path, content: &Secret) -> disk::Result<()> {
    let is_private = path.extension().is_some_and(|suffix| suffix == "pem");
    let mode = if is_private { PRIVATE_KEY_MODE } else { SHARED_FILE };
    if !path.exists() {
        Draft::new(path, content.expose().as_bytes(), mode)?.durable()?.create()?;
    }
    Ok(())
}
