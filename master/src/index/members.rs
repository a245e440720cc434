//! What has been seen of each minion. It is all in memory, so a full disk hides no cause.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use rusqlite::Connection;
use saltern_common::event::Event;
use saltern_common::target::DataKeys;
use saltern_common::text::shortened;
use saltern_common::{Map, MinionId, map};
use saltern_config::Config;
use saltern_protocol::{Highstate, MemberStatus, StatusChange};
use saltern_store::{KeyStore, Kind, MinionData};

use crate::format::index::Facts;

const MAX_HISTORY: usize = 10;
const MAX_VERSION_CHARS: usize = 64;
/// Anyone can claim to be an old minion, under any id. This many such claims are remembered.
const MAX_TOO_OLD: usize = 10_000;
const TOO_OLD_INTERVAL: Duration = Duration::from_secs(600);
const TOO_OLD_MEMORY: Duration = Duration::from_secs(7 * 86400);

#[derive(Default)]
pub(super) struct Members {
    facts: HashMap<MinionId, Facts>,
    pub(super) failing_pillars: BTreeMap<MinionId, String>,
    pub(super) too_old: BTreeSet<MinionId>,
    pub(super) unsaved: BTreeSet<MinionId>,
}

/// Returns the release of Salt that the minion's cached grains name.
pub(super) fn cached_version(config: &Config, id: &MinionId) -> Option<String> {
    let data = MinionData::new(&config.cachedir, config.saltern.salt_version);
    let keys = DataKeys::These(["saltversion".into()].into());
    let grains = data.read_part(Kind::Grains, id, &keys).ok()?;
    Some(shortened(grains.field("saltversion").as_str()?, MAX_VERSION_CHARS))
}

impl Members {
    pub(super) fn get(&self, id: &MinionId) -> Option<&Facts> {
        self.facts.get(id)
    }

    pub(super) fn take_event(&mut self, Event { tag, data }: Event, config: &Config) {
        let Some(id) = data.text("id").and_then(|id| MinionId::parse(id).ok()) else { return };
        let text = |key| data.text(key).map(String::from);
        match tag.strip_prefix("saltern/minion/").and_then(|rest| rest.rsplit('/').next()) {
            Some("connected") => self.edit(&id, |facts| {
                facts.connected = data.text("time").and_then(|time| time.parse().ok());
                facts.address = text("address");
                facts.master = text("master");
                facts.salt_version = cached_version(config, &id);
                facts.too_old = None;
            }),
            Some("pillar_failed" | "pillar_mended") => {
                self.edit(&id, |facts| facts.pillar_error = text("error"));
            }
            Some("too_old") if self.has_room_for_old(&id) => {
                self.edit(&id, |facts| facts.too_old = Some(Timestamp::now()));
            }
            Some(_) => {}
            None => self.add_change(&data),
        }
    }

    fn add_change(&mut self, event: &Map) {
        let Ok(member) = serde_json::from_value::<MemberStatus>(event.to_json()) else { return };
        let MemberStatus { id, status, since, reason, .. } = member;
        self.edit(&id, |facts| {
            facts.history.drain(..facts.history.len().saturating_sub(MAX_HISTORY - 1));
            facts.history.push(StatusChange { time: since.unwrap_or_default(), status, reason });
        });
    }

    /// Returns the event that tells the other masters, if this is news.
    pub(super) fn note_pillar(&mut self, id: &MinionId, error: Option<String>) -> Option<Event> {
        if self.failing_pillars.get(id) == error.as_ref() {
            return None;
        }
        let step = if error.is_some() { "pillar_failed" } else { "pillar_mended" };
        let data = map! { "id" => id, "error" => error.as_ref() };
        self.edit(id, |facts| facts.pillar_error = error);
        Some(Event::new(format!("saltern/minion/{id}/{step}"), data))
    }

    /// Returns the event that tells the other masters, if this is news.
    pub(super) fn note_too_old(&mut self, id: &MinionId) -> Option<Event> {
        let now = Timestamp::now();
        let last = self.get(id).and_then(|facts| facts.too_old);
        if last.is_some_and(|last| now < last + TOO_OLD_INTERVAL) || !self.has_room_for_old(id) {
            return None;
        }
        self.edit(id, |facts| facts.too_old = Some(now));
        Some(Event::new(format!("saltern/minion/{id}/too_old"), map! { "id" => id }))
    }

    fn has_room_for_old(&self, id: &MinionId) -> bool {
        self.too_old.len() < MAX_TOO_OLD || self.too_old.contains(id)
    }

    pub(super) fn add_highstate(&mut self, id: &MinionId, highstate: Highstate) {
        let last = self.get(id).and_then(|facts| facts.last_highstate.as_ref());
        if last.is_none_or(|last| last.time < highstate.time) {
            self.edit(id, |facts| facts.last_highstate = Some(highstate));
        }
    }

    pub(super) fn forget(&mut self, id: &MinionId) {
        self.facts.remove(id);
        self.failing_pillars.remove(id);
        self.too_old.remove(id);
        self.unsaved.insert(id.clone());
    }

    /// Forgets the minions that have no accepted key, unless one has lately been refused as old.
    pub(super) fn prune(&mut self, config: &Config) {
        let keys = KeyStore::new(&config.pki_dir);
        let now = Timestamp::now();
        let is_stale = |(id, facts): &(&MinionId, &Facts)| {
            facts.too_old.is_none_or(|last| now > last + TOO_OLD_MEMORY)
                && keys.is_accepted(id).is_ok_and(|is_accepted| !is_accepted)
        };
        for id in Vec::from_iter(self.facts.iter().filter(is_stale).map(|(id, _)| id.clone())) {
            self.forget(&id);
        }
    }

    fn edit(&mut self, id: &MinionId, change: impl FnOnce(&mut Facts)) {
        let facts = self.facts.entry(id.clone()).or_default();
        change(facts);
        match &facts.pillar_error {
            Some(error) => self.failing_pillars.insert(id.clone(), error.clone()),
            None => self.failing_pillars.remove(id),
        };
        match facts.too_old {
            Some(_) => self.too_old.insert(id.clone()),
            None => self.too_old.remove(id),
        };
        self.unsaved.insert(id.clone());
    }

    /// What is in memory is newer than what is stored, and the database may be a new one.
    pub(super) fn load(&mut self, db: &Connection) -> Result<()> {
        self.unsaved.extend(self.facts.keys().cloned());
        let mut select = db.prepare("SELECT id, facts FROM members")?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            if let Ok(id) = MinionId::parse(row.get_ref(0)?.as_str()?)
                && let Ok(stored) = serde_json::from_str(row.get_ref(1)?.as_str()?)
                && !self.unsaved.contains(&id)
            {
                self.edit(&id, |facts| *facts = stored);
                self.unsaved.remove(&id);
            }
        }
        Ok(())
    }

    pub(super) fn save(&mut self, db: &Connection) -> Result<()> {
        let mut put = db.prepare_cached("INSERT OR REPLACE INTO members VALUES (?, ?)")?;
        let mut delete = db.prepare_cached("DELETE FROM members WHERE id = ?")?;
        while let Some(id) = self.unsaved.pop_first() {
            match self.facts.get(&id) {
                Some(facts) => put.execute([id.as_str(), &serde_json::to_string(facts)?])?,
                None => delete.execute([id.as_str()])?,
            };
        }
        Ok(())
    }
}
