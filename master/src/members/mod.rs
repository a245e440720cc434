//! The members: their [`table`] and the [`delivery`] of their jobs, joined to the clock, the disk and
//! the event bus. It lives on the hub's thread.

pub(crate) mod availability;
mod commands;
mod delivery;
mod table;

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use jiff::Timestamp;
use saltern_common::ipc::{Notice, Publication};
use saltern_common::{Jid, JidSequence, Map, MinionId, Value, crypto, map, msgpack, probe};
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tokio::task::spawn_local;
use tokio::time::timeout;

pub(crate) use delivery::ConnectionId;
use delivery::{Delivery, Held};
use table::{Leave, Link, Table};

use crate::bus::Bus;
use crate::clock::{self, monotonic};
use crate::control::protocol::MemberStatus;
use crate::premises::private_dir;
use crate::publisher::Publisher;
use crate::shared::Shared;
use crate::state_file::StateFile;
use crate::throttle::Outage;

const VERSION: u64 = 1;
const TICK: Duration = Duration::from_millis(200);
/// Each is signed on the hub's thread, which does other work between two lots.
const PROBES_AT_ONCE: usize = 16;
const SAVE_INTERVAL: Duration = Duration::from_secs(1);
const PRESENCE_INTERVAL: Duration = Duration::from_secs(60);

pub(crate) struct Members {
    shared: Arc<Shared>,
    bus: Bus,
    pub(crate) publisher: Publisher,
    pub(crate) jids: RefCell<JidSequence>,
    table: RefCell<Table>,
    delivery: RefCell<Delivery>,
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
    delivery: Delivery,
    jids: JidSequence,
    started: Duration,
}

#[derive(Default, Serialize, Deserialize)]
struct Stored {
    #[serde(flatten)]
    table: Table,
    queued: Vec<Held>,
}

