//! The members: their [`table`] and the [`delivery`] of their jobs, joined to the clock, the disk and
//! the event bus. It lives on the hub's thread.

pub(crate) mod availability;
mod commands;
mod delivery;
mod rekeying;
mod sending;
mod table;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use jiff::Timestamp;
use saltern_common::ipc::Notice;
use saltern_common::{JidSequence, MinionId, Value, crypto, map};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::timeout;

pub(crate) use delivery::ConnectionId;
use delivery::{Delivery, Held};
use rekeying::Rekeying;
use sending::PROBES_AT_ONCE;
use table::{Leave, Link, Table};

use crate::bus::Bus;
use crate::clock::{self, monotonic};
use crate::control::protocol::MemberStatus;
use crate::keeper::KeyChange;
use crate::premises::private_dir;
use crate::publisher::Publisher;
use crate::shared::Shared;
use crate::state_file::StateFile;
use crate::throttle::Outage;

const VERSION: u64 = 1;
const TICK: Duration = Duration::from_millis(200);
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
const PRESENCE_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Members {
    shared: Arc<Shared>,
    bus: Bus,
    pub(crate) publisher: Publisher,
    pub(crate) jids: RefCell<JidSequence>,
    table: RefCell<Table>,
    /// The digest of the key that each member's leave, tags and queued jobs belong to.
    keys: RefCell<BTreeMap<MinionId, String>>,
    delivery: RefCell<Delivery>,
    rekeying: RefCell<Rekeying>,
    /// When queued jobs may next be taken off the disk. `None` while that is being done.
    next_release: Cell<Option<Instant>>,
    /// Those that a rollout has taken down.
    pub(crate) in_rollout: RefCell<BTreeSet<MinionId>>,
    /// What the master will say when it stops.
    pub(crate) farewell: RefCell<Notice>,
    file: StateFile,
    is_unsaved: Cell<bool>,
    stirred: Notify,
    /// On the monotonic clock.
    started: Cell<Duration>,
}

/// For an upgrade.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Luggage {
    table: Table,
    links: Vec<Link>,
    #[serde(default)]
    keys: BTreeMap<MinionId, String>,
    delivery: Delivery,
    #[serde(default)]
    rekeying: Rekeying,
    jids: JidSequence,
    started: Duration,
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    #[serde(flatten)]
    table: Table,
    queued: Vec<Held>,
    #[serde(default)]
    keys: BTreeMap<MinionId, String>,
}

impl Members {
    pub(crate) fn new(shared: &Arc<Shared>, bus: &Bus, publisher: Publisher) -> Rc<Self> {
        Rc::new(Self {
            shared: Arc::clone(shared),
            bus: bus.clone(),
            publisher,
            jids: RefCell::default(),
            table: RefCell::default(),
            keys: RefCell::default(),
            delivery: RefCell::default(),
            rekeying: RefCell::default(),
            next_release: Cell::new(Some(Instant::now())),
            in_rollout: RefCell::default(),
            farewell: RefCell::default(),
            file: StateFile::new(
                private_dir(&shared.running().config().cachedir).join("members.json"),
                VERSION,
            ),
            is_unsaved: Cell::new(false),
            stirred: Notify::new(),
            started: Cell::new(monotonic()),
        })
    }

    /// `accepted` has the digest of each key that could be read.
    pub(crate) fn load(&self, accepted: &BTreeMap<MinionId, Option<String>>) -> Result<()> {
        let Stored { mut table, mut queued, mut keys } =
            self.file.load("leaves, tags and queued jobs are forgotten")?.unwrap_or_default();
        let is_same = |id: &MinionId| match (accepted.get(id), keys.get(id)) {
            (Some(Some(now)), Some(before)) => now == before,
            (found, _) => found.is_some(),
        };
        table.retain(is_same);
        for held in &mut queued {
            held.minions.retain(|id, _| is_same(id));
        }
        keys.retain(|id, _| accepted.contains_key(id));
        keys.extend(accepted.iter().filter_map(|(id, key)| Some((id.clone(), key.clone()?))));
        self.is_unsaved.set(!keys.is_empty());
        self.table.replace(table);
        self.keys.replace(keys);
        self.delivery.replace(Delivery::with_queued(queued));
        Ok(())
    }

