//! The members: who is connected, who is on leave, and their tags.
//!
//! The [`table`] holds the facts. This file joins it to the connections, the clock and the event
//! bus, on the hub's thread.

pub(crate) mod availability;
mod commands;
mod storage;
mod table;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use saltern_common::ipc::{Notice, Publication};
use saltern_common::{Map, MinionId, Value, map};
use saltern_protocol::MemberStatus;
use tokio::time::sleep;

pub(crate) use commands::LeaveRequest;
use table::{Leave, Table};

use crate::events::Bus;
use crate::format::v1;
use crate::jobs::{Jobs, ProbeAnswer, Published};
use crate::keys::NoticedKey;
use crate::net::{ConnectionId, PublishPortWatcher};
use crate::shared::LiveConfig;
use crate::state::{Store, Writer};
use crate::sys::clock::{self, monotonic};
use crate::workers::WorkerClient;

const TICK: Duration = Duration::from_millis(200);
const PRESENCE_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Members {
    live: LiveConfig,
    bus: Bus,
    jobs: Rc<Jobs>,
    workers: WorkerClient,
    table: RefCell<Table>,
    /// The digest of the key that each member's leave, tags and queued jobs belong to.
    keys: RefCell<BTreeMap<MinionId, String>>,
    writer: Writer<v1::members::File>,
    is_unsaved: Cell<bool>,
    /// When the master started, on the monotonic clock.
    started: Cell<Duration>,
}

impl Members {
    pub(crate) fn new(
        live: LiveConfig,
        store: &Store,
        bus: Bus,
        jobs: Rc<Jobs>,
        workers: WorkerClient,
    ) -> Rc<Self> {
        Rc::new(Self {
            live,
            bus,
            jobs,
            workers,
            table: RefCell::default(),
            keys: RefCell::default(),
            writer: Writer::new(store.record(storage::RECORD)),
            is_unsaved: Cell::new(false),
            started: Cell::new(monotonic()),
        })
    }

    /// Changes the statuses that the passing of time changes. This never returns.
    pub(crate) async fn run(self: Rc<Self>) {
        let mut last_presence_list = None::<Instant>;
        loop {
            sleep(TICK).await;
            let awaits_reconnects = self.awaits_reconnects();
            self.table.borrow_mut().advance(clock::now(), awaits_reconnects);
            self.fire_changes();

            let is_list_due = last_presence_list.is_none_or(|at| at.elapsed() >= PRESENCE_INTERVAL);
            if is_list_due && self.live.running().config().presence_events {
                last_presence_list = Some(Instant::now());
                let present: Value = self.table.borrow().present().collect();
                self.bus.fire("salt/presence/present", map! { "present" => present });
            }
        }
    }

    pub(crate) fn signed_in(&self, minion: &MinionId) {
        self.jobs.signed_in(minion);
        // Without probes, a sign-in is the only sign of life.
        if !self.jobs.uses_probes() {
            self.update(|table, now| table.connected(minion, now, 0, now));
        }
    }

    /// `minion_clock` is the time on the minion as it answered, in seconds.
    pub(crate) fn probe_answered(&self, answer: &ProbeAnswer, minion_clock: i64) {
        if let Some(opened) = self.jobs.identify(answer) {
            self.update(|table, now| table.connected(&answer.minion, opened, minion_clock, now));
        }
    }

    /// Takes a leave that the minion announces itself.
    pub(crate) fn leave_announced(&self, minion: &MinionId, notice: Notice, minion_clock: i64) {
        self.update(|table, now| {
            table.announce(minion, notice, minion_clock, now);
            // Without probes, nothing else would show that the minion has gone.
            if !self.jobs.uses_probes() {
                table.disconnected(minion, now);
            }
        });
    }

