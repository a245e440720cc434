//! The accepted minions that a target selects, going by their cached grains and pillar.
//!
//! A worker remembers the matches of each target, and the few keys of each minion's data that were
//! asked for. The kernel tells of every change to the files, and each use begins by taking that
//! news in. So an answer is never stale, and a change costs only its own minion.

mod changes;
mod data;
#[cfg(test)]
mod tests;
mod watch;

use std::cell::{Cell, OnceCell};
use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::Result;
use saltern_common::crypto::{self, sha256};
use saltern_common::target::{DataKeys, MinionView, Scope, Target};
use saltern_common::{MinionId, Value, lock};
use saltern_config::Config;
use saltern_store::{KeyStore, Kind};

use changes::{Position, Tracker};
pub(crate) use data::Excerpt;
use data::Excerpts;

use crate::cache::{self, SizedCache, Weight};

/// Up to this many ids that a target names are looked up one by one, with no list of the others.
const MAX_LOOKED_UP: usize = 100;
const SELECTION_CACHE_BYTES: u64 = 32 << 20;

pub(crate) struct Fleet {
    /// Nobody holds this while reading a minion's data, so a slow target delays no other.
    tracker: Mutex<Tracker>,
    excerpts: Excerpts,
    /// The matches of each target, by a digest of the target, and how recent they are.
    selections: SizedCache<[u8; 32], (Position, Arc<Selection>)>,
}

/// The minions that match a target.
pub(crate) struct Selection {
    /// The ids are sorted.
    pub(crate) ids: Vec<MinionId>,
    digest: OnceLock<String>,
}

/// Matches minions against one target.
struct Matcher<'a> {
    fleet: &'a Fleet,
    config: &'a Config,
    target: &'a Target,
    scope: Scope,
    /// Whether a file was read whose changes would go unnoticed.
    has_read_unwatched: Cell<bool>,
}

/// One minion, whose data is read only if the target asks for it.
struct Candidate<'a> {
    id: &'a MinionId,
    matcher: &'a Matcher<'a>,
    grains: OnceCell<Option<Arc<Excerpt>>>,
    pillar: OnceCell<Option<Arc<Excerpt>>>,
}

impl Default for Fleet {
    fn default() -> Self {
        Self {
            tracker: Mutex::default(),
            excerpts: Excerpts::default(),
            selections: cache::with_bytes(SELECTION_CACHE_BYTES),
        }
    }
}

impl Fleet {
    pub(crate) fn accepted(&self, config: &Config) -> Result<Arc<BTreeSet<MinionId>>> {
        Ok(lock(&self.tracker).accepted(config)?)
    }

    /// Returns at least the accepted minions that the target names or could match.
    pub(crate) fn accepted_for(
        &self,
        config: &Config,
        target: &Target,
    ) -> Result<Arc<BTreeSet<MinionId>>> {
        let Some(names) = few_names(target) else { return self.accepted(config) };
        let keys = KeyStore::new(&config.pki_dir);
        let mut accepted = BTreeSet::new();
        for id in names.into_iter().filter_map(|name| MinionId::parse(name).ok()) {
            if keys.is_accepted(&id)? {
                accepted.insert(id);
            }
        }
        Ok(accepted.into())
    }

    /// Afterwards, [`excerpt`](Self::excerpt) is as fresh as this call.
    pub(crate) fn select(&self, config: &Config, target: &Target) -> Result<Arc<Selection>> {
        if few_names(target).is_some() {
            let accepted = self.accepted_for(config, target)?;
            return Ok(Selection::new(self.select_among(config, target, accepted.iter())));
        }

        let key = sha256(format!("{} {}", config.minion_data_cache, target.signature()).as_bytes());
        let known = self.selections.get(&key);
        let mut tracker = lock(&self.tracker);
        self.excerpts.follow(&mut tracker, config);
        let accepted = tracker.accepted(config)?;
        let changed = known.as_ref().and_then(|(position, _)| tracker.changed_since(*position));
        let position = tracker.position();
        drop(tracker);

        let matcher = Matcher::new(self, config, target);
        let selection = match known.zip(changed) {
            Some(((_, before), changed)) => {
                before.updated(&changed, |id| accepted.contains(id) && matcher.matches(id))
            }
            None => Selection::new(matcher.filter(accepted.iter())),
        };
        if !matcher.has_read_unwatched.get() {
            self.selections.insert(key, (position, Arc::clone(&selection)));
        }
        Ok(selection)
    }

