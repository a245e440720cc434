//! `saltern key`. Keys are files, so these commands need no running master.

use std::collections::BTreeSet;
use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use saltern_client::control::Control;
use saltern_client::{bus, control};
use saltern_common::crypto::{self, PublicKey};
use saltern_common::event::Event;
use saltern_common::{MinionId, Series, glob, map};
use saltern_protocol::ClientSettings;
use saltern_protocol::{AuditEntry, ClusterMembers, Command};
use saltern_store::KeyState::{self, Accepted, Denied, Pending, Rejected};
use saltern_store::key_change::{self, Action, Change};
use saltern_store::{AuditLog, KeyStore, Person};
use serde_json::json;

use crate::arguments::{ChosenKeys, KeyCommand, KeyListArgs};
use crate::output::{BAD, DIM, GOOD, NAME, NOTABLE, Output, paint, plain};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Operation {
    Accept,
    Reject,
    Delete,
}

/// One key file. A minion can have a key in each state.
struct StoredKey {
    state: KeyState,
    id: MinionId,
}

impl Operation {
    fn verb(self) -> &'static str {
        match self {
            Self::Accept => "accept",
            Self::Reject => "reject",
            Self::Delete => "delete",
        }
    }

    fn past_tense(self) -> &'static str {
        match self {
            Self::Accept => "accepted",
            Self::Reject => "rejected",
            Self::Delete => "deleted",
        }
    }

    fn change_of(self, key: &StoredKey) -> Change<'_> {
        let action = match self {
            Self::Accept => Action::Accept { from: key.state },
            Self::Reject => Action::Reject { from: key.state },
            Self::Delete => Action::Delete { from: key.state },
        };
        Change { id: &key.id, action }
    }
}

pub(super) fn run(dir: &Path, command: &KeyCommand, output: &Output) -> Result<bool> {
    let settings = control::client_settings(dir)?;
    match command {
        KeyCommand::List(args) => list(&settings, args, output)?,
        KeyCommand::Accept { chosen, include_rejected, include_denied } => {
            if let Some(cause) = etcd_error(dir) {
                bail!("accepting a key needs agreement, and etcd is away ({cause})");
            }
            let mut states = vec![Pending];
            states.extend(include_rejected.then_some(Rejected));
            states.extend(include_denied.then_some(Denied));
            change(&settings, Operation::Accept, chosen, &states, output)?;
        }
        KeyCommand::Reject { chosen, include_accepted } => {
            let states: &[_] = if *include_accepted { &[Pending, Accepted] } else { &[Pending] };
            change(&settings, Operation::Reject, chosen, states, output)?;
        }
        KeyCommand::Delete { chosen } => {
            change(&settings, Operation::Delete, chosen, &KeyState::ALL, output)?;
        }
    }
    if matches!(command, KeyCommand::Reject { .. } | KeyCommand::Delete { .. })
        && etcd_error(dir).is_some()
    {
        output.note_warning("etcd is away, so this counts on this master alone until it is back");
    }
    Ok(true)
}

/// Says why the running master of a cluster cannot pass a change on, if it cannot.
fn etcd_error(dir: &Path) -> Option<String> {
    let members: ClusterMembers =
        Control::connect(dir).ok()?.ask(&Command::ClusterMembers {}).ok()?;
    members.etcd_error
}

fn list(settings: &ClientSettings, args: &KeyListArgs, output: &Output) -> Result<()> {
    let store = KeyStore::new(&settings.pki_dir);
    // A missing directory of accepted keys is an error, except before a master's first start, when
    // there are no key directories at all.
    if store.dir(Pending).is_dir() && store.dir(Rejected).is_dir() {
        store.accepted_dir()?;
    }

    let mut document = json!({});
    for state in KeyState::ALL {
        let mut ids = store.list(state)?;
        ids.retain(|id| glob::matches(&args.pattern, id.as_str()));
        let style = match state {
            Accepted => GOOD,
            Pending => NOTABLE,
            Rejected | Denied => BAD,
        };
        output.line(paint(style, format!("{} ({})", state.name(), ids.len())));

        for id in &ids {
            let mut line = format!("  {}", plain(id));
            if args.finger {
                let pem = store.read(state, id)?.unwrap_or_default();
                let fingerprint = crypto::fingerprint(&pem, settings.hash_type)?;
                line = format!("{line}  {}", paint(DIM, &fingerprint));
                document["fingerprints"][state.name()][id.as_str()] = fingerprint.into();
            }
            output.line(line);
        }
        document[state.name()] = json!(ids);
    }
    output.document(&document);
    Ok(())
}

/// Applies `operation` to the chosen keys that are in one of `states`.
fn change(
    settings: &ClientSettings,
    operation: Operation,
    chosen: &ChosenKeys,
    states: &[KeyState],
    output: &Output,
) -> Result<()> {
    let store = KeyStore::new(&settings.pki_dir);
    let keys = select(store, operation, &chosen.patterns, states)?;
    if operation == Operation::Accept {
        let mut seen = BTreeSet::new();
        for key in &keys {
            check_acceptable(store, key)?;
            ensure!(
                seen.insert(&key.id),
                "{} has offered two keys; `delete` both, and the real minion will offer its key \
                 again",
                key.id
            );
        }
    }

    let has_globs = chosen.patterns.iter().any(|pattern| !is_exact_id(pattern, &keys));
    if has_globs && !chosen.yes && io::stdin().is_terminal() {
        ensure!(confirm(operation, &keys, output)?, "nothing was changed");
    }
    apply(settings, operation, &keys, output)
}

