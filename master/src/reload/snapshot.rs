//! What workers are sent of a generation: its settings, and the keys that those call for.
//!
//! A key that is missing is made here, and stays even if the reload is then rejected.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use anyhow::Context;
use nix::unistd::{User, geteuid};
use saltern_common::crypto::{self, Secret, Signing};
use saltern_common::ipc::{Generation, Snapshot};
use saltern_common::msgpack;
use saltern_config::diff::Change;
use saltern_config::{Config, Loaded, Problem, secrets};
use saltern_store::{disk, master_key, user_keys};

use crate::keys::identity;

pub(super) fn make(
    loaded: &Loaded,
    config_dir: &Path,
    generation: Generation,
) -> Result<Snapshot, Problem> {
    let config = &loaded.config;
    let administrators = administrators(config);
    let user_keys = ensure_user_keys(config, &administrators).map_err(|error| {
        let message = format!("cannot write a user's key: {error}");
        loaded.files.problem(&["publisher_acl".into()], message)
    })?;

    let has_other_users = !config.publisher_acl.is_empty() || config.plugins.has("external_auth");
    if has_other_users && let Err(error) = user_keys::make_reachable(&config.cachedir) {
        log::warn!(
            "other users may not reach their keys, because `cachedir` is closed to them: {error}"
        );
    }

    Ok(Snapshot {
        generation,
        host_generation: generation,
        settings: msgpack::encode_map(&loaded.resolved_in(config_dir)).into(),
        user_keys,
        administrators,
        key_signatures: key_signatures(loaded)?,
    })
}

/// Returns the users whose keys allow everything.
fn administrators(config: &Config) -> Vec<String> {
    let own_user = User::from_uid(geteuid()).ok().flatten();
    let own_name = own_user.map_or_else(|| "root".into(), |user| user.name);
    // Stock commands run by root look for `.root_key` unless `user` names another.
    let configured_name = config.user.clone().unwrap_or_else(|| "root".into());

    let mut names = vec![own_name, configured_name];
    names.dedup();
    names
}

/// Fails if the master's key could not be signed. Unlike [`make`], it creates no signing key.
pub(super) fn try_signatures(loaded: &Loaded) -> Result<(), Problem> {
    let config = &loaded.config;
    let exists =
        |suffix| config.pki_dir.join(format!("{}.{suffix}", config.master_sign_key_name)).exists();
    let would_make_one = !config.master_use_pubkey_signature && !exists("pem") && !exists("pub");
    if would_make_one { Ok(()) } else { key_signatures(loaded).map(drop) }
}

fn key_signatures(loaded: &Loaded) -> Result<BTreeMap<String, String>, Problem> {
    sign_master_key(&loaded.config).map_err(|error| {
        let setting = "master_sign_pubkey";
        loaded.files.problem(&[setting.into()], format!("`{setting}`: {error:#}"))
    })
}

/// Returns the signature of the master's public key under the name of each algorithm.
fn sign_master_key(config: &Config) -> anyhow::Result<BTreeMap<String, String>> {
    if !config.master_sign_pubkey {
        return Ok(BTreeMap::new());
    }
    if config.master_use_pubkey_signature {
        let signature = identity::stored_signature(config)?;
        let named =
            Signing::ALL.map(|algorithm| (algorithm.name().into(), signature.trim().into()));
        return Ok(named.into());
    }

    let public_key =
        disk::read_text(&config.pki_dir.join("master.pub"))?.context("master.pub is missing")?;
    let public_key = crypto::clean_pem(&public_key);
    let signing_key = master_key::load_or_create(
        &config.pki_dir,
        &config.master_sign_key_name,
        config.signing_key_pass.as_ref(),
        config.keysize.count() as u32,
    )?;

    let mut signatures = BTreeMap::new();
    for algorithm in Signing::ALL {
        let signature = signing_key.sign(public_key.as_bytes(), algorithm)?;
        signatures.insert(algorithm.name().into(), crypto::base64(&signature));
    }
    Ok(signatures)
}

/// Returns the users' keys that differ from those in force. A key file that was removed, or an
/// account that was added, is a change though no setting shows it.
pub(super) fn renewed_user_keys(loaded: &Loaded, running: &Snapshot) -> Vec<Change> {
    let old_keys = &running.user_keys;
    let Ok(new_keys) = ensure_user_keys(&loaded.config, &running.administrators) else {
        return Vec::new();
    };
    let users: BTreeSet<_> = old_keys.keys().chain(new_keys.keys()).collect();
    let masked = |key: Option<&Secret>| key.map(|_| secrets::MASK).into();

    let mut changes = Vec::new();
    for user in users {
        let old = old_keys.get(user);
        let new = new_keys.get(user);
        if old.map(Secret::expose) != new.map(Secret::expose) {
            changes.push(Change {
                setting: "publisher_acl".into(),
                path: format!("key of {user}"),
                old: masked(old),
                new: masked(new),
            });
        }
    }
    changes
}

/// Returns the key of each user who may publish, and creates the keys that are missing.
fn ensure_user_keys(
    config: &Config,
    administrators: &[String],
) -> saltern_store::Result<BTreeMap<String, Secret>> {
    let mut keys = BTreeMap::new();
    for name in administrators {
        keys.insert(name.clone(), user_keys::ensure(&config.cachedir, name, None)?);
    }
    if config.publisher_acl.is_empty() {
        return Ok(keys);
    }

    // A name is looked up wherever accounts are kept. A pattern can only be tried on local ones.
    let passwd = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    let local_names = passwd.lines().filter_map(|line| line.split(':').next());
    let listed_names = config.publisher_acl.users().map(|user| user.as_str());

    for name in local_names.chain(listed_names) {
        let is_administrator = administrators.iter().any(|known| known == name);
        if is_administrator || config.publisher_acl.grants(name).is_empty() {
            continue;
        }
        if let Ok(Some(user)) = User::from_name(name) {
            // Only root can give a file away. Otherwise the operator has to.
            let owner = geteuid().is_root().then_some(user.uid.as_raw());
            keys.insert(user.name, user_keys::ensure(&config.cachedir, name, owner)?);
        }
    }
    Ok(keys)
}
