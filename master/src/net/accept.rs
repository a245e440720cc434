//! Accepts connections, within the limits on their number.

use std::io;
use std::net::IpAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use nix::sys::resource::{Resource, getrlimit};
use saltern_common::zmtp;
use saltern_config::Config;
use socket2::{SockRef, TcpKeepalive};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::HttpCaller;
use super::listeners::{Listener, Role};
use super::{Connection, ConnectionKind, Dial, Listeners, Network};

/// The network leaves this many descriptors free, so that reloads and the operator still work.
const RESERVED_DESCRIPTORS: u64 = 128;
const DESCRIPTORS_PER_WORKER: u64 = 8;
/// An accept that fails for want of descriptors or memory would fail again at once.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);
/// The most connections that are still taken from a listener as it is closed.
const MAX_LAST_ACCEPTS: usize = 4096;

/// The loop ends when this is dropped. The connections that it has accepted live on.
pub(super) struct AcceptLoop {
    role: Role,
    listener: Arc<Listener>,
    _stop: DropGuard,
}

impl Network {
    /// Accepts on exactly these listeners. A loop that already serves one of them goes on.
    pub(crate) fn listen(self: &Rc<Self>, listeners: &Listeners) {
        let mut before = self.accept_loops.take();
        let mut loops = Vec::new();
        for (role, listener) in &listeners.active {
            let is_same =
                |old: &AcceptLoop| old.role == *role && Arc::ptr_eq(&old.listener, listener);
            if let Some(index) = before.iter().position(is_same) {
                loops.push(before.swap_remove(index));
                continue;
            }
            match self.start_accepting(*role, listener) {
                Ok(accept_loop) => loops.push(accept_loop),
                Err(error) => log::error!("cannot accept connections for {role:?}: {error}"),
            }
        }
        self.accept_loops.replace(loops);
    }

    pub(crate) fn stop_listening(&self) {
        self.accept_loops.take();
    }

    fn start_accepting(
        self: &Rc<Self>,
        role: Role,
        listener: &Arc<Listener>,
    ) -> io::Result<AcceptLoop> {
        let socket = TcpListener::from_std(listener.socket.try_clone()?)?;
        let stop = CancellationToken::new();
        spawn_local(Rc::clone(self).accept_until(role, socket, stop.clone()));
        Ok(AcceptLoop { role, listener: Arc::clone(listener), _stop: stop.drop_guard() })
    }

    async fn accept_until(
        self: Rc<Self>,
        role: Role,
        socket: TcpListener,
        stop: CancellationToken,
    ) {
        while let Some(accepted) = stop.run_until_cancelled(socket.accept()).await {
            match accepted {
                Ok((stream, _)) => self.admit(role, stream),
                Err(error) => back_off(&error).await,
            }
        }
        // Closing would reset the connections that the kernel has already taken.
        let Ok(socket) = socket.into_std() else { return };
        for stream in socket.incoming().map_while(Result::ok).take(MAX_LAST_ACCEPTS) {
            if stream.set_nonblocking(true).is_ok()
                && let Ok(stream) = TcpStream::from_std(stream)
            {
                self.admit(role, stream);
            }
        }
    }

    fn admit(self: &Rc<Self>, role: Role, stream: TcpStream) {
        let running = self.live.running();
        let address = stream.peer_addr().ok().map(|peer| peer.ip());
        if let Some(remedy) = self.limit_reached(running.config(), address) {
            if self.metrics.count_overflow("connection") {
                log::error!("refusing connections: {} are open; {remedy}", self.connections.len());
            }
            return;
        }
        tune(&stream, running.config());
        let kind = match role {
            Role::Requests => ConnectionKind::Requests,
            Role::Jobs => ConnectionKind::Jobs(None),
            Role::Metrics | Role::Http => {
                // If too many are waiting, this one is closed.
                if let Ok(stream) = stream.into_std() {
                    let caller = HttpCaller { stream, is_for_metrics: role == Role::Metrics };
                    let _ = self.outlets.http.try_send(caller);
                }
                return;
            }
        };
        if let Ok(stream) = stream.into_std()
            && let Ok(connection) = Connection::new(stream.into(), kind)
        {
            self.greet(connection);
        }
    }

    /// Serves connections in memory, which no limit on descriptors applies to.
    pub(crate) async fn accept_in_memory(self: Rc<Self>, mut dials: mpsc::Receiver<Dial>) {
        while let Some(dial) = dials.recv().await {
            let connection = match dial {
                Dial::RequestPort(stream) => {
                    Connection::in_memory(stream, ConnectionKind::Requests)
                }
                Dial::PublishPort(stream) => {
                    Connection::in_memory(stream, ConnectionKind::Jobs(None))
                }
            };
            self.greet(connection);
        }
    }

    fn greet(self: &Rc<Self>, connection: Rc<Connection>) {
        connection.push(&[zmtp::handshake(connection.kind().socket_type())]);
        self.serve(connection, None);
    }

    /// Returns the remedy, if another connection from `address` would be one too many.
    fn limit_reached(&self, config: &Config, address: Option<IpAddr>) -> Option<String> {
        let from_there = self.connections_by_address.borrow().get(&address).copied().unwrap_or(0);
        if from_there >= config.saltern.max_connections_per_address.count() {
            let address = address?;
            return Some(format!(
                "{from_there} are from {address}; raise saltern.max_connections_per_address"
            ));
        }
        // Connections in memory have no address, and take no descriptor.
        let in_memory = self.connections_by_address.borrow().get(&None).copied().unwrap_or(0);
        let is_full =
            self.connections.len().saturating_sub(in_memory) as u64 >= connection_limit(config);
        is_full.then(|| "raise max_open_files and the system's limit".into())
    }
}

fn connection_limit(config: &Config) -> u64 {
    let Ok((limit, _)) = getrlimit(Resource::RLIMIT_NOFILE) else { return u64::MAX };
    let for_workers = DESCRIPTORS_PER_WORKER * config.worker_threads.count() as u64;
    limit.saturating_sub(RESERVED_DESCRIPTORS + for_workers).max(limit / 4)
}

fn tune(stream: &TcpStream, config: &Config) {
    let _ = stream.set_nodelay(true);
    if !config.tcp_keepalive {
        return;
    }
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

/// Accepts on a Unix socket, for as long as the master runs.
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
