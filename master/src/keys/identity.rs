//! The master's key. It is `master.pem`, but Salt 3008 looks for it under the master's id.

use std::path::{Path, PathBuf};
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

use crate::shared::Running;

const NAME: &str = "master";
const SALT_DEADLINE: Duration = Duration::from_secs(60);

pub(crate) fn load_or_create(loaded: &Loaded, config_dir: &Path) -> Result<PrivateKey> {
    let config = &loaded.config;
    let second_name = name_in_3008(loaded, config_dir);
    if let Some(warning) = compare_with_3008(config, second_name.as_deref())? {
        log::warn!("{warning}");
    }

    let bits = config.keysize.count() as u32;
    let key = master_key::load_or_create(&config.pki_dir, NAME, config.key_pass.as_ref(), bits)?;
    add_second_name(loaded, second_name);
    Ok(key)
}

/// Gives the key its name for Salt 3008, which the release before an upgrade may not have done.
/// This has a thread of its own, because asking Salt for the name takes too long for the hub.
pub(crate) fn add_name_after_upgrade(running: Arc<Running>, config_dir: PathBuf) -> io::Result<()> {
    let add = move || add_second_name(&running.loaded, name_in_3008(&running.loaded, &config_dir));
    thread::Builder::new().name("key name".into()).spawn(add).map(drop)
}

/// Makes the master's key available under a second name.
fn add_second_name(loaded: &Loaded, name: Option<String>) {
    let Some(name) = name else { return };
    let pki_dir = &loaded.config.pki_dir;
    let mut added = master_key::copy(pki_dir, NAME, &name);
    // Salt makes a new key if it finds only links under the names that it looks for. So
    // `master.pem` becomes a link only if `id` is set. Otherwise the second name follows the host's
    // name, which may change.
    if loaded.resolved.field("id").is_truthy() {
        added = added.and_then(|()| master_key::link(pki_dir, NAME, &name));
    }
    if let Err(error) = added {
        log::warn!("Salt 3008 may not find the master's key as {name}.pem: {error}");
    }
}

/// Fails where [`load_or_create`] would, and returns its warning, without changing anything.
pub(crate) fn inspect(loaded: &Loaded, config_dir: &Path) -> Result<Option<String>> {
    let config = &loaded.config;
    // The second name can be slow to find, and matters only if there is another key.
    let is_other_key = |file: &String| file.strip_suffix(".pem").is_some_and(|name| name != NAME);
    let has_other_key = disk::list(&config.pki_dir)?.iter().any(is_other_key);
    let second_name = if has_other_key { name_in_3008(loaded, config_dir) } else { None };

    let warning = compare_with_3008(config, second_name.as_deref())?;
    master_key::load(&config.pki_dir, NAME, config.key_pass.as_ref())?;
    Ok(warning)
}

/// Fails if the master's key could not be signed, without changing anything.
pub(crate) fn inspect_signing(config: &Config) -> Result<()> {
    if config.master_sign_pubkey && config.master_use_pubkey_signature {
        stored_signature(config)?;
    } else if config.master_sign_pubkey {
        let passphrase = config.signing_key_pass.as_ref();
        master_key::load(&config.pki_dir, &config.master_sign_key_name, passphrase)?;
    }
    Ok(())
}

/// Reads the signature of the master's key that `salt-key --gen-signature` has made.
pub(crate) fn stored_signature(config: &Config) -> Result<String> {
    let dir = &config.pki_dir;
    // Salt's two series give the file different names.
    let found = disk::list(dir)?.into_iter().find(|name| name.ends_with("_pubkey_signature"));
    let configured = config.master_pubkey_signature.clone();
    let name = configured.or(found).unwrap_or_else(|| "master_pubkey_signature".into());
    disk::read_text(&dir.join(&name))?
        .with_context(|| format!("{name} is missing; `salt-key --gen-signature` makes it"))
}

/// Fails if only Salt 3008 has a key, and returns a warning if it has another key than saltern.
/// Minions have pinned one key, so the key must not depend on which master runs.
fn compare_with_3008(config: &Config, second_name: Option<&str>) -> Result<Option<String>> {
    let Some(name) = second_name else { return Ok(None) };
    let [ours, _] = master_key::paths(&config.pki_dir, NAME);
    let [theirs, _] = master_key::paths(&config.pki_dir, name);
    ensure!(
        ours.symlink_metadata().is_ok() || !theirs.exists(),
        "{} is missing, but Salt 3008's {name}.pem is there; copy that to master.pem, \
        or remove {name}.pem and {name}.pub to make a new key",
        ours.display()
    );

    let both_keys = public_key(config, NAME).zip(public_key(config, name));
    let differs = both_keys.is_some_and(|(our_key, their_key)| our_key != their_key);
    Ok(differs.then(|| {
        format!(
            "{} is another key than master.pem, which is the one in use; salt-master 3008 would \
            use the former, so remove the pair that minions do not know",
            theirs.display()
        )
    }))
}

/// Returns the name under which Salt 3008 looks for the key, unless no second name is needed.
fn name_in_3008(loaded: &Loaded, config_dir: &Path) -> Option<String> {
    if loaded.config.saltern.salt_version != Series::V3008 {
        return None;
    }
    // Only Salt can say what id it makes of the host's name. That takes a second, so Salt is asked
    // only until the key has a second name.
    let ask_salt = || {
        let host = Host::of(loaded, config_dir, &std::env::temp_dir())?;
        let id = host.call(&Call::new("master_id", &Map::new()), SALT_DEADLINE).ok()?;
        id.as_str().map(Into::into)
    };
    match known_id(loaded) {
        Some(id) => key_name(id),
        None if has_second_name(&loaded.config) => None,
        None => key_name(ask_salt()?),
    }
}

/// Returns the master's id if it can be known without Salt: from the `id` setting, or else from the
/// file in which a minion on this machine caches its own id.
fn known_id(loaded: &Loaded) -> Option<String> {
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
    let is_usable = name != NAME && !name.is_empty() && !name.contains('/');
    is_usable.then(|| name.into())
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