impl Members {
    pub(crate) fn new(shared: &Arc<Shared>, bus: &Bus, publisher: Publisher) -> Rc<Self> {
        Rc::new(Self {
            shared: Arc::clone(shared),
            bus: bus.clone(),
            publisher,
            jids: RefCell::default(),
            table: RefCell::default(),
            delivery: RefCell::default(),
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

    pub(crate) fn load(&self, accepted: &BTreeSet<MinionId>) -> Result<()> {
        let Stored { mut table, mut queued } =
            self.file.load("leaves, tags and queued jobs are forgotten")?.unwrap_or_default();
        table.retain(|id| accepted.contains(id));
        queued.iter_mut().for_each(|held| held.minions.retain(|id, _| accepted.contains(id)));
        self.table.replace(table);
        self.delivery.replace(Delivery::with_queued(queued));
        Ok(())
    }

    pub(crate) fn pack(&self) -> Luggage {
        let (table, delivery, jids) = (
            self.table.borrow().clone(),
            self.delivery.borrow().clone(),
            self.jids.borrow().clone(),
        );
        Luggage { links: table.links(), table, delivery, jids, started: self.started.get() }
    }

    pub(crate) fn unpack(&self, luggage: Luggage) {
        self.table.replace(luggage.table.with_links(luggage.links));
        self.delivery.replace(luggage.delivery);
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
        let last_of = self.delivery.borrow_mut().closed(connection);
        last_of.inspect(|minion| self.update(|table, now| table.disconnected(minion, now)));
    }

    pub(crate) fn signed_in(&self, minion: MinionId) {
        if self.probes() {
            self.delivery.borrow_mut().signed_in(minion, clock::now());
        } else {
            self.update(|table, now| table.connected(&minion, now, 0, now));
        }
    }

    pub(crate) fn identify(&self, minion: &MinionId, nonce: &str, clock: i64) {
        let opened = self.delivery.borrow_mut().identify(minion, nonce);
        opened.inspect(|opened| {
            self.update(|table, now| table.connected(minion, *opened, clock, now))
        });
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

    pub(crate) fn forget(&self, minions: &BTreeSet<MinionId>) -> Result<()> {
        for minion in minions {
            self.delivery.borrow_mut().forget(minion, &crypto::nonce()?, clock::now());
        }
        self.update(|table, _| table.retain(|id| !minions.contains(id)));
        Ok(())
    }

    /// Says which of the expected minions were not sent it, if that is wanted, and whether it was queued.
    pub(crate) fn publish(&self, publication: &Publication) -> Result<(Map, bool)> {
        let route = self
            .delivery
            .borrow_mut()
            .route(publication, clock::now())
            .context("too many jobs are queued")?;
        self.publisher.publish(
            msgpack::decode_map(&publication.job)?,
            publication.topics.as_deref(),
            &route.connections,
        )?;
        self.shared.metrics.jobs.inc();
        let (delivery, table) = (self.delivery.borrow(), self.table.borrow());
        let unsent = |id: &MinionId| {
            let MemberStatus { status, since, reason, .. } = table.describe(id);
            let may_have_it =
                status.is_present() || !self.probes() || delivery.may_be_back(id, since);
            let report =
                map! { "status" => status.name(), "reason" => reason, "queued" => route.is_queued };
            (route.is_queued || !may_have_it).then(|| (id.into(), report.into()))
        };
        let absent = publication
            .expected
            .iter()
            .filter(|id| publication.wants_report && !delivery.is_connected(id));
        Ok((absent.filter_map(unsent).collect(), route.is_queued))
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
            Stored { table: self.table.borrow().clone(), queued: self.delivery.borrow().queued() }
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
            self.release_held_jobs();
            if running.config().presence_events
                && listed.is_none_or(|listed| listed.elapsed() >= PRESENCE_INTERVAL)
            {
                listed = Some(advanced);
                let present: Value = self.table.borrow().present().collect();
                self.bus.fire("salt/presence/present", map! { "present" => present });
            }
        }
    }

    fn send_probes(&self) -> usize {
        let probes = self
            .delivery
            .borrow_mut()
            .probes(clock::now(), if self.probes() { PROBES_AT_ONCE } else { 0 });
        for (connection, nonce) in &probes {
            let jid = Jid::at(self.jids.borrow_mut().reserve(Timestamp::now(), 1));
            self.send_to(probe::job(&jid, nonce), &[*connection]);
        }
        probes.len()
    }

    fn release_held_jobs(self: &Rc<Self>) {
        let (due, expired) = self.delivery.borrow_mut().advance(clock::now());
        for held in expired.iter().filter(|held| held.is_queued) {
            let jid =
                String::from_utf8_lossy(msgpack::peek(&held.job, &["jid"]).unwrap_or_default());
            self.bus.fire(
                &format!("saltern/job/{jid}/expired"),
                map! { "jid" => &*jid, "minions" => held.minions.keys().collect::<Value>() },
            );
            self.is_unsaved.set(true);
        }
        if due.is_empty() {
            return;
        }
        let (members, unfinished) = (Rc::clone(self), self.shared.unfinished());
        spawn_local(async move {
            let _unfinished = unfinished;
            // Off the disk first: after a crash, a job that may have been sent must not go again.
            while due.iter().any(|(held, _)| held.is_queued) && members.save().await.is_err() {
                tokio::time::sleep(SAVE_INTERVAL).await;
            }
            for (held, connections) in due {
                members.send_to(msgpack::decode_map(&held.job).unwrap_or_default(), &connections);
            }
        });
    }

    fn send_to(&self, job: Map, connections: &[ConnectionId]) {
        let topics = self.shared.running().config().zmq_filtering.then(|| ["broadcast".to_owned()]);
        if let Err(error) =
            self.publisher.publish(job, topics.as_ref().map(|topics| &topics[..]), connections)
        {
            log::error!("cannot publish a job: {error:#}");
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
