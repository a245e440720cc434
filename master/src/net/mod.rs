//! The public ports. This module knows sockets and framing, and never looks inside a message.
//!
//! It reports each [`RawRequest`] on a channel, and tells a [`PublishPortWatcher`] when a
//! connection to the publish port is opened, subscribes or is closed.

mod accept;
mod budget;
mod connection;
mod fanout;
mod hand_over;
mod listeners;
mod memory;
mod publish_port;
mod reader;
mod request_port;
#[cfg(test)]
mod tests;
mod transport;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::rc::Rc;

use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio_util::sync::CancellationToken;

use accept::AcceptLoop;
pub(crate) use accept::accept_local;
use budget::Budget;
pub(crate) use connection::{Connection, ConnectionId, ConnectionKind, Custody, ReadState};
pub(crate) use fanout::Fanout;
pub(crate) use hand_over::Pieces;
pub(crate) use listeners::Listeners;
pub use memory::{Dial, MemoryStream};
pub(crate) use publish_port::PublishPortWatcher;
use reader::Fault;
pub(crate) use request_port::{RawRequest, Requester};

use crate::format::v1;
use crate::metrics::Metrics;
use crate::shared::LiveConfig;

pub(crate) struct Network {
    live: LiveConfig,
    metrics: Metrics,
    stop: CancellationToken,
    outlets: Outlets,
    budget: Budget,
    accept_loops: RefCell<Vec<AcceptLoop>>,
    connections: Rc<Fanout>,
    connections_by_address: RefCell<HashMap<Option<IpAddr>, usize>>,
    request_connections: Cell<u64>,
}

/// Where the network delivers what arrives.
pub(crate) struct Outlets {
    pub(crate) requests: mpsc::Sender<RawRequest>,
    /// Each connection to the publish port joins this set once it has an id.
    pub(crate) publish_port: Rc<Fanout>,
    pub(crate) watcher: Rc<dyn PublishPortWatcher>,
    pub(crate) http: mpsc::Sender<HttpCaller>,
}

/// A connection to the address of `saltern.metrics` or of `saltern.http`.
pub(crate) struct HttpCaller {
    pub(crate) stream: TcpStream,
    pub(crate) is_for_metrics: bool,
}

impl Network {
    pub(crate) fn new(
        live: LiveConfig,
        metrics: Metrics,
        stop: CancellationToken,
        outlets: Outlets,
    ) -> Rc<Self> {
        Rc::new(Self {
            live,
            metrics,
            stop,
            outlets,
            budget: Budget::new(),
            accept_loops: RefCell::default(),
            connections: Rc::default(),
            connections_by_address: RefCell::default(),
            request_connections: Cell::new(0),
        })
    }

    pub(crate) fn connections(&self) -> Vec<Rc<Connection>> {
        self.connections.all()
    }

    /// Whether no request is being read or answered any more.
    pub(crate) fn is_drained(&self) -> bool {
        self.request_connections.get() == 0
    }

    /// Starts the task of a connection. `carried` is a request that it had open before an upgrade.
    pub(crate) fn serve(
        self: &Rc<Self>,
        connection: Rc<Connection>,
        carried: Option<v1::net::OpenRequest>,
    ) {
        let network = Rc::clone(self);
        let registration = self.connections.join(&connection);
        let peer = connection.socket().and_then(|socket| socket.peer_addr().ok()?.as_socket());
        let address = peer.map(|peer| peer.ip());
        *self.connections_by_address.borrow_mut().entry(address).or_default() += 1;

        // Each kind has a task of its own size, because there are two tasks for every minion.
        if connection.kind() == ConnectionKind::Requests {
            self.request_connections.update(|count| count + 1);
            let request = carried.map(|v1::net::OpenRequest(frames, stamp)| {
                request_port::open(&connection, frames, stamp)
            });
            spawn_local(async move {
                let result = request_port::serve(&network, &connection, request).await;
                drop(registration);
                network.request_connections.update(|count| count - 1);
                network.connection_ended(peer, result);
            });
        } else {
            let subscription = publish_port::resume(self, &connection);
            spawn_local(async move {
                let result = publish_port::serve(&network, &connection, subscription).await;
                drop(registration);
                network.connection_ended(peer, result);
            });
        }
    }

    fn connection_ended(&self, peer: Option<SocketAddr>, result: Result<(), Fault>) {
        let address = peer.map(|peer| peer.ip());
        if let Entry::Occupied(mut count) = self.connections_by_address.borrow_mut().entry(address)
        {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
        if let (Err(fault), Some(peer)) = (result, peer) {
            let is_due =
                !matches!(fault, Fault::NoMemory) || self.metrics.count_overflow("request");
            if is_due {
                log::log!(fault.level(), "dropped the connection from {peer}: {fault}");
            }
            // An I/O error means that the peer went away, and not that it was dropped.
            if !matches!(fault, Fault::Io(_)) {
                self.metrics.dropped("connection").inc();
            }
        }
    }
}
