//! The bus's two Unix sockets. Programs write events to one, and read every event from the other.

use std::cell::OnceCell;
use std::future::pending;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::rc::Rc;

use anyhow::Result;
use saltern_common::{audit, event};
use saltern_config::Config;
use saltern_protocol::{EVENT_READER_SOCKET, EVENT_WRITER_SOCKET};
use saltern_store::disk::{self, Draft, PRIVATE_FILE};
use tokio::net::UnixStream;
use tokio::task::spawn_local;

use super::{Bus, BusEvent, LocalWriter, Origin, Subscriber};
use crate::metrics::Metrics;
use crate::net::{self, Connection, ConnectionKind, Fanout};
use crate::shared::LiveConfig;
use crate::sys::dirs::set_mode;
use crate::sys::inherited_fds::InheritedFds;

/// Stock `salt` and `salt-api` take the presence of these files to mean that a master runs.
const MARKER_FILES: [&str; 2] = ["publish_pull.ipc", "workers.ipc"];
const READ_SIZE: usize = 64 << 10;

pub(crate) struct EventSockets {
    live: LiveConfig,
    metrics: Metrics,
    readers: Rc<Fanout>,
    writers: Rc<Fanout>,
    /// A second handle on the socket that readers connect to.
    reader_socket: OnceCell<UnixListener>,
}

pub(crate) fn bind(fds: &mut InheritedFds, config: &Config) -> Result<()> {
    let dir = &config.sock_dir;
    fds.listen(EVENT_READER_SOCKET, &dir.join(EVENT_READER_SOCKET), reader_mode(config))?;
    fds.listen(EVENT_WRITER_SOCKET, &dir.join(EVENT_WRITER_SOCKET), PRIVATE_FILE)?;
    for name in MARKER_FILES {
        Draft::new(&dir.join(name), b"", PRIVATE_FILE)?.replace()?;
    }
    Ok(())
}

pub(crate) fn update_mode(config: &Config) -> disk::Result<()> {
    set_mode(&config.sock_dir.join(EVENT_READER_SOCKET), reader_mode(config))
}

pub(crate) fn remove(sock_dir: &Path) {
    for name in [EVENT_READER_SOCKET, EVENT_WRITER_SOCKET].into_iter().chain(MARKER_FILES) {
        let _ = disk::remove(&sock_dir.join(name));
    }
}

/// Users other than root read their results from the bus, through the master's group.
fn reader_mode(config: &Config) -> u32 {
    let has_users = !config.publisher_acl.is_empty() || config.plugins.has("external_auth");
    if has_users { 0o660 } else { PRIVATE_FILE }
}

impl EventSockets {
    pub(crate) fn new(live: LiveConfig, metrics: Metrics) -> Rc<Self> {
        Rc::new(Self {
            live,
            metrics,
            readers: Rc::default(),
            writers: Rc::default(),
            reader_socket: OnceCell::new(),
        })
    }

    pub(crate) fn accept(self: &Rc<Self>, fds: &InheritedFds, bus: &Bus) -> Result<()> {
        let reader_socket = fds.listener(EVENT_READER_SOCKET)?.into_std()?;
        self.reader_socket.get_or_init(|| reader_socket);
        for name in [EVENT_READER_SOCKET, EVENT_WRITER_SOCKET] {
            let sockets = Rc::clone(self);
            let bus = bus.clone();
            let admit = move |stream: UnixStream| {
                if let Ok(stream) = stream.into_std() {
                    sockets.admit(name, stream.into(), &bus);
                }
            };
            spawn_local(net::accept_local(fds.listener(name)?, admit));
        }
        Ok(())
    }

    /// A program connects as a reader, writes an event, and waits for what answers that. The
    /// kernel completes its connection at once, so it may write before it has been accepted.
    fn admit_waiting_readers(self: &Rc<Self>, bus: &Bus) {
        let Some(listener) = self.reader_socket.get() else { return };
        for stream in listener.incoming().map_while(Result::ok) {
            if stream.set_nonblocking(true).is_ok() {
                self.admit(EVENT_READER_SOCKET, stream.into(), bus);
            }
        }
    }

    fn admit(self: &Rc<Self>, socket_name: &str, socket: OwnedFd, bus: &Bus) {
        let kind = if socket_name == EVENT_READER_SOCKET {
            ConnectionKind::EventReader(self.live.running().config().saltern.salt_version)
        } else {
            ConnectionKind::EventWriter
        };
        if let Ok(connection) = Connection::new(socket, kind) {
            self.serve(connection, bus);
        }
    }

    pub(crate) fn serve(self: &Rc<Self>, connection: Rc<Connection>, bus: &Bus) {
        if connection.kind() == ConnectionKind::EventWriter {
            let registration = self.writers.join(&connection);
            let sockets = Rc::clone(self);
            let bus = bus.clone();
            spawn_local(async move {
                serve_writer(&sockets, &connection, &bus).await;
                drop(registration);
            });
        } else {
            let registration = self.readers.join(&connection);
            spawn_local(async move {
                serve_reader(&connection).await;
                drop(registration);
            });
        }
    }

    pub(crate) fn connections(&self) -> Vec<Rc<Connection>> {
        [self.readers.all(), self.writers.all()].concat()
    }

    pub(crate) fn reader_count(&self) -> usize {
        self.readers.len()
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.readers.is_flushed()
    }
}

impl Subscriber for EventSockets {
    fn receive(&self, event: &BusEvent<'_>, _: &Bus) {
        let overflowed = self.readers.send(|reader| match reader.kind {
            ConnectionKind::EventReader(series) => {
                Some([event::frame_for_reader(&event.frame, series)])
            }
            _ => None,
        });
        if overflowed > 0 {
            self.metrics.dropped("event").inc_by(overflowed);
        }
    }
}

async fn serve_writer(sockets: &Rc<EventSockets>, connection: &Connection, bus: &Bus) {
    let writer = connection.local_peer().map(|(uid, pid)| LocalWriter::look_at(uid, pid));
    let is_audit_entry = |body: &[u8]| body.starts_with(audit::TAG_PREFIX.as_bytes());
    loop {
        let body = event::take_body(&mut connection.read_state.borrow_mut().unread);
        match body {
            Ok(Some(body)) if is_audit_entry(&body) => {
                log::warn!(
                    "dropped an event with the tag of the audit log, which only the master may use"
                );
            }
            Ok(Some(body)) => bus.pass_on(&body, Origin::Socket, writer.as_ref()),
            Ok(None) => {
                if !connection.read(READ_SIZE).await.unwrap_or(false) {
                    break;
                }
                sockets.admit_waiting_readers(bus);
            }
            Err(error) => return log::warn!("dropped an event writer that sent {error}"),
        }
    }
    // `saltern key` stays until the connection closes, so that it can be looked at.
    if let Some(writer) = writer {
        writer.person().await;
    }
}

async fn serve_reader(connection: &Connection) {
    let warn_once_if_behind = async {
        connection.overflow().await;
        log::warn!(
            "an event reader is {} MiB behind, and misses events until it catches up",
            connection.kind().backlog() >> 20
        );
        pending::<()>().await;
    };
    let until_closed = async {
        while connection.read(0).await.unwrap_or(false) {
            connection.read_state.borrow_mut().unread.clear();
        }
    };
    tokio::select! {
        _ = connection.keep_writing() => {}
        () = until_closed => {}
        () = warn_once_if_behind => {}
    }
}