fn apply(
    settings: &ClientSettings,
    operation: Operation,
    keys: &[StoredKey],
    output: &Output,
) -> Result<()> {
    let key_settings = key_change::Settings {
        pki_dir: &settings.pki_dir,
        cachedir: &settings.cachedir,
        salt_version: settings.salt_version,
        rotate_aes_key: settings.rotate_aes_key,
        preserve_minion_cache: settings.preserve_minion_cache,
    };
    let changes: Vec<_> = keys.iter().map(|key| operation.change_of(key)).collect();
    let report = key_change::apply(key_settings, &changes);

    // The changes that were made are announced even if a later one failed.
    let done = operation.past_tense();
    for applied in &report.applied {
        output.line(format!("{} {}", paint(NAME, done), plain(applied.change.id)));
    }
    // This command words its events as Salt 3006 does, under either series.
    let events = report.applied.iter().filter_map(|applied| applied.event(Series::V3006));
    // A master writes the audit log from these events. This fails when none is running.
    let fired =
        bus::fire_and_wait(settings, events.map(|data| Event::new(key_change::EVENT_TAG, data)));
    if fired.is_err()
        && let Err(error) = audit(settings, operation, &report)
    {
        output.note_warning(format!("this is not in the audit log: {error}"));
    }

    report.result?;
    // A key can be invalid here only if its file was replaced after `check_acceptable` read it.
    if let Some((_, id)) = report.invalid.first() {
        bail!("the key of {id} is not an RSA key; delete it");
    }
    let ids: BTreeSet<_> = report.applied.iter().map(|applied| applied.change.id).collect();
    output.document(&json!({ done: ids }));
    Ok(())
}

fn audit(
    settings: &ClientSettings,
    operation: Operation,
    report: &key_change::Report<'_>,
) -> Result<()> {
    let log = AuditLog::new(&settings.cachedir);
    let user = Person::behind_this_process().name();
    let action = format!("key.{}", operation.verb());
    for applied in &report.applied {
        log.append(&AuditEntry::new(&user, &action, map! { "id" => applied.change.id }))?;
    }
    Ok(())
}

fn check_acceptable(store: KeyStore<'_>, key: &StoredKey) -> Result<()> {
    let StoredKey { state, id } = key;
    let pem = store.read(*state, id)?.unwrap_or_default();
    PublicKey::parse(&pem).with_context(|| format!("the key of {id}; delete it"))?;
    ensure!(
        *state == Denied || store.read(Accepted, id)?.is_none(),
        "{id} has an accepted key already; delete that first"
    );
    Ok(())
}

/// Returns the keys in `states` that match any of `patterns`. Each pattern must match a key.
fn select(
    store: KeyStore<'_>,
    operation: Operation,
    patterns: &[String],
    states: &[KeyState],
) -> Result<Vec<StoredKey>> {
    let mut keys = Vec::new();
    for &state in states {
        keys.extend(store.list(state)?.into_iter().map(|id| StoredKey { state, id }));
    }

    let mut chosen_ids = BTreeSet::new();
    for pattern in patterns {
        let matched = matching_ids(pattern, &keys);
        if matched.is_empty() {
            let names: Vec<_> = states.iter().map(|state| state.name()).collect();
            bail!(
                "no {} key matches `{pattern}`; {}",
                names.join(" or "),
                advice(store, operation, pattern)
            );
        }
        chosen_ids.extend(matched);
    }
    keys.retain(|key| chosen_ids.contains(&key.id));
    Ok(keys)
}

/// An exact id is never read as a glob, because a stranger can name a minion `*`.
fn matching_ids(pattern: &str, keys: &[StoredKey]) -> Vec<MinionId> {
    let ids = keys.iter().map(|key| &key.id);
    if is_exact_id(pattern, keys) {
        ids.filter(|id| id.as_str() == pattern).cloned().collect()
    } else {
        ids.filter(|id| glob::matches(pattern, id.as_str())).cloned().collect()
    }
}

fn is_exact_id(pattern: &str, keys: &[StoredKey]) -> bool {
    keys.iter().any(|key| key.id.as_str() == pattern)
}

/// Says what to do about a pattern that matched no key in the states that were searched.
fn advice(store: KeyStore<'_>, operation: Operation, pattern: &str) -> &'static str {
    match state_of(store, operation, pattern) {
        Some(Denied) if operation == Operation::Reject => "it is denied, and `delete` removes it",
        Some(Denied) => {
            "it is denied, as is the new key of a reinstalled minion; compare its fingerprint in \
             `key list --finger`, and `accept --include-denied` takes it in place of the old one"
        }
        Some(Accepted) => {
            "it is accepted, and `reject --include-accepted` or `delete` takes that back"
        }
        Some(Rejected) => "it is rejected, and `accept --include-rejected` takes that back",

        Some(Pending) | None => "`saltern key list` shows them all",
    }
}

/// Returns the state of the minion's key that the operator most likely means.
fn state_of(store: KeyStore<'_>, operation: Operation, id: &str) -> Option<KeyState> {
    let id = MinionId::parse(id).ok()?;
    let likeliest = if operation == Operation::Accept { Denied } else { Accepted };
    [likeliest, Denied, Accepted, Pending, Rejected]
        .into_iter()
        .find(|state| matches!(store.read(*state, &id), Ok(Some(_))))
}

fn confirm(operation: Operation, keys: &[StoredKey], output: &Output) -> Result<bool> {
    for key in keys {
        output.note(format!("  {} ({})", paint(NAME, &key.id), key.state.name()));
    }
    output.note(format!("{} these {} keys? [y/N]", operation.verb(), keys.len()));

    let mut answer = String::new();
    io::stdin().read_line(&mut answer)?;
    Ok(matches!(answer.trim(), "y" | "Y" | "yes"))
}
