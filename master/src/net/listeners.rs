//! Listening sockets. A reload binds those that it needs before it commits to anything.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, ensure};
use saltern_config::{Config, Loaded, Problem};
use socket2::{Domain, SockRef, Socket, Type};

use crate::format::v1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Jobs,
    Requests,
    Metrics,
    Http,
}

pub(super) struct Listener {
    pub(super) socket: TcpListener,
    address: SocketAddr,
}

#[derive(Clone, Default)]
pub(crate) struct Listeners {
    pub(super) active: Vec<(Role, Arc<Listener>)>,
    /// The sockets from systemd, which keeps them bound whether or not they are used.
    inherited: Vec<Arc<Listener>>,
}

impl Listeners {
    pub(crate) fn inherit(sockets: Vec<OwnedFd>) -> anyhow::Result<Self> {
        let mut inherited = Vec::new();
        for socket in sockets {
            let socket = TcpListener::from(socket);
            ensure!(
                SockRef::from(&socket).is_listener()?,
                "systemd passed a socket that is not listening; use ListenStream= with Accept=no"
            );
            socket.set_nonblocking(true)?;
            let address = socket.local_addr().context("systemd passed a socket that is not TCP")?;
            inherited.push(Arc::new(Listener { socket, address }));
        }
        Ok(Self { active: Vec::new(), inherited })
    }

    /// Returns the set that `loaded` calls for. It reuses sockets of this set, and changes none.
    pub(crate) fn for_config(&self, loaded: &Loaded) -> Result<Self, Problem> {
        let backlog = loaded.config.zmq_backlog.count() as i32;
        let mut next = Self { active: Vec::new(), inherited: self.inherited.clone() };
        for (role, address) in wanted(&loaded.config) {
            let problem = |error| listen_problem(loaded, role, address, &error);
            let listener = self.obtain(address, backlog).map_err(problem)?;
            if next.active().any(|other| other.address.port() == address.port()) {
                return Err(problem(io::ErrorKind::AddrInUse.into()));
            }
            next.active.push((role, listener));
        }
        Ok(next)
    }

    /// The addresses of the inherited sockets on which peers would wait in vain.
    pub(crate) fn unused(&self) -> impl Iterator<Item = SocketAddr> {
        let unused = self.inherited.iter().filter(|listener| self.role_of(listener).is_none());
        unused.map(|listener| listener.address)
    }

    /// Sockets that were kept from the generation before still have its backlog.
    pub(crate) fn apply_backlog(&self, config: &Config) {
        for listener in self.active() {
            let _ = SockRef::from(&listener.socket).listen(config.zmq_backlog.count() as i32);
        }
    }

    pub(crate) fn pack(&self) -> Vec<v1::net::Listener> {
        let pack = |listener: &Arc<Listener>| {
            let role = self.role_of(listener).map(Into::into);
            v1::net::Listener(listener.socket.as_raw_fd(), role, self.is_inherited(listener))
        };
        let own = self.active().filter(|listener| !self.is_inherited(listener));
        self.inherited.iter().chain(own).map(pack).collect()
    }

    /// Adds a listener of the binary before this one. `socket` is a copy of its descriptor.
    pub(crate) fn unpack(&mut self, packed: &v1::net::Listener, socket: OwnedFd) -> io::Result<()> {
        let &v1::net::Listener(_, role, is_inherited) = packed;
        let socket = TcpListener::from(socket);
        let listener = Arc::new(Listener { address: socket.local_addr()?, socket });
        if let Some(role) = role {
            self.active.push((role.into(), Arc::clone(&listener)));
        }
        if is_inherited {
            self.inherited.push(listener);
        }
        Ok(())
    }

    fn active(&self) -> impl Iterator<Item = &Arc<Listener>> {
        self.active.iter().map(|(_, listener)| listener)
    }

    fn role_of(&self, listener: &Arc<Listener>) -> Option<Role> {
        let (role, _) = self.active.iter().find(|(_, active)| Arc::ptr_eq(active, listener))?;
        Some(*role)
    }

    fn is_inherited(&self, listener: &Arc<Listener>) -> bool {
        self.inherited.iter().any(|inherited| Arc::ptr_eq(inherited, listener))
    }

    /// Finds a socket that listens on `address`, or binds one.
    fn obtain(&self, address: SocketAddr, backlog: i32) -> io::Result<Arc<Listener>> {
        // With no `interface` to keep to, systemd's choice of address stands.
        let suits = |inherited: &&Arc<Listener>| {
            inherited.address == address
                || (address.ip().is_unspecified() && inherited.address.port() == address.port())
        };
        let inherited = self.inherited.iter().find(suits);
        let existing = inherited.or_else(|| self.active().find(|old| old.address == address));
        if let Some(existing) = existing {
            return Ok(Arc::clone(existing));
        }

        // A change from one address to all of them, or back, makes two sockets overlap briefly.
        let overlaps =
            |old: &&Arc<Listener>| old.address.port() == address.port() && !self.is_inherited(old);
        let socket = match self.active().find(overlaps) {
            None => bind(address, backlog, Port::Exclusive)?,
            Some(old) => {
                let old = SockRef::from(&old.socket);
                old.set_reuse_port(true)?;
                let bound = bind(address, backlog, Port::Shared);
                old.set_reuse_port(false)?;
                bound?
            }
        };
        Ok(Arc::new(Listener { socket, address }))
    }
}

fn wanted(config: &Config) -> Vec<(Role, SocketAddr)> {
    let mut wanted = vec![
        (Role::Jobs, config.listen_address(config.publish_port)),
        (Role::Requests, config.listen_address(config.ret_port)),
    ];
    if let Some(address) = config.saltern.metrics {
        wanted.push((Role::Metrics, address));
    }
    if let Some(http) = &config.saltern.http {
        wanted.push((Role::Http, http.listen));
    }
    wanted
}

fn listen_problem(loaded: &Loaded, role: Role, address: SocketAddr, error: &io::Error) -> Problem {
    let setting = match role {
        Role::Metrics => "saltern.metrics",
        Role::Http => "saltern.http.listen",
        _ if error.kind() == io::ErrorKind::AddrNotAvailable => "interface",
        Role::Jobs => "publish_port",
        Role::Requests => "ret_port",
    };
    let path: Vec<_> = setting.split('.').map(String::from).collect();
    let message =
        format!("`{setting}`: cannot listen on {address}: {error}; free it, or choose another");
    loaded.files.problem(&path, message)
}

#[derive(PartialEq)]
enum Port {
    Exclusive,
    Shared,
}

fn bind(address: SocketAddr, backlog: i32, port: Port) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(port == Port::Shared)?;
    socket.set_nonblocking(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(backlog)?;
    socket.set_reuse_port(false)?;
    Ok(socket.into())
}
