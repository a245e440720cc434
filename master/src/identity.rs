//! The master's key. It is `master.pem`, but Salt 3008 looks for it under the master's id.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io, thread};

use anyhow::{Context, Result, ensure};
use saltern_common::crypto::{self, PrivateKey};
use saltern_common::ipc::Call;
use saltern_common::{Map, Series};
use saltern_config::{Config, Loaded};
use saltern_host::Host;
use saltern_store::{disk, master_key};

use crate::shared::Shared;

const NAME: &str = "master";
const SALT_DEADLINE: Duration = Duration::from_secs(60);

pub(crate) fn load_or_create(loaded: &Loaded, config_dir: &Path) -> Result<PrivateKey> {
    let config = &loaded.config;
    let other_name = name_in_3008(loaded, config_dir);
    if let Some(warning) = compare(config, other_name.as_deref())? {
        log::warn!("{warning}");
    }
    let bits = config.keysize.count() as u32;
    let key = master_key::load_or_create(&config.pki_dir, NAME, config.key_pass.as_ref(), bits)?;
    add_name(loaded, other_name);
    Ok(key)
}

/// The release before an upgrade may not have made the name. Asking Salt for it takes too long for the hub.
pub(crate) fn add_name_after_upgrade(shared: &Arc<Shared>) -> io::Result<()> {
    let shared = Arc::clone(shared);
    let add = move || {
        let running = shared.running();
        add_name(&running.loaded, name_in_3008(&running.loaded, &shared.config_dir));
    };
    thread::Builder::new().name("key name".into()).spawn(add).map(drop)
}

fn add_name(loaded: &Loaded, name: Option<String>) {
    let Some(name) = name else { return };
    let pki_dir = &loaded.config.pki_dir;
    let mut added = master_key::copy(pki_dir, NAME, &name);
    // Salt makes a new key if it finds only links under the names that it looks for. So `master.pem` stays a
    // file while the other name follows the host's, which may change.
    if loaded.resolved.field("id").is_truthy() {
        added = added.and_then(|()| master_key::link(pki_dir, NAME, &name));
    }
    if let Err(error) = added {
        log::warn!("Salt 3008 may not find the master's key as {name}.pem: {error}");
    }
}

/// Fails where [`load_or_create`] would, and gives its warning. Changes nothing.
pub(crate) fn inspect(loaded: &Loaded, config_dir: &Path) -> Result<Option<String>> {
    let config = &loaded.config;
    // Without another key, the name would change nothing.
    let is_other_key = |file: &String| file.strip_suffix(".pem").is_some_and(|name| name != NAME);
    let has_other_key = disk::list(&config.pki_dir)?.iter().any(is_other_key);
    let other_name = if has_other_key { name_in_3008(loaded, config_dir) } else { None };
    let warning = compare(config, other_name.as_deref())?;
    master_key::load(&config.pki_dir, NAME, config.key_pass.as_ref())?;
    Ok(warning)
}

/// Fails if the master's key could not be signed. Changes nothing.
pub(crate) fn inspect_signing(config: &Config) -> Result<()> {
    if config.master_sign_pubkey && config.master_use_pubkey_signature {
        stored_signature(config)?;
    } else if config.master_sign_pubkey {
        let passphrase = config.signing_key_pass.as_ref();
        master_key::load(&config.pki_dir, &config.master_sign_key_name, passphrase)?;
    }
    Ok(())
}

/// The signature of the master's key that was made beforehand.
pub(crate) fn stored_signature(config: &Config) -> Result<String> {
    let dir = &config.pki_dir;
    // Salt's two series give the file different names.
    let made = disk::list(dir)?.into_iter().find(|name| name.ends_with("_pubkey_signature"));
    let name = (config.master_pubkey_signature.clone().or(made))
        .unwrap_or_else(|| "master_pubkey_signature".into());
    disk::read_text(&dir.join(&name))?
        .with_context(|| format!("{name} is missing; `salt-key --gen-signature` makes it"))
}

/// Minions have pinned one key, so it must not depend on which master runs.
fn compare(config: &Config, other_name: Option<&str>) -> Result<Option<String>> {
    let Some(name) = other_name else { return Ok(None) };
    let [ours, _] = master_key::paths(&config.pki_dir, NAME);
    let [theirs, _] = master_key::paths(&config.pki_dir, name);
    ensure!(
        ours.symlink_metadata().is_ok() || !theirs.exists(),
        "{} is missing, but Salt 3008's {name}.pem is there; copy that to master.pem, \
        or remove {name}.pem and {name}.pub to make a new key",
        ours.display()
    );
    let differs =
        public_key(config, NAME).zip(public_key(config, name)).is_some_and(|(a, b)| a != b);
    Ok(differs.then(|| {
        format!(
            "{} is another key than master.pem, which is the one in use; salt-master 3008 would use \
            the former, so remove the pair that minions do not know",
            theirs.display()
        )
    }))
}

fn name_in_3008(loaded: &Loaded, config_dir: &Path) -> Option<String> {
    if loaded.config.saltern.salt_version != Series::V3008 {
        return None;
    }
    // Only Salt can say what it makes of the host's name. That takes a second, so it is asked once.
    let ask_salt = || {
        let host = Host::of(loaded, config_dir, &std::env::temp_dir())?;
        let id = host.call(&Call::new("master_id", &Map::new()), SALT_DEADLINE).ok()?;
        id.as_str().map(Into::into)
    };
    match stated_id(loaded) {
        Some(id) => key_name(id),
        None if has_second_name(&loaded.config) => None,
        None => key_name(ask_salt()?),
    }
}

/// From the setting, or else from the file in which a minion on this machine keeps its own.
fn stated_id(loaded: &Loaded) -> Option<String> {
    let settings = &loaded.resolved;
    if settings.contains_key("append_domain") || settings.contains_key("minion_id_caching") {
        return None;
    }
    if let Some(id) = settings.text("id").filter(|id| !id.is_empty()) {
        return Some(id.into());
    }
    let cached = fs::read_to_string(loaded.config.root_dir.join("etc/salt/minion_id")).ok()?;
    let id = cached.trim_start_matches('\u{feff}').lines().next()?.trim();
    (!matches!(id, "" | "localhost")).then(|| format!("{id}_master"))
}

fn key_name(id: String) -> Option<String> {
    let name = id.strip_suffix("_master").unwrap_or(&id);
    (name != NAME && !name.is_empty() && !name.contains('/')).then(|| name.into())
}

fn has_second_name(config: &Config) -> bool {
    let Some(ours) = public_key(config, NAME) else { return false };
    let files = disk::list(&config.pki_dir).unwrap_or_default();
    let mut names = files.iter().filter_map(|file| file.strip_suffix(".pub"));
    names.any(|name| name != NAME && public_key(config, name).as_ref() == Some(&ours))
}

fn public_key(config: &Config, name: &str) -> Option<String> {
    let [_, path] = master_key::paths(&config.pki_dir, name);
    Some(crypto::clean_pem(&fs::read_to_string(path).ok()?))
}
