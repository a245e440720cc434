//! Listening sockets. A reload binds the ones that it needs before it commits to anything.

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use anyhow::{Context, ensure};
use saltern_config::{Config, Loaded, Problem};
use serde::{Deserialize, Serialize};
use socket2::{Domain, SockRef, Socket, Type};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Role {
    Jobs,
    Requests,
    Metrics,
}

pub(crate) struct Listener {
    pub(super) socket: TcpListener,
    address: SocketAddr,
}

#[derive(Clone, Default)]
pub(crate) struct Listeners {
    pub(crate) active: Vec<(Role, Arc<Listener>)>,
    /// From systemd, which keeps them bound whether or not we use them.
    inherited: Vec<Arc<Listener>>,
}

impl Listeners {
    pub(crate) fn inherit(sockets: Vec<OwnedFd>) -> anyhow::Result<Self> {
        let adopt = |socket: OwnedFd| {
            let socket = TcpListener::from(socket);
            ensure!(
                SockRef::from(&socket).is_listener()?,
                "systemd passed a socket that is not listening; use ListenStream= with Accept=no"
            );
            socket.set_nonblocking(true)?;
            Ok(Arc::new(Listener {
                address: socket.local_addr().context("systemd passed a socket that is not TCP")?,
                socket,
            }))
        };
        Ok(Self {
            active: Vec::new(),
            inherited: sockets.into_iter().map(adopt).collect::<anyhow::Result<_>>()?,
        })
    }

    /// Each socket, with its role if it has one, and whether it is systemd's.
    pub(crate) fn descriptors(&self) -> Vec<(BorrowedFd<'_>, Option<Role>, bool)> {
        let role = |listener| {
            self.active
                .iter()
                .find(|(_, active)| Arc::ptr_eq(active, listener))
                .map(|(role, _)| *role)
        };
        let own = self
            .active
            .iter()
            .map(|(_, listener)| listener)
            .filter(|listener| !self.is_inherited(listener));
        self.inherited
            .iter()
            .chain(own)
            .map(|listener| (listener.socket.as_fd(), role(listener), self.is_inherited(listener)))
            .collect()
    }

    pub(crate) fn add(
        &mut self,
        socket: OwnedFd,
        role: Option<Role>,
        is_inherited: bool,
    ) -> io::Result<()> {
        let socket = TcpListener::from(socket);
        let listener = Arc::new(Listener { address: socket.local_addr()?, socket });
        self.active.extend(role.map(|role| (role, Arc::clone(&listener))));
        self.inherited.extend(is_inherited.then_some(listener));
        Ok(())
    }

    fn is_inherited(&self, listener: &Arc<Listener>) -> bool {
        self.inherited.iter().any(|inherited| Arc::ptr_eq(inherited, listener))
    }

    /// The set that `loaded` calls for, reusing what is in this one. This one is left as it was.
    pub(crate) fn for_config(&self, loaded: &Loaded) -> Result<Self, Problem> {
        let mut next = Self { active: Vec::new(), inherited: self.inherited.clone() };
        for (role, setting, address) in wanted(&loaded.config) {
            let listener = self.obtain(address, loaded.config.zmq_backlog.count() as i32).and_then(
                |listener| {
                    let is_taken =
                        next.active.iter().any(|(_, other)| other.address.port() == address.port());
                    if is_taken { Err(io::ErrorKind::AddrInUse.into()) } else { Ok(listener) }
                },
            );
            let problem = |error: io::Error| {
                let setting =
                    if error.kind() == io::ErrorKind::AddrNotAvailable && role != Role::Metrics {
                        "interface"
                    } else {
                        setting
                    };
                let path: Vec<_> = setting.split('.').map(String::from).collect();
                loaded.files.problem(&path, format!("`{setting}`: cannot listen on {address}: {error}; free it, or choose another"))
            };
            next.active.push((role, listener.map_err(problem)?));
        }
        Ok(next)
    }

    /// The inherited sockets on which peers would wait in vain.
    pub(crate) fn unused(&self) -> impl Iterator<Item = SocketAddr> {
        let is_used = |inherited: &&Arc<Listener>| {
            self.active.iter().any(|(_, active)| Arc::ptr_eq(active, inherited))
        };
        self.inherited
            .iter()
            .filter(move |inherited| !is_used(inherited))
            .map(|listener| listener.address)
    }

    /// Sockets that were kept from the generation before still have its backlog.
    pub(crate) fn apply_backlog(&self, config: &Config) {
        for (_, listener) in &self.active {
            let _ = SockRef::from(&listener.socket).listen(config.zmq_backlog.count() as i32);
        }
    }

    fn obtain(&self, address: SocketAddr, backlog: i32) -> io::Result<Arc<Listener>> {
        let active = || self.active.iter().map(|(_, listener)| listener);
        // With no `interface` to keep to, systemd's choice of address stands.
        let suits = |inherited: &&Arc<Listener>| {
            inherited.address == address
                || (address.ip().is_unspecified() && inherited.address.port() == address.port())
        };
        if let Some(existing) = self
            .inherited
            .iter()
            .find(suits)
            .or_else(|| active().find(|listener| listener.address == address))
        {
            return Ok(Arc::clone(existing));
        }
        // From one address to all of them, or back, the two sockets overlap for a moment.
        let overlapping = active().find(|listener| {
            listener.address.port() == address.port() && !self.is_inherited(listener)
        });
        let share_port = |share| {
            overlapping.map_or(Ok(()), |old| SockRef::from(&old.socket).set_reuse_port(share))
        };
        let bound = share_port(true).and_then(|()| bind(address, backlog, overlapping.is_some()));
        share_port(false)?;
        Ok(Arc::new(Listener { socket: bound?, address }))
    }
}

fn wanted(config: &Config) -> Vec<(Role, &'static str, SocketAddr)> {
    let mut wanted = vec![
        (Role::Jobs, "publish_port", config.listen_address(config.publish_port)),
        (Role::Requests, "ret_port", config.listen_address(config.ret_port)),
    ];
    wanted
        .extend(config.saltern.metrics.map(|address| (Role::Metrics, "saltern.metrics", address)));
    wanted
}

fn bind(address: SocketAddr, backlog: i32, share_port: bool) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(share_port)?;
    socket.set_nonblocking(true)?;
    if address.is_ipv6() {
        socket.set_only_v6(false)?;
    }
    socket.bind(&address.into())?;
    socket.listen(backlog)?;
    socket.set_reuse_port(false)?;
    Ok(socket.into())
}
