//! The public ports, and the accept loops of every listener.

mod budget;
mod connection;
mod fanout;
mod link;
mod listeners;
mod requests;
mod subscribers;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use nix::sys::resource::{Resource, getrlimit};
use saltern_common::zmtp;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::{Semaphore, oneshot};
use tokio::task::spawn_local;

use budget::Budget;
pub(crate) use connection::{Connection, Duty, Talk};
pub(crate) use fanout::Fanout;
use link::Fault;
pub(crate) use listeners::{Listener, Listeners, Role};

use crate::members::Members;
use crate::metrics;
use crate::shared::Shared;

/// Descriptors that the network may not take, so that workers, reloads and the operator still work.
const RESERVED_DESCRIPTORS: u64 = 128;
/// An accept that fails for want of descriptors or memory would fail again at once.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

const MAX_SCRAPERS: usize = 16;

pub(crate) struct Network {
    shared: Arc<Shared>,
    members: Rc<Members>,
    budget: Budget,
    scrapers: Arc<Semaphore>,
    pub(crate) connections: Rc<Fanout>,
    by_address: RefCell<HashMap<Option<IpAddr>, usize>>,
    request_connections: Cell<u64>,
}

/// An accept loop, which ends when this is dropped. Its connections live on.
pub(crate) struct Accepting {
    pub(crate) role: Role,
    pub(crate) listener: Arc<Listener>,
    _stop: oneshot::Sender<()>,
}

impl Network {
    pub(crate) fn new(shared: &Arc<Shared>, members: &Rc<Members>) -> Rc<Self> {
        Rc::new(Self {
            shared: Arc::clone(shared),
            members: Rc::clone(members),
            budget: Budget::new(),
            scrapers: Arc::new(Semaphore::new(MAX_SCRAPERS)),
            connections: Rc::default(),
            by_address: RefCell::default(),
            request_connections: Cell::new(0),
        })
    }

    /// Whether no request is being read or answered any more.
    pub(crate) fn is_drained(&self) -> bool {
        self.request_connections.get() == 0
    }

    pub(crate) fn accept(
        self: &Rc<Self>,
        role: Role,
        listener: Arc<Listener>,
    ) -> io::Result<Accepting> {
        let (socket, network) =
            (TcpListener::from_std(listener.socket.try_clone()?)?, Rc::clone(self));
        let (stop, mut stopped) = oneshot::channel();
        spawn_local(async move {
            loop {
                tokio::select! {
                    accepted = socket.accept() => match accepted {
                        Ok((stream, _)) => network.admit(role, stream),
                        Err(error) => back_off(&error).await,
                    },
                    _ = &mut stopped => break,
                }
            }
            // Closing would reset the connections that the kernel has already taken.
            let Ok(socket) = socket.into_std() else { return };
            for stream in socket.incoming().map_while(Result::ok).take(4096) {
                let _ = stream
                    .set_nonblocking(true)
                    .and_then(|()| TcpStream::from_std(stream))
                    .map(|stream| network.admit(role, stream));
            }
        });
        Ok(Accepting { role, listener, _stop: stop })
    }

    fn admit(self: &Rc<Self>, role: Role, stream: TcpStream) {
        if let Some(remedy) = self.objection(stream.peer_addr().ok().map(|peer| peer.ip())) {
            if self.shared.metrics.count_overflow("connection") {
                log::error!("refusing connections: {} are open; {remedy}", self.connections.len());
            }
            return;
        }
        self.tune(&stream);
        let duty = match role {
            Role::Requests => Duty::Requests,
            Role::Jobs => Duty::Jobs(None),
            Role::Metrics => {
                let scraping = Arc::clone(&self.scrapers).try_acquire_owned();
                let scrape = metrics::serve(Arc::clone(&self.shared), stream);
                return drop(
                    scraping.map(|permit| spawn_local(async move { (scrape.await, permit) })),
                );
            }
        };
        if let Ok(connection) =
            stream.into_std().and_then(|stream| Connection::new(stream.into(), Talk::new(duty)))
        {
            connection.push(&[zmtp::handshake(duty.socket_type())]);
            self.serve(connection, None);
        }
    }

