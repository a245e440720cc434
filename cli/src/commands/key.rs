//! Keys are files, so these commands need no running master.

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use saltern_common::crypto::{self, PublicKey};
use saltern_common::event::Event;
use saltern_common::{MinionId, glob, map};
use saltern_master::control::protocol::Site;
use saltern_store::KeyState::{self, Accepted, Pending, Rejected};
use saltern_store::{KeyStore, MinionData};
use serde_json::json;

use crate::arguments::{ChosenKeys, Key};
use crate::client::{bus, control};
use crate::output::{ASIDE, BAD, GOOD, NAME, NOTABLE, Output, paint};

pub(super) fn run(dir: &Path, action: &Key, output: &Output) -> Result<bool> {
    let site = control::site(dir)?;
    let with = |is_included: bool, state| {
        [Pending].into_iter().chain(is_included.then_some(state)).collect::<Vec<_>>()
    };
    match action {
        Key::List { pattern, finger } => list(&site, pattern, *finger, output),
        Key::Accept { chosen, include_rejected } => {
            change(&site, chosen, &with(*include_rejected, Rejected), Some(Accepted), output)
        }
        Key::Reject { chosen, include_accepted } => {
            change(&site, chosen, &with(*include_accepted, Accepted), Some(Rejected), output)
        }
        Key::Delete { chosen } => change(&site, chosen, &KeyState::ALL, None, output),
    }
}

fn list(site: &Site, pattern: &str, with_fingerprints: bool, output: &Output) -> Result<bool> {
    let (keys, mut document) = (KeyStore::new(&site.pki_dir), json!({}));
    // Before a master's first start there is no directory at all.
    if keys.dir(Pending).is_dir() && keys.dir(Rejected).is_dir() {
        keys.accepted_dir()?;
    }
    for (state, style) in KeyState::ALL.into_iter().zip([GOOD, NOTABLE, BAD, BAD]) {
        let mut ids = keys.list(state)?;
        ids.retain(|id| glob::matches(pattern, id.as_str()));
        output.line(paint(style, format!("{} ({})", state.name(), ids.len())));
        for id in &ids {
            let mut line = format!("  {}", paint(anstyle::Style::new(), id));
            if with_fingerprints {
                let fingerprint = crypto::fingerprint(
                    &keys.read(state, id)?.unwrap_or_default(),
                    site.hash_type,
                )?;
                line = format!("{line}  {}", paint(ASIDE, &fingerprint));
                document["fingerprints"][state.name()][id.as_str()] = fingerprint.into();
            }
            output.line(line);
        }
        document[state.name()] = json!(ids);
    }
    output.document(&document);
    Ok(true)
}

/// Moves keys to the state `to`, or with `None` deletes them.
fn change(
    site: &Site,
    chosen: &ChosenKeys,
    from: &[KeyState],
    to: Option<KeyState>,
    output: &Output,
) -> Result<bool> {
    let (act, done) = to.map_or(("delete", "deleted"), |state| {
        (if state == Accepted { "accept" } else { "reject" }, state.name())
    });
    let keys = KeyStore::new(&site.pki_dir);
    let found = select(keys, &chosen.patterns, from)?;
    for (state, id) in found.iter().filter(|_| to == Some(Accepted)) {
        PublicKey::parse(&keys.read(*state, id)?.unwrap_or_default())
            .with_context(|| format!("the key of {id}; delete it"))?;
        ensure!(
            keys.read(Accepted, id)?.is_none(),
            "{id} has an accepted key already; delete that first"
        );
    }
    let has_globs =
        chosen.patterns.iter().any(|pattern| found.iter().all(|(_, id)| id.as_str() != pattern));
    ensure!(chosen.yes || !has_globs || confirm(act, &found, output)?, "nothing was changed");

    for (state, id) in &found {
        to.map_or_else(|| keys.remove(*state, id), |to| keys.transfer(id, *state, to))?;
        output.line(format!("{} {}", paint(NAME, done), paint(anstyle::Style::new(), id)));
    }
    let revoked = found.iter().filter(|(state, _)| *state == Accepted);
    let revoked: Vec<_> = revoked.map(|(_, id)| id.clone()).collect();
    if site.rotate_aes_key && !revoked.is_empty() {
        KeyStore::request_rotation(&site.cachedir)?;
    }
    if !site.preserve_minion_cache {
        MinionData::new(&site.cachedir, site.salt_version).forget_all(&revoked)?;
    }
    // With no master running, nobody is listening.
    let _ = bus::fire(
        site,
        found.iter().map(|(_, id)| {
            Event::new("salt/key", map! { "result" => true, "act" => act, "id" => id })
        }),
    );
    output.document(
        &json!({ done: found.iter().map(|(_, id)| id).collect::<std::collections::BTreeSet<_>>() }),
    );
    Ok(true)
}

/// An exact id is never read as a glob: a stranger can name a minion `*`.
fn select(
    keys: KeyStore<'_>,
    patterns: &[String],
    states: &[KeyState],
) -> Result<Vec<(KeyState, MinionId)>> {
    let mut all = Vec::new();
    for state in states {
        all.extend(keys.list(*state)?.into_iter().map(|id| (*state, id)));
    }
    let mut is_chosen = vec![false; all.len()];
    for pattern in patterns {
        let is_exact = all.iter().any(|(_, id)| id.as_str() == pattern);
        let hits: Vec<_> = all
            .iter()
            .map(|(_, id)| {
                if is_exact { id.as_str() == pattern } else { glob::matches(pattern, id.as_str()) }
            })
            .collect();
        let kinds = states.iter().map(|state| state.name()).collect::<Vec<_>>().join(" or ");
        ensure!(
            hits.contains(&true),
            "no {kinds} key matches `{pattern}`; {}",
            advice(keys, pattern)
        );
        is_chosen.iter_mut().zip(hits).for_each(|(is_chosen, hit)| *is_chosen |= hit);
    }
    Ok(all
        .into_iter()
        .zip(is_chosen)
        .filter_map(|(key, is_chosen)| is_chosen.then_some(key))
        .collect())
}

fn advice(keys: KeyStore<'_>, pattern: &str) -> &'static str {
    let has = |state| {
        MinionId::parse(pattern)
            .is_ok_and(|id| keys.read(state, &id).is_ok_and(|key| key.is_some()))
    };
    match KeyState::ALL.into_iter().find(|state| has(*state)) {
        Some(Accepted) => {
            "it is accepted, and `reject --include-accepted` or `delete` takes that back"
        }
        Some(Rejected) => "it is rejected, and `accept --include-rejected` takes that back",
        Some(KeyState::Denied) => "it is denied; `delete` it, and the minion will offer it again",
        _ => "`saltern key list` shows them all",
    }
}

fn confirm(act: &str, found: &[(KeyState, MinionId)], output: &Output) -> Result<bool> {
    if !io::stdin().is_terminal() {
        return Ok(true);
    }
    found
        .iter()
        .for_each(|(state, id)| output.note(format!("  {} ({})", paint(NAME, id), state.name())));
    output.note(format!("{act} these {} keys? [y/N]", found.len()));
    Ok(matches!(
        io::stdin().lines().next().transpose()?.unwrap_or_default().trim(),
        "y" | "Y" | "yes"
    ))
}