    pub(crate) fn pack(&self) -> Luggage {
        let table = self.table.borrow().clone();
        Luggage {
            links: table.links(),
            table,
            keys: self.keys.borrow().clone(),
            delivery: self.delivery.borrow().clone(),
            rekeying: self.rekeying.borrow().clone(),
            jids: self.jids.borrow().clone(),
            started: self.started.get(),
        }
    }

    pub(crate) fn unpack(&self, luggage: Luggage) {
        self.table.replace(luggage.table.with_links(luggage.links));
        self.keys.replace(luggage.keys);
        self.delivery.replace(luggage.delivery);
        self.rekeying.replace(luggage.rekeying);
        self.jids.replace(luggage.jids);
        self.started.set(luggage.started);
        self.is_unsaved.set(true);
    }

    pub(crate) fn begin(self: &Rc<Self>) {
        spawn_local(Rc::clone(self).tend());
        spawn_local(Rc::clone(self).keep_saved());
    }

    pub(crate) fn opened(&self) -> std::io::Result<ConnectionId> {
        Ok(self
            .delivery
            .borrow_mut()
            .opened(crypto::nonce().map_err(std::io::Error::other)?, clock::now()))
    }

    pub(crate) fn subscribed(&self, connection: ConnectionId) {
        self.delivery.borrow_mut().subscribed(connection, clock::now());
        self.stirred.notify_one();
    }

    pub(crate) fn closed(&self, connection: ConnectionId) {
        self.rekeying.borrow_mut().closed(connection, clock::now());
        let last_of = self.delivery.borrow_mut().closed(connection);
        for minion in last_of {
            self.update(|table, now| table.disconnected(&minion, now));
        }
    }

    pub(crate) fn signed_in(&self, minion: MinionId) {
        self.rekeying
            .borrow_mut()
            .signed_in(self.delivery.borrow().connections_of(&minion), clock::now());
        if self.probes() {
            self.delivery.borrow_mut().signed_in(minion, clock::now());
        } else {
            self.update(|table, now| table.connected(&minion, now, 0, now));
        }
    }

    /// Takes the answer to a probe.
    pub(crate) fn identify(&self, minion: &MinionId, nonce: &str, clock: i64, is_proxy: bool) {
        if nonce == self.rekeying.borrow().nonce() {
            let delivery = self.delivery.borrow();
            return self
                .rekeying
                .borrow_mut()
                .answered(delivery.connections_of(minion), clock::now());
        }
        let opened = self.delivery.borrow_mut().identify(minion, nonce, is_proxy);
        if let Some(opened) = opened {
            self.update(|table, now| table.connected(minion, opened, clock, now));
        }
    }

    pub(crate) fn announce(&self, minion: &MinionId, notice: Notice, clock: i64) {
        self.update(|table, now| {
            table.announce(minion, notice, clock, now);
            // Nothing else would tell us that it has gone.
            if !self.probes() {
                table.disconnected(minion, now);
            }
        });
    }

    /// What was given to a key ends with it. Another key under the same id inherits nothing. Says
    /// whether a key has gone.
    pub(crate) fn change_key(&self, minion: &MinionId, change: KeyChange) -> Result<bool> {
        let is_gone = match change {
            KeyChange::Deleted => {
                self.keys.borrow_mut().remove(minion);
                true
            }
            KeyChange::Accepted(digest) => {
                let before = self.keys.borrow_mut().insert(minion.clone(), digest.clone());
                self.is_unsaved.set(self.is_unsaved.get() || before.is_none());
                let is_replaced = before.is_some_and(|before| before != digest);
                if is_replaced {
                    log::warn!(
                        "{minion} has another key; its tags, leave and queued jobs are dropped"
                    );
                }
                is_replaced
            }
        };
        if is_gone {
            self.delivery.borrow_mut().forget(minion, &crypto::nonce()?, clock::now());
            self.update(|table, _| table.remove(minion));
        }
        Ok(is_gone)
    }