    pub(crate) fn select_among<'a>(
        &self,
        config: &Config,
        target: &Target,
        ids: impl IntoIterator<Item = &'a MinionId>,
    ) -> Vec<MinionId> {
        self.excerpts.follow(&mut lock(&self.tracker), config);
        Matcher::new(self, config, target).filter(ids)
    }

    /// Returns at least these keys of a minion's data.
    pub(crate) fn excerpt(
        &self,
        config: &Config,
        id: &MinionId,
        kind: Kind,
        keys: &DataKeys,
    ) -> Arc<Excerpt> {
        self.excerpts.get(&self.tracker, config, id, kind, keys)
    }
}

/// Returns every id that the target names, if they are few and no other id can match.
fn few_names(target: &Target) -> Option<Vec<&str>> {
    let mut names = target.named().filter(|names| names.len() <= MAX_LOOKED_UP)?;
    names.extend(target.listed());
    (names.len() <= 2 * MAX_LOOKED_UP).then_some(names)
}

impl Selection {
    fn new(ids: Vec<MinionId>) -> Arc<Self> {
        Arc::new(Self { ids, digest: OnceLock::new() })
    }

    /// Returns a short text that every worker gives for the same minions.
    pub(crate) fn digest(&self) -> &str {
        self.digest.get_or_init(|| {
            let names: Vec<_> = self.ids.iter().map(MinionId::as_str).collect();
            crypto::base64(&sha256(names.join("/").as_bytes()))
        })
    }

    /// Matches the minions that have changed again, and keeps the verdict on all others.
    fn updated(
        self: Arc<Self>,
        changed: &BTreeSet<MinionId>,
        matches: impl Fn(&MinionId) -> bool,
    ) -> Arc<Self> {
        let was_in = |id: &MinionId| self.ids.binary_search(id).is_ok();
        let flipped: BTreeSet<_> = changed.iter().filter(|id| matches(id) != was_in(id)).collect();
        if flipped.is_empty() {
            return self;
        }
        let staying = self.ids.iter().filter(|id| !flipped.contains(id));
        let joining = flipped.iter().copied().filter(|id| !was_in(id));
        let mut ids: Vec<_> = staying.chain(joining).cloned().collect();
        ids.sort();
        Self::new(ids)
    }
}

impl Weight for (Position, Arc<Selection>) {
    fn bytes(&self) -> usize {
        self.1.ids.len() * size_of::<MinionId>()
    }
}

impl<'a> Matcher<'a> {
    fn new(fleet: &'a Fleet, config: &'a Config, target: &'a Target) -> Self {
        Self { fleet, config, target, scope: target.scope(), has_read_unwatched: Cell::new(false) }
    }

    fn filter<'b>(&self, ids: impl IntoIterator<Item = &'b MinionId>) -> Vec<MinionId> {
        ids.into_iter().filter(|id| self.matches(id)).cloned().collect()
    }

    fn matches(&self, id: &MinionId) -> bool {
        let candidate =
            Candidate { id, matcher: self, grains: OnceCell::new(), pillar: OnceCell::new() };
        self.target.matches(&candidate)
    }

    fn read(&self, id: &MinionId, kind: Kind, keys: &DataKeys) -> Option<Arc<Excerpt>> {
        if !self.config.minion_data_cache {
            return None;
        }
        let excerpt = self.fleet.excerpt(self.config, id, kind, keys);
        if !excerpt.is_watched {
            self.has_read_unwatched.set(true);
        }
        Some(excerpt)
    }
}

impl MinionView for Candidate<'_> {
    fn id(&self) -> &str {
        self.id.as_str()
    }

    fn grains(&self) -> &Value {
        let read = || self.matcher.read(self.id, Kind::Grains, &self.matcher.scope.grains);
        self.grains.get_or_init(read).as_ref().map_or(&Value::Nil, |excerpt| &excerpt.value)
    }

    fn pillar(&self) -> &Value {
        let read = || self.matcher.read(self.id, Kind::Pillar, &self.matcher.scope.pillar);
        self.pillar.get_or_init(read).as_ref().map_or(&Value::Nil, |excerpt| &excerpt.value)
    }
}
