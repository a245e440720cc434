//! The public ports, and the accept loops of every listener.

mod budget;
mod link;
mod listeners;
mod requests;
mod subscribers;

use std::cell::Cell;
use std::future::Future;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::oneshot;
use tokio::task::spawn_local;

use budget::Budget;
pub(crate) use listeners::{Listener, Listeners, Role};
pub(crate) use subscribers::Topics;

use crate::members::Members;
use crate::metrics;
use crate::shared::Shared;

/// Descriptors that the network may not take, so that workers, reloads and the operator still work.
const RESERVED_DESCRIPTORS: u64 = 128;
/// An accept that fails for want of descriptors or memory would fail again at once.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

pub(crate) struct Network {
    shared: Arc<Shared>,
    members: Rc<Members>,
    budget: Budget,
    connections: Cell<u64>,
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
            connections: Cell::new(0),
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
        if self.connections.get() >= self.connection_limit() {
            if self.shared.metrics.dropped("connection").inc().is_multiple_of(1000) {
                log::error!(
                    "refusing connections: {} are open; raise max_open_files and the system's limit",
                    self.connections.get()
                );
            }
            return;
        }
        let (network, is_request) = (Rc::clone(self), u64::from(role == Role::Requests));
        self.connections.update(|count| count + 1);
        self.request_connections.update(|count| count + is_request);
        spawn_local(async move {
            let peer = stream.peer_addr();
            network.tune(&stream);
            let ended = match role {
                Role::Requests => requests::serve(&network, stream).await,
                Role::Jobs => subscribers::serve(&network, stream).await,
                Role::Metrics => {
                    metrics::serve(Arc::clone(&network.shared), stream).await;
                    Ok(())
                }
            };
            if let (Err(fault), Ok(peer)) = (ended, peer) {
                log::log!(fault.level(), "dropped the connection from {peer}: {fault}");
                network
                    .shared
                    .metrics
                    .dropped("connection")
                    .inc_by((fault.level() < log::Level::Debug).into());
            }
            network.connections.update(|count| count - 1);
            network.request_connections.update(|count| count - is_request);
        });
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

pub(crate) async fn accept_local<Serving: Future + 'static>(
    listener: UnixListener,
    serve: impl Fn(UnixStream) -> Serving,
) {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => _ = spawn_local(serve(stream)),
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
