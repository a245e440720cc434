//! Lists and changes minions' keys, for a front that cannot reach their files.

use saltern_common::audit::AuditEntry;
use saltern_common::crypto::{HashType, fingerprint};
use saltern_common::{Map, MinionId, glob, map};
use saltern_config::Config;
use saltern_store::key_change::{self, Action, Change};
use saltern_store::{KeyState, KeyStore};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Api;
use super::handlers::{Handlers, Result, run_blocking};
use crate::shared::CommandError;

const USUAL_LIMIT: usize = 100;
const MAX_LIMIT: usize = 1000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct KeyFilter {
    /// `accepted`, `pending`, `rejected` or `denied`; separate several with commas.
    state: Option<String>,
    /// A glob of ids.
    id: Option<String>,
    offset: Option<usize>,
    limit: Option<usize>,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct KeyList {
    keys: Vec<KeyInfo>,
    /// How many match, on all pages.
    total: usize,
}

#[derive(Serialize, JsonSchema)]
pub(crate) struct KeyInfo {
    id: MinionId,
    state: &'static str,
    /// As `salt-call --local key.finger` prints it on the minion.
    fingerprint: String,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct KeyChange {
    /// The state that the key is in now. The default is `pending`, or for a deletion every state.
    pub(crate) state: Option<String>,
    /// The change is refused unless the key has this fingerprint.
    fingerprint: Option<String>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum KeyAction {
    Accept,
    Reject,
    Delete,
}

impl KeyAction {
    pub(crate) fn verb(self) -> &'static str {
        match self {
            Self::Accept => "accept",
            Self::Reject => "reject",
            Self::Delete => "delete",
        }
    }
}

impl Api {
    pub(crate) async fn list_keys(&self, filter: KeyFilter) -> Result<KeyList> {
        self.on_hub(async |handlers| {
            let running = handlers.live.running();
            run_blocking(&handlers.threads.readers, move || list(running.config(), &filter)).await?
        })
        .await
    }

    /// Returns the keys that were changed, as they were before.
    pub(crate) async fn change_key(
        &self,
        user: String,
        action: KeyAction,
        id: MinionId,
        change: KeyChange,
    ) -> Result<KeyList> {
        let guard = self.gate.guard();
        self.on_hub(async move |handlers| {
            let name = format!("key.{}", action.verb());
            let mut details = map! { "id" => &id, "state" => change.state.as_ref() };
            let changed = handlers.change_key(action, id, change).await;
            handlers.record(match &changed {
                Ok(list) => {
                    details.set("fingerprint", list.keys.first().map(|key| &key.fingerprint));
                    AuditEntry::new(&user, &name, details)
                }
                Err(error @ (CommandError::Failed(_) | CommandError::TimedOut(_))) => {
                    details.extend(map! { "result" => "failed", "cause" => error.to_string() });
                    AuditEntry::new(&user, &name, details)
                }
                Err(error) => AuditEntry::refusal(&user, &name, details, error),
            });
            drop(guard);
            changed
        })
        .await
    }
}

impl Handlers {
    async fn change_key(
        &self,
        action: KeyAction,
        id: MinionId,
        change: KeyChange,
    ) -> Result<KeyList> {
        if let Some(cluster) = self.cluster.as_ref().filter(|_| action == KeyAction::Accept) {
            cluster.peers.agreement.require_etcd()?;
        }
        let running = self.live.running();
        let apply = move || apply(running.config(), action, &id, &change);
        // A change that has begun is waited for, so that its event is not lost.
        let thread = self.threads.readers.reserve().await.map_err(CommandError::failed)?;
        let (keys, events) = thread.run(apply).await.map_err(CommandError::failed)??;
        for data in events {
            self.bus.fire(key_change::EVENT_TAG, data);
        }
        Ok(KeyList { total: keys.len(), keys })
    }
}

fn parse_state(name: &str) -> Result<KeyState> {
    let state = KeyState::ALL.into_iter().find(|state| state.name() == name);
    state.ok_or_else(|| {
        CommandError::Invalid("a key is accepted, pending, rejected or denied".into())
    })
}

fn describe(
    keys: KeyStore<'_>,
    state: KeyState,
    id: &MinionId,
    hash: HashType,
) -> Result<Option<KeyInfo>> {
    let Some(pem) = keys.read(state, id).map_err(CommandError::failed)? else { return Ok(None) };
    let fingerprint = fingerprint(&pem, hash).map_err(CommandError::failed)?;
    Ok(Some(KeyInfo { id: id.clone(), state: state.name(), fingerprint }))
}

fn list(config: &Config, filter: &KeyFilter) -> Result<KeyList> {
    let store = KeyStore::new(&config.pki_dir);
    let states = filter.state.as_deref().unwrap_or("pending,denied,rejected,accepted");
    let states: Vec<_> = states.split(',').map(parse_state).collect::<Result<_>>()?;
    let mut all = Vec::new();
    for state in states.into_iter().take(KeyState::ALL.len()) {
        let mut ids = store.list(state).map_err(CommandError::failed)?;
        ids.retain(|id| filter.id.as_ref().is_none_or(|glob| glob::matches(glob, id.as_str())));
        all.extend(ids.into_iter().map(|id| (state, id)));
    }
    let limit = filter.limit.unwrap_or(USUAL_LIMIT).min(MAX_LIMIT);
    let mut keys = Vec::new();
    for (state, id) in all.iter().skip(filter.offset.unwrap_or(0)).take(limit) {
        keys.extend(describe(store, *state, id, config.hash_type)?);
    }
    Ok(KeyList { keys, total: all.len() })
}

/// Returns the keys that were changed, and the data of their events.
fn apply(
    config: &Config,
    action: KeyAction,
    id: &MinionId,
    change: &KeyChange,
) -> Result<(Vec<KeyInfo>, Vec<Map>)> {
    let store = KeyStore::new(&config.pki_dir);
    let states = match &change.state {
        Some(name) => vec![parse_state(name)?],
        None if action == KeyAction::Delete => KeyState::ALL.into(),
        None => vec![KeyState::Pending],
    };
    let mut keys = Vec::new();
    let mut changes = Vec::new();
    for from in states {
        let Some(key) = describe(store, from, id, config.hash_type)? else { continue };
        if change.fingerprint.as_ref().is_some_and(|seen| *seen != key.fingerprint) {
            return Err(CommandError::Refused("the key has another fingerprint now".into()));
        }
        let action = match action {
            KeyAction::Accept
                if from != KeyState::Denied && store.is_accepted(id).unwrap_or(true) =>
            {
                return Err(CommandError::Refused(format!("{id} has an accepted key already")));
            }
            KeyAction::Reject if from == KeyState::Rejected => {
                return Err(CommandError::Refused(format!("the key of {id} is rejected already")));
            }
            KeyAction::Accept => Action::Accept { from },
            KeyAction::Reject => Action::Reject { from },
            KeyAction::Delete => Action::Delete { from },
        };
        keys.push(key);
        changes.push(Change { id, action });
    }

    let series = config.saltern.salt_version;
    let settings = key_change::Settings {
        pki_dir: &config.pki_dir,
        cachedir: &config.cachedir,
        salt_version: series,
        rotate_aes_key: config.rotate_aes_key,
        preserve_minion_cache: config.preserve_minion_cache,
    };
    let report = key_change::apply(settings, &changes);
    let events: Vec<_> =
        report.applied.iter().filter_map(|applied| applied.event(series)).collect();
    match report.result {
        Err(error) if events.is_empty() => return Err(CommandError::failed(error)),
        Err(error) => log::error!("the key of {id} was changed, but: {error}"),
        Ok(()) => {}
    }
    if !report.invalid.is_empty() {
        return Err(CommandError::Refused(format!("the key of {id} is not an RSA key; delete it")));
    }
    if events.is_empty() {
        return Err(CommandError::NotFound(format!("{id} has no such key")));
    }
    Ok((keys, events))
}
