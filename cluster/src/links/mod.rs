//! The links between masters: authenticated, encrypted, ordered and bounded.
//!
//! Each master calls every other, once for each [`Lane`]. A message is numbered, and kept until it
//! is acknowledged. So it arrives once and in order, though the connection may break or either side
//! be upgraded. If messages have to be dropped, a new *stream* begins, and both sides can see that.

mod frames;
mod outbox;
mod receiving;
mod sending;
#[cfg(test)]
mod tests;
mod tls;

use std::collections::BTreeMap;
use std::net::TcpListener;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use bytes::Bytes;
pub use frames::MAX_MESSAGE;
pub use outbox::Receipt;
use outbox::{Outbox, StoredOutbox};
use receiving::Inbox;
use saltern_common::lock;
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::{Notify, mpsc};
use tokio_util::sync::CancellationToken;

use crate::ClusterSecret;

const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(2);
const BUFFER_BYTES: usize = 32 << 10;

/// Each lane has a connection of its own, so that none waits behind another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Lane {
    /// Jobs, presence and commands, which are small and urgent.
    Control,
    /// Events, and the files that they tell of.
    Data,
    /// The files that a master has missed.
    CatchUp,
}

/// A handle that any thread may use.
#[derive(Clone)]
pub struct Links(Arc<Own>);

/// What this master is to the others.
pub struct LinkSettings<'a> {
    pub name: &'a str,
    pub address: &'a str,
    pub secret: &'a ClusterSecret,
    /// Masters link only if this is the same for both.
    pub identity: &'a [u8],
    /// Where the messages of each lane go, in the order of [`Lane::ALL`].
    pub consumers: [mpsc::Sender<Incoming>; 3],
}

struct Own {
    name: String,
    address: String,
    incarnation: u64,
    tls: tls::Tls,
    runtime: Handle,
    consumers: [mpsc::Sender<Incoming>; 3],
    peers: Mutex<BTreeMap<Arc<str>, Arc<Peer>>>,
    overflows: AtomicU64,
}

struct Peer {
    name: Arc<str>,
    address: Mutex<String>,
    links: [Link; 3],
    removed: CancellationToken,
}

/// Both directions of one lane.
struct Link {
    outbox: Mutex<Outbox>,
    filled: Notify,
    /// Why there is no connection for the outbox, if there is none.
    error: Mutex<Option<String>>,
    inbox: Mutex<Inbox>,
    done: Notify,
    /// Cancelling this ends the connection that fills the inbox.
    reader: Mutex<CancellationToken>,
}

pub struct Incoming {
    pub body: Bytes,
    pub delivery: Delivery,
}

/// Says where a message came from. The messages of a lane must be acknowledged in their order.
pub struct Delivery {
    peer: Arc<Peer>,
    lane: Lane,
    pub stream: u64,
    number: u64,
}

/// The state of one lane to one master.
pub struct LinkStatus {
    pub error: Option<String>,
    pub stream_out: u64,
    pub stream_in: u64,
}

/// The links, as an upgrade carries them over. This is version 1 of a format.
#[derive(Clone, Serialize, Deserialize)]
pub struct StoredLinks {
    incarnation: u64,
    /// The address and the lanes of each master, by its name.
    peers: BTreeMap<String, (String, [(StoredOutbox, Inbox); 3])>,
}

impl Lane {
    pub const ALL: [Self; 3] = [Self::Control, Self::Data, Self::CatchUp];
}

impl Links {
    /// Begins to accept on `listener`, and to call the masters that are `stored`.
    pub fn start(
        settings: LinkSettings<'_>,
        listener: TcpListener,
        stored: Option<StoredLinks>,
        runtime: &Handle,
    ) -> Result<Self> {
        let links = Self(Arc::new(Own {
            name: settings.name.into(),
            address: settings.address.into(),
            incarnation: stored.as_ref().map_or_else(outbox::random, |stored| stored.incarnation),
            tls: tls::Tls::new(settings.secret.links_key(settings.identity)?)?,
            runtime: runtime.clone(),
            consumers: settings.consumers,
            peers: Mutex::default(),
            overflows: AtomicU64::new(0),
        }));
        for (name, (address, lanes)) in stored.map(|stored| stored.peers).unwrap_or_default() {
            let peer = links.begin_calling(&name, address, lanes);
            lock(&links.0.peers).insert(name.into(), peer);
        }
        listener.set_nonblocking(true)?;
        let _inside = runtime.enter();
        runtime.spawn(receiving::accept(links.clone(), listener.try_into()?));
        Ok(links)
    }

    pub fn pack(&self) -> StoredLinks {
        let pack_link = |link: &Link| (lock(&link.outbox).pack(), *lock(&link.inbox));
        let mut peers = BTreeMap::new();
        for peer in self.peers() {
            let lanes = peer.links.each_ref().map(pack_link);
            peers.insert(peer.name.to_string(), (lock(&peer.address).clone(), lanes));
        }
        StoredLinks { incarnation: self.0.incarnation, peers }
    }

    /// Begins to call a master, or notes its new address. One that calls first is added by itself.
    pub fn connect(&self, name: &str, address: &str) {
        if name != self.0.name {
            self.add(name, address);
        }
    }

