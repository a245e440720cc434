//! The rules that accept or reject a new key without an operator. Their files are read live.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context as _, Result, ensure};
use nix::unistd::{Gid, getegid, getgroups};
use saltern_common::regex::NamePattern;
use saltern_common::{MinionId, Value, python, text};
use saltern_config::Config;
use saltern_store::{KeyStore, disk};

/// An unreadable file is an error, so that nobody gets in while it is.
pub(crate) fn rejects(config: &Config, id: &MinionId) -> Result<bool> {
    let Some(path) = &config.autoreject_file else { return Ok(false) };
    Ok(rules(path)?.iter().any(|rule| NamePattern::new(rule).may_match(id.as_str())))
}

pub(crate) fn accepts(config: &Config, id: &MinionId, grains: &Value) -> bool {
    let by_name = |path: &PathBuf| {
        trusted_rules(config, path).iter().any(|rule| NamePattern::new(rule).matches(id.as_str()))
    };
    // The names come from the directory. Those that the minion sent never become a path.
    let by_grain = |dir: &PathBuf| {
        let is_listed = |grain: &String| {
            let claimed = grains.field(grain);
            !claimed.is_nil()
                && trusted_rules(config, &dir.join(grain)).contains(&python::str(claimed))
        };
        disk::list(dir).unwrap_or_default().iter().any(is_listed)
    };
    config.auto_accept
        || config.autosign_file.iter().any(by_name)
        || has_fresh_ticket(config, id)
        || config.autosign_grains_dir.iter().any(by_grain)
}

/// A ticket in `minions_autosign` is good for one key.
pub(crate) fn remove_ticket(config: &Config, id: &MinionId) -> Result<()> {
    disk::remove(&ticket(config, id))?;
    Ok(())
}

fn ticket(config: &Config, id: &MinionId) -> PathBuf {
    KeyStore::new(&config.pki_dir).autosign_dir().join(id.as_str())
}

fn has_fresh_ticket(config: &Config, id: &MinionId) -> bool {
    let minutes = config.autosign_timeout.count() as u64;
    let written = fs::metadata(ticket(config, id)).and_then(|file| file.modified());
    written.is_ok_and(|written| {
        minutes == 0 || written.elapsed().unwrap_or_default().as_secs() < minutes * 60
    })
}

/// A file that cannot be read or trusted has no rules.
fn trusted_rules(config: &Config, path: &Path) -> Vec<String> {
    ensure_others_cannot_write(config, path)
        .and_then(|()| rules(path))
        .inspect_err(|error| log::warn!("no key is accepted by this rule: {error:#}"))
        .unwrap_or_default()
}

fn ensure_others_cannot_write(config: &Config, path: &Path) -> Result<()> {
    let Ok(file) = fs::metadata(path) else { return Ok(()) };
    let group = Gid::from_raw(file.gid());
    let trusts_group =
        config.permissive_pki_access && (getegid() == group || getgroups()?.contains(&group));
    let forbidden_bits = if trusts_group { 0o002 } else { 0o022 };
    ensure!(
        file.mode() & forbidden_bits == 0,
        "others can write {}; run `chmod go-w` on it",
        path.display()
    );
    Ok(())
}

fn rules(path: &Path) -> Result<Vec<String>> {
    let text = text::decode_file(&disk::read(path)?.unwrap_or_default())
        .with_context(|| path.display().to_string())?;
    Ok(text
        .lines()
        .map(str::trim)
        .filter(|line| !line.is_empty() && !line.starts_with('#'))
        .map(Into::into)
        .collect())
}