    pub(crate) fn describe(&self, id: &MinionId) -> MemberStatus {
        self.table.borrow().describe(id)
    }

    pub(crate) fn is_up(&self, id: &MinionId) -> bool {
        self.table.borrow().is_up(id)
    }

    pub(crate) fn say_farewell(&self) {
        let Leave { reason, expected_back, .. } = Leave::new(self.farewell.take(), clock::now());
        let data = map! { "permanent" => expected_back.is_none(), "reason" => reason, "expected_back" => expected_back.map(|time| time.to_string()) };
        self.bus.fire("saltern/master/leaving", data);
    }

    pub(crate) async fn save(&self) -> Result<()> {
        let state = || {
            self.is_unsaved.set(false);
            Stored {
                table: self.table.borrow().clone(),
                queued: self.delivery.borrow().queued(),
                keys: self.keys.borrow().clone(),
            }
        };
        self.file.save(state).await.inspect_err(|_| self.is_unsaved.set(true))
    }

    fn probes(&self) -> bool {
        self.shared.running().config().saltern.probes
    }

    fn update(&self, change: impl FnOnce(&mut Table, Timestamp)) {
        change(&mut self.table.borrow_mut(), clock::now());
        self.is_unsaved.set(true);
        self.fire_changes();
    }

    fn fire_changes(&self) {
        let changes = self.table.borrow_mut().take_changes();
        let (mut new, mut lost) = (Vec::new(), Vec::new());
        for (member, before) in changes {
            let mut data =
                Value::from_json(&serde_json::json!(member)).into_map().unwrap_or_default();
            data.set("previous", before.name());
            self.bus.fire(&format!("saltern/member/{}/{}", member.id, member.status.name()), data);
            self.is_unsaved.set(true);
            if member.status.is_present() != before.is_present() {
                if before.is_present() { &mut lost } else { &mut new }
                    .push(Value::from(&member.id));
            }
        }
        if self.shared.running().config().presence_events && new.len() + lost.len() > 0 {
            self.bus.fire("salt/presence/change", map! { "new" => new, "lost" => lost });
        }
    }

    async fn tend(self: Rc<Self>) {
        let (mut advanced, mut listed) = (Instant::now(), None::<Instant>);
        while !self.shared.is_stopping() {
            if self.send_probes() < PROBES_AT_ONCE {
                let _ =
                    timeout(TICK.saturating_sub(advanced.elapsed()), self.stirred.notified()).await;
            } else {
                tokio::task::yield_now().await;
            }
            if advanced.elapsed() < TICK {
                continue;
            }
            advanced = Instant::now();
            let running = self.shared.running();
            let is_patient = monotonic().saturating_sub(self.started.get())
                < running.config().saltern.reconnect_grace
                || !self.probes()
                || self.delivery.borrow().has_unprobed();
            self.table.borrow_mut().advance(clock::now(), is_patient);
            self.fire_changes();
            self.release_rekeyed_jobs(clock::now());
            self.release_held_jobs();
            self.expire_held_jobs();
            if running.config().presence_events
                && listed.is_none_or(|listed| listed.elapsed() >= PRESENCE_INTERVAL)
            {
                listed = Some(advanced);
                let present: Value = self.table.borrow().present().collect();
                self.bus.fire("salt/presence/present", map! { "present" => present });
            }
        }
    }

    async fn keep_saved(self: Rc<Self>) {
        let mut outage = Outage::default();
        loop {
            tokio::time::sleep(SAVE_INTERVAL).await;
            if self.is_unsaved.get()
                && let Some(error) = outage.begins(self.save().await)
            {
                log::error!("cannot store the members: {error:#}; it will keep trying");
            }
        }
    }
}