    pub fn remove(&self, name: &str) {
        if let Some(peer) = lock(&self.0.peers).remove(name) {
            peer.removed.cancel();
        }
    }

    /// Returns the name and the address of each other master.
    pub fn addresses(&self) -> BTreeMap<String, String> {
        let peers = self.peers().into_iter();
        peers.map(|peer| (peer.name.to_string(), lock(&peer.address).clone())).collect()
    }

    pub fn send(&self, name: &str, lane: Lane, message: Bytes) {
        if let Some(peer) = lock(&self.0.peers).get(name) {
            self.push(peer, lane, message, None);
        }
    }

    pub fn broadcast(&self, lane: Lane, message: &Bytes, receipt: Option<Receipt>) {
        let receipt = receipt.map(Arc::new);
        for peer in lock(&self.0.peers).values() {
            self.push(peer, lane, message.clone(), receipt.as_ref());
        }
    }

    pub fn status(&self, name: &str, lane: Lane) -> Option<LinkStatus> {
        let peer = Arc::clone(lock(&self.0.peers).get(name)?);
        let link = peer.link(lane);
        let error = lock(&link.error).clone();
        let stream_out = lock(&link.outbox).stream();
        let stream_in = lock(&link.inbox).stream;
        Some(LinkStatus { error, stream_out, stream_in })
    }

    /// Whether every master that is reachable has room for more.
    pub fn has_room(&self, lane: Lane) -> bool {
        self.holds_for_reachable(lane, Outbox::has_room)
    }

    /// Whether every master that is reachable has acknowledged all.
    pub fn is_flushed(&self, lane: Lane) -> bool {
        self.holds_for_reachable(lane, Outbox::is_empty)
    }

    /// Counts the backlogs that were dropped because they had grown too large.
    pub fn overflows(&self) -> u64 {
        self.0.overflows.load(Ordering::Relaxed)
    }

    fn holds_for_reachable(&self, lane: Lane, holds: impl Fn(&Outbox) -> bool) -> bool {
        let now = Instant::now();
        lock(&self.0.peers).values().all(|peer| {
            let outbox = lock(&peer.link(lane).outbox);
            !outbox.is_reachable(now) || holds(&outbox)
        })
    }

    fn push(&self, peer: &Peer, lane: Lane, message: Bytes, receipt: Option<&Arc<Receipt>>) {
        let link = peer.link(lane);
        if !lock(&link.outbox).push(message, receipt, Instant::now()) {
            self.0.overflows.fetch_add(1, Ordering::Relaxed);
            log::error!("{} is too far behind, and misses jobs or events", peer.name);
        }
        link.filled.notify_one();
    }

    fn peers(&self) -> Vec<Arc<Peer>> {
        lock(&self.0.peers).values().cloned().collect()
    }

    fn add(&self, name: &str, address: &str) -> Arc<Peer> {
        let mut peers = lock(&self.0.peers);
        let peer = peers.entry(name.into()).or_insert_with(|| {
            let lanes = Lane::ALL.map(|_| (StoredOutbox::empty(None), Inbox::default()));
            self.begin_calling(name, address.into(), lanes)
        });
        *lock(&peer.address) = address.into();
        Arc::clone(peer)
    }

    fn begin_calling(
        &self,
        name: &str,
        address: String,
        lanes: [(StoredOutbox, Inbox); 3],
    ) -> Arc<Peer> {
        let links = lanes.map(|(outbox, inbox)| Link {
            outbox: Outbox::new(outbox, Instant::now()).into(),
            filled: Notify::new(),
            error: Some("it has not answered yet".to_owned()).into(),
            inbox: inbox.into(),
            done: Notify::new(),
            reader: Mutex::default(),
        });
        let removed = CancellationToken::new();
        let peer = Arc::new(Peer { name: name.into(), address: address.into(), links, removed });
        for lane in Lane::ALL {
            self.0.runtime.spawn(sending::run(self.clone(), Arc::clone(&peer), lane));
        }
        peer
    }
}

impl Peer {
    fn link(&self, lane: Lane) -> &Link {
        &self.links[lane as usize]
    }

    /// All lanes begin afresh before a master that has restarted is heard on any. Otherwise one of
    /// them could drop an answer that is meant for the new process.
    fn note_incarnation(&self, incarnation: u64) {
        for link in &self.links {
            lock(&link.outbox).welcomed(incarnation, Instant::now());
            link.filled.notify_one();
        }
    }
}

impl Delivery {
    pub fn sender(&self) -> &str {
        &self.peer.name
    }

    /// The message has been dealt with. Unless it `is_stored`, it counts as no second copy.
    pub fn acknowledge(self, is_stored: bool) {
        let link = self.peer.link(self.lane);
        let mut inbox = lock(&link.inbox);
        if inbox.stream != self.stream {
            return;
        }
        inbox.ack.done = self.number;
        if !is_stored {
            inbox.ack.failed = self.number;
        }
        // Nobody waits on the other lanes, so their acknowledgements go at intervals.
        if self.lane != Lane::Control {
            link.done.notify_one();
        }
    }
}
