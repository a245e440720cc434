//! Which masters are linked, which of them speaks for all, and the events about masters.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use saltern_cluster::links::Lane;
use saltern_common::Series;
use saltern_common::crypto::HashType;
use saltern_common::{MinionId, Value, map};
use saltern_protocol::Presence;
use tokio::task::spawn_local;
use tokio::time::sleep;

use super::Cluster;
use crate::format::v1::cluster::messages::{Heartbeat, Message};
use crate::peers::Linked;

const INTERVAL: Duration = Duration::from_millis(250);
/// A master that is silent for this long is no longer linked. An upgrade takes less.
const SILENCE: Duration = Duration::from_secs(3);
/// A master that has had no link for this long, while others run, is the one that is cut off.
const ISOLATION: Duration = Duration::from_secs(5);
/// A skew of the clocks beyond this is named in `status`.
const MAX_SKEW: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Heartbeats {
    /// The stream in which each master has been told of this one's minions, and its process then.
    introduced: BTreeMap<String, (u64, u64)>,
    /// The stream in which each master has told of its own.
    heard_in: BTreeMap<String, u64>,
    last_linked: Option<Instant>,
    /// The status of each master when it was last looked at, and when that changed.
    pub(super) statuses: BTreeMap<String, (Presence, Option<Timestamp>)>,
    leader: Option<String>,
    has_looked: bool,
    /// This is set once the master has said goodbye.
    pub(super) is_over: bool,
}

impl Cluster {
    /// The streams that an upgrade has carried over are not new. This must come before any message.
    pub(super) fn resume_streams(&self) {
        for (name, peer) in self.peers.linked.borrow().iter() {
            self.heartbeats.borrow_mut().heard_in.insert(name.clone(), peer.stream);
        }
    }

    pub(super) async fn keep_beating(self: Rc<Self>) {
        loop {
            self.send_heartbeat();
            self.introduce_minions();
            sleep(INTERVAL).await;
            for name in self.peers.linked_names() {
                if self.peers.linked.borrow()[&name].heard.elapsed() >= SILENCE {
                    log::warn!("the link to {name} is lost");
                    self.unlink(&name);
                }
            }
            self.choose_speaker();
            self.announce_masters();
        }
    }

    pub(super) fn send_heartbeat(&self) {
        if self.heartbeats.borrow().is_over {
            return;
        }
        let agreement = &self.peers.agreement;
        self.peers.broadcast(&Message::Heartbeat(Heartbeat {
            process: self.peers.process,
            serial: self.serials.latest(),
            time: Timestamp::now(),
            epoch: self.keyring.borrow().epoch,
            is_leader: agreement.term().is_some(),
            has_etcd: agreement.error.borrow().is_none(),
            is_leaving: self.is_leaving(),
            is_drained: self.departure.get().is_drained,
            layout: Some(self.layout()),
        }));
    }

    /// A master that is sent a new stream forgets this one's minions, and so may one that is
    /// upgraded.
    fn introduce_minions(self: &Rc<Self>) {
        for (name, peer) in self.peers.linked.borrow().iter() {
            let Some(link) = self.peers.links.status(name, Lane::Control) else { continue };
            let now = (link.stream_out, peer.heartbeat.process);
            if self.heartbeats.borrow_mut().introduced.insert(name.clone(), now) != Some(now) {
                let name = name.clone();
                let own = Rc::clone(self);
                spawn_local(
                    async move { own.parts.members.introduce_minions(&own.peers, &name).await },
                );
            }
        }
    }

    /// This is called before each urgent message is acted on.
    pub(super) fn note_stream(&self, name: &str, stream: u64) {
        if self.heartbeats.borrow().heard_in.get(name) == Some(&stream) {
            return;
        }
        self.heartbeats.borrow_mut().heard_in.insert(name.into(), stream);
        if let Some(peer) = self.peers.linked.borrow_mut().get_mut(name) {
            peer.stream = stream;
        }
        let forgotten = self.parts.jobs.locations.borrow_mut().clear(name);
        self.review(name, forgotten);
    }

    pub(super) fn take_heartbeat(&self, name: &str, stream: u64, heartbeat: Heartbeat) {
        self.serials.keep_up_with(heartbeat.serial);
        if heartbeat.epoch < self.keyring.borrow().epoch {
            self.peers.send(name, &Message::Keyring(self.keyring.borrow().clone()));
        }
        let now = Instant::now();
        self.heartbeats.borrow_mut().last_linked = Some(now);
        let peer = Linked { heartbeat, heard: now, stream };
        let before = self.peers.linked.borrow_mut().insert(name.into(), peer);
        if before.is_none() {
            log::info!("linked with {name}");
            let minions = self.parts.jobs.locations.borrow_mut().set_linked(name, true);
            self.review(name, minions);
            self.send_heartbeat();
        }
        self.peers.changed.notify_waiters();
    }