    fn objection(&self, address: Option<IpAddr>) -> Option<String> {
        let from_there = self.by_address.borrow().get(&address).copied().unwrap_or(0);
        if from_there >= self.shared.running().config().saltern.max_connections_per_address.count()
        {
            return Some(format!(
                "{from_there} are from {}; raise saltern.max_connections_per_address",
                address?
            ));
        }
        (self.connections.len() as u64 >= self.connection_limit())
            .then(|| "raise max_open_files and the system's limit".into())
    }

    /// `request` is the frames of one that it had open before an upgrade, and their stamp.
    pub(crate) fn serve(
        self: &Rc<Self>,
        connection: Rc<Connection>,
        request: Option<(Vec<Bytes>, Option<Timestamp>)>,
    ) {
        let (network, is_request) = (Rc::clone(self), connection.duty() == Duty::Requests);
        let peer = connection.socket().peer_addr().ok().and_then(|peer| peer.as_socket());
        let address = peer.map(|peer| peer.ip());
        *self.by_address.borrow_mut().entry(address).or_default() += 1;
        self.request_connections.update(|count| count + u64::from(is_request));
        let seat = self.connections.join(&connection);
        let (request, subscription) = (
            request.map(|(frames, stamp)| requests::open(&connection, frames, stamp)),
            subscribers::seat(self, &connection),
        );
        // Each kind has a task of its own size: there are two for every minion.
        let end = move |network: &Self, ended: Result<(), Fault>| {
            drop(seat);
            network.release(address, is_request);
            if let (Err(fault), Some(peer)) = (ended, peer) {
                log::log!(fault.level(), "dropped the connection from {peer}: {fault}");
                network
                    .shared
                    .metrics
                    .dropped("connection")
                    .inc_by((fault.level() < log::Level::Debug).into());
            }
        };
        if is_request {
            spawn_local(async move {
                end(&network, requests::serve(&network, &connection, request).await)
            });
        } else {
            spawn_local(async move {
                end(&network, subscribers::serve(&network, &connection, subscription).await)
            });
        }
    }

    fn release(&self, address: Option<IpAddr>, is_request: bool) {
        self.request_connections.update(|count| count - u64::from(is_request));
        if let Entry::Occupied(mut count) = self.by_address.borrow_mut().entry(address) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    fn connection_limit(&self) -> u64 {
        let for_workers = 8 * self.shared.running().config().worker_threads.count() as u64;
        getrlimit(Resource::RLIMIT_NOFILE).map_or(u64::MAX, |(limit, _)| {
            limit.saturating_sub(RESERVED_DESCRIPTORS + for_workers).max(limit / 4)
        })
    }

    fn tune(&self, stream: &TcpStream) {
        let running = self.shared.running();
        let config = running.config();
        let _ = stream.set_nodelay(true);
        if config.tcp_keepalive {
            let mut keepalive = TcpKeepalive::new();
            if let idle @ 1.. = config.tcp_keepalive_idle.count() {
                keepalive = keepalive.with_time(Duration::from_secs(idle as u64));
            }
            if let interval @ 1.. = config.tcp_keepalive_intvl.count() {
                keepalive = keepalive.with_interval(Duration::from_secs(interval as u64));
            }
            if let retries @ 1.. = config.tcp_keepalive_cnt.count() {
                keepalive = keepalive.with_retries(retries as u32);
            }
            let _ = SockRef::from(stream).set_tcp_keepalive(&keepalive);
        }
    }
}

pub(crate) async fn accept_local(listener: UnixListener, serve: impl Fn(UnixStream)) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => serve(stream),
            Err(error) => back_off(&error).await,
        }
    }
}

async fn back_off(error: &io::Error) {
    if error.kind() != io::ErrorKind::ConnectionAborted {
        log::warn!("cannot accept a connection: {error}");
        tokio::time::sleep(ACCEPT_BACKOFF).await;
    }
}
