//! All that a handler may use.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Instant;

use anyhow::Result;
use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::crypto::Secret;
use saltern_common::ipc::{self, Answer, Effect, Generation, Lane, Question};
use saltern_common::msgpack::PackedMap;
use saltern_common::{Map, event, msgpack};
use saltern_config::Config;
use saltern_store::{JobCache, KeyStore, MinionData, key_change};

use crate::comparison::LatestComparison;
use crate::files::{FileCache, RootGuard};
use crate::fleet::Fleet;
use crate::keys::Keys;

/// One generation of the settings. What is cached under those settings is dropped with them.
pub(crate) struct Snapshot {
    pub(crate) config: Config,
    pub(crate) host_generation: Generation,
    pub(crate) settings: Map,
    pub(crate) user_keys: BTreeMap<String, Secret>,
    pub(crate) administrators: Vec<String>,
    pub(crate) key_signatures: BTreeMap<String, String>,
    pub(crate) files: FileCache,
    pub(crate) pillar_root_guard: RootGuard,
    pub(crate) comparison: LatestComparison,
}

pub(crate) struct Context<'a> {
    pub(crate) snapshot: &'a Snapshot,
    pub(crate) config: &'a Config,
    pub(crate) keys: &'a Keys,
    pub(crate) fleet: &'a Fleet,
    /// The time at which the master took the request. No other request has it, and a repeat does.
    pub(crate) stamp: Timestamp,
    /// When this worker took up the request's batch.
    pub(crate) received: Instant,
    /// What the plug-in host has answered for this request so far, by topic.
    pub(crate) answers: &'a BTreeMap<String, Answer>,
    /// The lane in which the request has waited.
    pub(crate) lane: Lane,
    /// Whether other requests of the same batch wait for this one.
    pub(crate) others_wait: bool,
    /// What the master is to do, once, when the handler has finished.
    pub(crate) effects: Vec<Effect>,
}

/// A handler that fails with this is run again from the start.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Deferred {
    #[error("waiting for the plug-in host")]
    UntilAnswered(Question),
    #[error("waiting for the rest of its batch")]
    UntilAlone,
    #[error("waiting in the wrong lane")]
    ToLane(Lane),
}

impl Snapshot {
    pub(crate) fn new(sent: ipc::Snapshot) -> Result<Self> {
        let settings = msgpack::decode_map(&sent.settings)?;
        Ok(Self {
            config: Config::from_resolved(&settings)?,
            settings,
            host_generation: sent.host_generation,
            user_keys: sent.user_keys,
            administrators: sent.administrators,
            key_signatures: sent.key_signatures,
            files: FileCache::default(),
            pillar_root_guard: RootGuard::default(),
            comparison: LatestComparison::default(),
        })
    }
}

impl<'a> Context<'a> {
    /// Returns the level for a log line that anyone can cause. Only one a second is a warning.
    pub(crate) fn rate_limited_level(&self) -> log::Level {
        static LAST_WARNING: AtomicI64 = AtomicI64::new(0);
        let now = self.stamp.as_second();
        if LAST_WARNING.fetch_max(now, Ordering::Relaxed) < now {
            log::Level::Warn
        } else {
            log::Level::Info
        }
    }

    /// Returns the name under which the master's own jobs are listed.
    pub(crate) fn own_user(&self) -> &'a str {
        self.snapshot.administrators.first().map_or("root", String::as_str)
    }

    pub(crate) fn key_store(&self) -> KeyStore<'a> {
        KeyStore::new(&self.config.pki_dir)
    }

    pub(crate) fn key_settings(&self) -> key_change::Settings<'a> {
        let config = self.config;
        key_change::Settings {
            pki_dir: &config.pki_dir,
            cachedir: &config.cachedir,
            salt_version: config.saltern.salt_version,
            rotate_aes_key: config.rotate_aes_key,
            preserve_minion_cache: config.preserve_minion_cache,
        }
    }

    /// Fires the event of each key that `user` has changed.
    pub(crate) fn fire_key_events(&mut self, report: &key_change::Report<'_>, user: &str) {
        for applied in &report.applied {
            if let Some(data) = applied.event(self.config.saltern.salt_version) {
                self.audit_key(user, key_change::verb_of(&data), applied.change.id);
                self.fire(key_change::EVENT_TAG, data);
            }
        }
    }

    pub(crate) fn jobs(&self) -> JobCache {
        JobCache::new(&self.config.cachedir, self.config.hash_type)
    }

    pub(crate) fn minion_data(&self) -> MinionData<'a> {
        MinionData::new(&self.config.cachedir, self.config.saltern.salt_version)
    }

    /// Returns an event as it travels on the bus.
    pub(crate) fn pack(&self, tag: impl Into<String>, data: Map) -> Bytes {
        self.pack_data(&tag.into(), PackedMap::from(&data))
    }

    pub(crate) fn pack_data(&self, tag: &str, data: PackedMap) -> Bytes {
        let series = self.config.saltern.salt_version;
        event::pack(tag, data, series, self.config.max_event_size.count())
    }

    pub(crate) fn fire(&mut self, tag: impl Into<String>, data: Map) {
        self.effects.push(Effect::Fire(self.pack(tag, data)));
    }
}