    /// The master's minions have no connection to it any more.
    pub(super) fn take_goodbye(&self, name: &str) {
        let minions = self.parts.jobs.locations.borrow_mut().clear(name);
        self.review(name, minions);
        self.unlink(name);
    }

    pub(super) fn unlink(&self, name: &str) {
        self.peers.linked.borrow_mut().remove(name);
        let minions = self.parts.jobs.locations.borrow_mut().set_linked(name, false);
        self.review(name, minions);
        self.catch_up_on_behalf_of(name);
        self.peers.changed.notify_waiters();
    }

    fn review(&self, name: &str, minions: Vec<MinionId>) {
        let members = Rc::clone(&self.parts.members);
        let name = name.to_owned();
        spawn_local(async move { members.review(&name, minions).await });
    }

    /// Of two masters that cannot reach each other, neither can tell which is at fault.
    pub(super) fn is_isolated(&self) -> bool {
        let last_linked = self.heartbeats.borrow().last_linked.unwrap_or(self.started);
        last_linked.elapsed() >= ISOLATION
            && self.peers.agreement.error.borrow().is_none()
            && self.masters.borrow().others_alive(&self.peers.name).len() >= 2
    }

    /// Returns the leader, as etcd has it or else as the links do.
    pub(crate) fn leader(&self) -> Option<String> {
        if self.peers.agreement.error.borrow().is_none() {
            return self.masters.borrow().leader.as_ref().map(|leader| leader.name.clone());
        }
        let linked = self.peers.linked.borrow();
        linked.iter().find(|(_, peer)| peer.heartbeat.is_leader).map(|(name, _)| name.clone())
    }

    /// All masters that follow etcd see the same changes in the same order, and so choose alike.
    pub(super) fn choose_speaker(&self) {
        let own = &self.peers.name;
        let is_speaker = if self.peers.agreement.error.borrow().is_none() {
            let leader = self.leader();
            leader.as_ref().or(self.masters.borrow().first_running()) == Some(own)
        } else if self.followed.borrow().has_failed {
            let linked = self.peers.linked.borrow();
            linked.iter().all(|(name, peer)| name > own && !peer.heartbeat.has_etcd)
        } else {
            return;
        };
        self.peers.is_speaker.set(is_speaker);
    }

    /// Fires an event for each master whose status has changed, and for a new leader.
    pub(super) fn announce_masters(&self) {
        if self.peers.agreement.error.borrow().is_some() {
            return;
        }
        let now = Timestamp::now();
        let mut changed = Vec::new();
        let leader = self.leader();
        let (has_looked, earlier_leader) = {
            let heartbeats = &mut *self.heartbeats.borrow_mut();
            let masters = self.masters.borrow();
            let has_looked = std::mem::replace(&mut heartbeats.has_looked, true);
            heartbeats.statuses.retain(|name, _| masters.record(name).is_some());
            for (name, _) in masters.records() {
                let status = masters.status(name, now);
                let known = heartbeats.statuses.entry(name.clone()).or_default();
                if known.0 != status {
                    changed.push((name.clone(), known.0));
                    *known = (status, has_looked.then_some(now));
                }
            }
            (has_looked, std::mem::replace(&mut heartbeats.leader, leader.clone()))
        };
        if !has_looked || !self.peers.is_speaker.get() {
            return;
        }
        for (name, before) in changed {
            let master = self.describe(&name);
            let data = Value::from_json(&serde_json::json!(master));
            let mut data = data.into_map().unwrap_or_default();
            data.set("previous", before.name());
            self.parts.bus.fire(&format!("saltern/master/{name}/{}", master.status.name()), data);
        }
        if let Some(name) = leader.filter(|name| earlier_leader.as_ref() != Some(name)) {
            let data = map! { "name" => &name, "previous" => earlier_leader };
            self.parts.bus.fire(&format!("saltern/master/{name}/leader"), data);
        }
    }

    fn layout(&self) -> (Series, HashType) {
        let running = self.parts.live.running();
        (running.config().saltern.salt_version, running.config().hash_type)
    }

    /// Says how the linked masters differ from this one, where that does harm.
    pub(super) fn mismatches(&self) -> Vec<String> {
        let mut problems = Vec::new();
        for (name, peer) in self.peers.linked.borrow().iter() {
            if peer.heartbeat.layout.is_some_and(|layout| layout != self.layout()) {
                problems.push(format!(
                    "{name} has another `hash_type` or `saltern.salt_version`, so this master \
                    cannot read its jobs or its minions' data"
                ));
            }
            let skew =
                (Timestamp::now() - peer.heard.elapsed()).duration_since(peer.heartbeat.time);
            if skew.unsigned_abs() > MAX_SKEW {
                let seconds = skew.unsigned_abs().as_secs();
                problems
                    .push(format!("the clock of {name} differs by {seconds} s; run NTP on both"));
            }
        }
        problems
    }
}
