//! This master's part in a cluster. `docs/cluster.md` says what that promises.
//!
//! | To follow | Read |
//! |---|---|
//! | a start | [`join`] |
//! | a change in etcd | [`follow`], then [`masters`], [`keys`] or [`queue`] |
//! | a message from another master | [`inbox`], [`heartbeat`] |
//! | a return, or a master that was away | [`catch_up`] |
//! | who leads, and what the leader does | [`election`], [`rotation`] |
//! | a leave or a stop | [`commands`], [`leaving`] |
//!
//! All of this runs on the hub's thread, so a hub that hangs loses its lease like a master that has
//! died. Encryption and the disk have threads of their own.

mod catch_up;
mod commands;
mod election;
mod follow;
mod heartbeat;
mod inbox;
pub(crate) mod join;
mod keys;
mod leaving;
mod masters;
mod queue;
mod rotation;
mod tokens;

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use saltern_cluster::links::Lane;
use saltern_cluster::mirror;
use saltern_common::ipc::Notice;
use saltern_common::lock;
use saltern_config::cluster::ClusterSettings;
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio_util::sync::CancellationToken;

use crate::events::{Bus, Reactor, SeenReturns};
use crate::format::v1::cluster::messages::Request;
use crate::format::v1::cluster::records::{Identity, Keyring};
use crate::jobs::Jobs;
use crate::keys::{KeyRotator, KeyUpdate, Serials};
use crate::members::Members;
use crate::peers::{Peers, Responder};
use crate::rollouts::Rollouts;
use crate::shared::{LiveConfig, UpgradeGate};
use crate::state::Store;
use crate::tokens::Tokens;

const MAX_WAITING_UPDATES: usize = 64;
/// A start waits this long for the masters that etcd says are alive.
const LINK_TIME: Duration = Duration::from_secs(3);

/// The parts that a cluster's messages and records are for.
pub(crate) struct Handles {
    pub(crate) live: LiveConfig,
    pub(crate) gate: UpgradeGate,
    /// Cancelling this asks the master to stop, as SIGTERM does.
    pub(crate) stop_request: CancellationToken,
    pub(crate) store: Store,
    pub(crate) tokens: Tokens,
    pub(crate) peers: Rc<Peers>,
    pub(crate) bus: Bus,
    pub(crate) seen_returns: Rc<RefCell<SeenReturns>>,
    pub(crate) reactor: Rc<Reactor>,
    pub(crate) jobs: Rc<Jobs>,
    pub(crate) members: Rc<Members>,
    pub(crate) rollouts: Rc<Rollouts>,
    pub(crate) rotator: Arc<Mutex<KeyRotator>>,
    pub(crate) key_updates: mpsc::Sender<KeyUpdate>,
    /// The requests of other masters that only the API can answer.
    pub(crate) requests: mpsc::Sender<(Request, Responder)>,
}

pub(crate) struct Cluster {
    parts: Handles,
    pub(crate) peers: Rc<Peers>,
    serials: Serials,
    /// What this master would seed an empty etcd with.
    identity: Identity,
    /// The newest keyring that this master has heard of.
    keyring: RefCell<Keyring>,
    started: Instant,
    masters: RefCell<masters::Masters>,
    followed: RefCell<follow::Followed>,
    election: election::Election,
    rotation: RefCell<rotation::Rotation>,
    queue: RefCell<queue::Queue>,
    catch_up: catch_up::CatchUp,
    keys: keys::KeySync,
    heartbeats: RefCell<heartbeat::Heartbeats>,
    departure: Cell<leaving::Departure>,
    /// What the master announces when it stops.
    pub(crate) stop_notice: RefCell<Notice>,
}

impl Cluster {
    /// Nothing is sent or received until [`start`](Self::start).
    pub(crate) fn new(parts: Handles, joined: &join::Joined) -> Result<Rc<Self>> {
        let (serials, keyring) = {
            let rotator = lock(&parts.rotator);
            (rotator.serials().clone(), rotator.shared_ring())
        };
        Ok(Rc::new(Self {
            peers: Rc::clone(&parts.peers),
            serials,
            identity: joined.identity.clone(),
            keyring: keyring.into(),
            started: Instant::now(),
            masters: RefCell::default(),
            followed: RefCell::default(),
            election: election::Election::default(),
            rotation: RefCell::default(),
            queue: RefCell::default(),
            catch_up: catch_up::CatchUp::new(&parts.store),
            keys: keys::KeySync::start(&parts, joined)?,
            heartbeats: RefCell::default(),
            departure: Cell::default(),
            stop_notice: RefCell::default(),
            parts,
        }))
    }

    /// Starts the tasks, which run until the master exits.
    pub(crate) fn start(self: &Rc<Self>, joined: join::Joined) -> Result<()> {
        self.resume_streams();
        let [control, data, catch_up] = joined.inboxes;
        let (changes, updates) = mpsc::channel(MAX_WAITING_UPDATES);
        joined.runtime.spawn(mirror::follow(self.peers.agreement.records.clone(), changes));
        spawn_local(Rc::clone(self).follow(updates));
        spawn_local(Rc::clone(self).receive(Lane::Control, control));
        spawn_local(Rc::clone(self).receive(Lane::CatchUp, catch_up));
        spawn_local(Rc::clone(self).fire_received(self.store_received(data)?));
        spawn_local(Rc::clone(self).keep_beating());
        spawn_local(Rc::clone(self).keep_caught_up());
        spawn_local(Rc::clone(self).keep_lease());
        spawn_local(Rc::clone(self).campaign());
        spawn_local(Rc::clone(self).keep_records());
        spawn_local(Rc::clone(self).follow_own_leave());
        let peers = Rc::clone(&self.peers);
        spawn_local(async move { peers.copier.run().await });
        Ok(())
    }

    /// Whether a master that has just started has what it can get before it serves: the keys that
    /// were deleted meanwhile, the links, and the minions' data.
    pub(crate) fn is_ready(&self) -> bool {
        let has_etcd = self.peers.agreement.error.borrow().is_none();
        let is_waiting_for_links = self.started.elapsed() < LINK_TIME;
        if !has_etcd {
            return self.followed.borrow().has_failed && !is_waiting_for_links;
        }
        let is_linked = |name: &String| self.peers.heartbeat_of(name).is_some();
        let has_links = self.masters.borrow().others_alive(&self.peers.name).iter().all(is_linked);
        self.keys.is_in_step()
            && self.peers.agreement.has_enlisted.get()
            && (has_links || !is_waiting_for_links)
            && self.has_minion_data()
    }

    /// Says why a load balancer should send this master no new minion, if it should not.
    pub(crate) fn unfitness(&self) -> Option<&'static str> {
        if self.is_leaving() {
            Some("this master is leaving")
        } else if self.is_isolated() {
            Some("this master has no link to the others")
        } else {
            None
        }
    }

    fn settings<T>(&self, read: impl FnOnce(&ClusterSettings) -> T) -> T {
        let running = self.parts.live.running();
        read(running.config().saltern.cluster.as_ref().expect("only a restart ends a cluster"))
    }
}
