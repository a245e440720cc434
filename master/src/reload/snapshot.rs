//! What workers are sent of a generation: its settings, and the keys that those call for.
//!
//! A key that is missing is made here, and stays even if the reload is then rejected.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Context;
use nix::unistd::{User, geteuid};
use saltern_common::crypto::{self, Secret, Signing};
use saltern_common::ipc::{Generation, Snapshot};
use saltern_common::msgpack;
use saltern_config::diff::Change;
use saltern_config::{Config, Loaded, Problem, secrets};
use saltern_store::{disk, master_key, user_keys};

use crate::identity;

pub(super) fn make(loaded: &Loaded, generation: Generation) -> Result<Snapshot, Problem> {
    let own =
        User::from_uid(geteuid()).ok().flatten().map_or_else(|| "root".into(), |user| user.name);
    // Stock commands run by root look for `.root_key` unless `user` names another.
    let mut administrators = vec![own, loaded.config.user.clone().unwrap_or_else(|| "root".into())];
    administrators.dedup();
    let user_keys = keys(loaded, &administrators).map_err(|error| {
        loaded
            .files
            .problem(&["publisher_acl".into()], format!("cannot write a user's key: {error}"))
    })?;
    let config = &loaded.config;
    if (!config.publisher_acl.is_empty() || config.plugins.has("external_auth"))
        && let Err(error) = user_keys::make_reachable(&config.cachedir)
    {
        log::warn!(
            "other users may not reach their keys, because `cachedir` is closed to them: {error}"
        );
    }
    Ok(Snapshot {
        generation,
        host_generation: generation,
        settings: msgpack::encode_map(&loaded.resolved).into(),
        user_keys,
        administrators,
        key_signatures: key_signatures(loaded)?,
    })
}

/// Whether the master's key could be signed, without making a key to sign it with.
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

fn sign_master_key(config: &Config) -> anyhow::Result<BTreeMap<String, String>> {
    let (dir, algorithms) = (&config.pki_dir, Signing::ALL.into_iter());
    if !config.master_sign_pubkey {
        return Ok(BTreeMap::new());
    }
    if config.master_use_pubkey_signature {
        let signature = identity::stored_signature(config)?;
        return Ok(algorithms
            .map(|algorithm| (algorithm.name().into(), signature.trim().into()))
            .collect());
    }
    let public = crypto::clean_pem(
        &disk::read_text(&dir.join("master.pub"))?.context("master.pub is missing")?,
    );
    let key = master_key::load_or_create(
        dir,
        &config.master_sign_key_name,
        config.signing_key_pass.as_ref(),
        config.keysize.count() as u32,
    )?;
    algorithms
        .map(|algorithm| {
            Ok((algorithm.name().into(), crypto::base64(&key.sign(public.as_bytes(), algorithm)?)))
        })
        .collect()
}

/// A key file that was removed, or an account that was added, is a change though no setting shows it.
pub(super) fn renewed_user_keys(loaded: &Loaded, running: &Snapshot) -> Vec<Change> {
    let Ok(keys) = keys(loaded, &running.administrators) else { return Vec::new() };
    let (old, shown) =
        (&running.user_keys, |key: Option<&Secret>| key.map(|_| secrets::MASK).into());
    let users: BTreeSet<_> = old.keys().chain(keys.keys()).collect();
    let changed = users
        .into_iter()
        .filter(|user| old.get(*user).map(Secret::expose) != keys.get(*user).map(Secret::expose));
    let change = |user: &String| Change {
        setting: "publisher_acl".into(),
        path: format!("key of {user}"),
        old: shown(old.get(user)),
        new: shown(keys.get(user)),
    };
    changed.map(change).collect()
}

fn keys(
    loaded: &Loaded,
    administrators: &[String],
) -> saltern_store::Result<BTreeMap<String, Secret>> {
    let (config, mut keys) = (&loaded.config, BTreeMap::new());
    for name in administrators {
        keys.insert(name.clone(), user_keys::ensure(&config.cachedir, name, None)?);
    }
    if config.publisher_acl.is_empty() {
        return Ok(keys);
    }
    // A name is looked up wherever accounts are kept. A pattern can only be tried on local ones.
    let local = std::fs::read_to_string("/etc/passwd").unwrap_or_default();
    let names = local
        .lines()
        .filter_map(|line| line.split(':').next())
        .chain(config.publisher_acl.users().map(|user| user.as_str()));
    for name in names.filter(|name| {
        !administrators.iter().any(|known| known == name)
            && !config.publisher_acl.grants(name).is_empty()
    }) {
        if let Ok(Some(user)) = User::from_name(name) {
            // Only root can give a file away. Otherwise the operator has to.
            let owner = geteuid().is_root().then_some(user.uid.as_raw());
            keys.insert(user.name, user_keys::ensure(&config.cachedir, name, owner)?);
        }
    }
    Ok(keys)
}