    /// What was given to a key ends with that key, and another key under the same id inherits
    /// nothing. Says whether a key has gone.
    pub(crate) fn change_key(&self, minion: &MinionId, change: NoticedKey) -> Result<bool> {
        match change {
            NoticedKey::Deleted => {
                self.keys.borrow_mut().remove(minion);
            }
            NoticedKey::Accepted(digest) => {
                let before = self.keys.borrow_mut().insert(minion.clone(), digest.clone());
                if before.is_none() {
                    self.is_unsaved.set(true);
                }
                if before.is_none_or(|before| before == digest) {
                    return Ok(false);
                }
                log::warn!("{minion} has another key; its tags, leave and queued jobs are dropped");
            }
        }
        self.jobs.forget(minion)?;
        self.update(|table, _| table.remove(minion));
        Ok(true)
    }

    /// Says which of the expected minions were not sent a job, and why, if its sender wants that.
    pub(crate) fn unsent(&self, publication: &Publication, published: Published) -> Map {
        let mut unsent = Map::new();
        if !publication.wants_report {
            return unsent;
        }
        let is_queued = published == Published::SentAndQueued;
        for id in publication.expected.iter().filter(|id| !self.jobs.is_connected(id)) {
            let MemberStatus { status, since, reason, .. } = self.describe(id);
            let may_have_it = status.is_present() || self.jobs.may_be_back(id, since);
            if is_queued || !may_have_it {
                let report =
                    map! { "status" => status.name(), "reason" => reason, "queued" => is_queued };
                unsent.set(id.as_str(), report);
            }
        }
        unsent
    }

    pub(crate) fn describe(&self, id: &MinionId) -> MemberStatus {
        self.table.borrow().describe(id)
    }

    pub(crate) fn is_up(&self, id: &MinionId) -> bool {
        self.table.borrow().is_up(id)
    }

    /// Announces the master's own leave.
    pub(crate) fn fire_master_leaving(&self, notice: Notice) {
        let Leave { reason, expected_back, .. } = Leave::new(notice, clock::now());
        let data = map! {
            "permanent" => expected_back.is_none(),
            "reason" => reason,
            "expected_back" => expected_back.map(|time| time.to_string()),
        };
        self.bus.fire("saltern/master/leaving", data);
    }

    /// Whether minions may still be on their way back after the master's start.
    fn awaits_reconnects(&self) -> bool {
        let uptime = monotonic().saturating_sub(self.started.get());
        uptime < self.live.running().config().saltern.reconnect_grace
            || !self.jobs.uses_probes()
            || self.jobs.has_unprobed_connections()
    }

    fn update(&self, change: impl FnOnce(&mut Table, Timestamp)) {
        change(&mut self.table.borrow_mut(), clock::now());
        self.is_unsaved.set(true);
        self.fire_changes();
    }

    fn fire_changes(&self) {
        let changes = self.table.borrow_mut().take_changes();
        let mut new = Vec::new();
        let mut lost = Vec::new();
        for (member, before) in changes {
            self.is_unsaved.set(true);
            let data = Value::from_json(&serde_json::json!(member));
            let mut data = data.into_map().unwrap_or_default();
            data.set("previous", before.name());
            self.bus.fire(&format!("saltern/member/{}/{}", member.id, member.status.name()), data);
            match (before.is_present(), member.status.is_present()) {
                (false, true) => new.push(Value::from(&member.id)),
                (true, false) => lost.push(Value::from(&member.id)),
                _ => {}
            }
        }
        let has_presence_changed = !new.is_empty() || !lost.is_empty();
        if has_presence_changed && self.live.running().config().presence_events {
            self.bus.fire("salt/presence/change", map! { "new" => new, "lost" => lost });
        }
    }
}

/// The jobs keep track of connections. The members stand between, because a connection that closes
/// changes the status of its minion.
impl PublishPortWatcher for Members {
    fn opened(&self) -> io::Result<ConnectionId> {
        self.jobs.opened()
    }

    fn subscribed(&self, connection: ConnectionId) {
        self.jobs.subscribed(connection);
    }

    fn closed(&self, connection: ConnectionId) {
        for minion in self.jobs.closed(connection) {
            self.update(|table, now| table.disconnected(&minion, now));
        }
    }
}
