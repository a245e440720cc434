//! The members: who is connected, who is on leave, and their tags.
//!
//! The [`table`] holds the facts. This file joins it to the connections, the clock and the event
//! bus, on the hub's thread.

pub(crate) mod availability;
mod census;
mod commands;
mod copies;
mod records;
mod shared;
mod storage;
mod table;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod unsent;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::rc::Rc;
use std::time::{Duration, Instant};

use anyhow::Result;
use availability::Availability;
pub(crate) use commands::{LeaveRequest, change_tags};
use jiff::Timestamp;
use saltern_common::ipc::Notice;
use saltern_common::{MinionId, Value, map};
use saltern_protocol::{MemberStatus, Presence};
pub(crate) use shared::jid_of;
pub(crate) use table::new_leave;
use table::{Leave, Table};
use tokio::sync::Mutex;
use tokio::time::sleep;
pub(crate) use unsent::Unsent;

use crate::events::{self, Bus, Origin};
use crate::format::v1::cluster::messages::Connected;
use crate::format::v2::MemberRecord;
use crate::jobs::{Jobs, ProbeAnswer};
use crate::keys::NoticedKey;
use crate::net::{ConnectionId, PublishPortWatcher};
use crate::peers::Peers;
use crate::shared::LiveConfig;
use crate::state::{Store, Writer};
use crate::sys::clock::{self, monotonic};
use crate::sys::turns::{self, SLICE};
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
    pub(crate) availability: RefCell<Availability>,
    /// An update of the nodegroups holds this lock, so that each builds on the one before.
    groups_lock: Mutex<()>,
    /// The members whose presence or nodegroups have changed, until the rollouts have taken note.
    changed: RefCell<BTreeSet<MinionId>>,
    writer: Writer<MemberRecord>,
    /// The members whose records differ from what is stored.
    unsaved: RefCell<BTreeSet<MinionId>>,
    /// When the master started, or last lost sight of another's minions, on the monotonic clock.
    started: Cell<Duration>,
    peers: Option<Rc<Peers>>,
    /// The members whose records may differ from those in etcd.
    unshared: RefCell<BTreeSet<MinionId>>,
    share_lock: Mutex<()>,
    copies: RefCell<copies::Copies>,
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
            peers: jobs.peers.clone(),
            jobs,
            workers,
            table: RefCell::default(),
            keys: RefCell::default(),
            availability: RefCell::default(),
            groups_lock: Mutex::default(),
            changed: RefCell::default(),
            writer: Writer::new(store, storage::RECORDS),
            unsaved: RefCell::default(),
            started: Cell::new(monotonic()),
            unshared: RefCell::default(),
            share_lock: Mutex::default(),
            copies: RefCell::default(),
        })
    }

    /// Changes the statuses that the passing of time changes. This never returns.
    pub(crate) async fn run(self: Rc<Self>) {
        let mut last_presence_list = None::<Instant>;
        loop {
            sleep(TICK).await;
            while self.advance() {
                tokio::task::yield_now().await;
            }

            self.copies.borrow_mut().expire(Instant::now());
            let is_list_due = last_presence_list.is_none_or(|at| at.elapsed() >= PRESENCE_INTERVAL);
            if is_list_due && self.live.running().config().presence_events && self.jobs.is_speaker()
            {
                last_presence_list = Some(Instant::now());
                self.fire_presence_list().await;
            }
        }
    }

    /// Makes a slice of the changes that are due, and returns whether more may be.
    fn advance(&self) -> bool {
        let awaits_reconnects = self.awaits_reconnects();
        let has_more = self.table.borrow_mut().advance(clock::now(), awaits_reconnects);
        self.spread_changes();
        has_more
    }

    async fn fire_presence_list(&self) {
        let present: Vec<_> = self.table.borrow().present().cloned().collect();
        let running = self.live.running();
        let count = present.len();
        let pack = move || {
            let data = map! { "present" => present.iter().collect::<Value>() };
            events::pack(running.config(), "salt/presence/present", data)
        };
        self.bus.relay(&turns::aside_if_large(count, pack).await, Origin::Master);
    }

    pub(crate) fn signed_in(&self, minion: &MinionId) {
        self.jobs.signed_in(minion);
        // Without probes, a sign-in is the only sign of life.
        if !self.jobs.uses_probes() {
            self.update(|table, now| table.connected(minion, now, 0, now));
        }
    }

    /// `minion_clock` is the time on the minion as it answered, in seconds. Returns whether the
    /// answer has identified one of this master's connections.
    pub(crate) fn probe_answered(&self, answer: &ProbeAnswer, minion_clock: i64) -> bool {
        let Some(opened) = self.jobs.identify(answer) else { return false };
        let data = map! {
            "id" => &answer.minion,
            "time" => Timestamp::now().to_string(),
            "address" => self.jobs.address_of(&answer.minion).map(|address| address.to_string()),
            "master" => self.peers.as_ref().map(|peers| &peers.name),
        };
        self.bus.fire(&format!("saltern/minion/{}/connected", answer.minion), data);
        self.connected_to(
            None,
            Connected { minion: answer.minion.clone(), opened, clock: minion_clock },
        );
        true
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
                    self.unsaved.borrow_mut().insert(minion.clone());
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

    /// Returns a slice of the members whose presence or nodegroups have changed. A full slice means
    /// that there may be more.
    pub(crate) fn take_changed(&self) -> Vec<MinionId> {
        self.look_at_moved();
        let mut changed = self.changed.borrow_mut();
        std::iter::from_fn(|| changed.pop_first()).take(SLICE).collect()
    }

    /// Counts a slice of the members that have joined a nodegroup, and says whether there are more.
    fn look_at_moved(&self) -> bool {
        let mut availability = self.availability.borrow_mut();
        let moved = availability.take_moved(SLICE);
        for id in &moved {
            availability.set_up(id, self.is_up(id));
        }
        let has_more = moved.len() == SLICE;
        self.changed.borrow_mut().extend(moved);
        has_more
    }

    pub(crate) fn status(&self, id: &MinionId) -> Presence {
        self.table.borrow().status(id)
    }

    pub(crate) fn describe(&self, id: &MinionId) -> MemberStatus {
        self.table.borrow().describe(id)
    }

    pub(crate) fn is_up(&self, id: &MinionId) -> bool {
        self.table.borrow().is_up(id)
    }

    /// Notes that no rollout has any member down.
    pub(crate) fn give_all_back(&self) {
        let mut availability = self.availability.borrow_mut();
        for id in availability.taken_down() {
            availability.give_back(&id, self.is_up(&id));
        }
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
        self.spread_changes();
    }

    /// Passes the table's changes on to the nodegroups, the rollouts, the disk and the bus.
    fn spread_changes(&self) {
        let touched = self.table.borrow_mut().take_touched();
        for id in touched {
            self.availability.borrow_mut().set_up(&id, self.is_up(&id));
            self.changed.borrow_mut().insert(id.clone());
            if self.peers.is_some() {
                self.unshared.borrow_mut().insert(id.clone());
            }
            self.unsaved.borrow_mut().insert(id);
        }
        self.fire_changes();
    }

    fn fire_changes(&self) {
        let changes = self.table.borrow_mut().take_changes();
        if !self.jobs.is_speaker() {
            return;
        }
        let mut new = Vec::new();
        let mut lost = Vec::new();
        for (member, before) in changes {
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
            self.disconnected_from(None, &minion);
        }
    }
}
