//! The event bus: two Unix sockets, and every event copied from the one to all readers of the other.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use saltern_common::event::{self, Event};
use saltern_common::{Map, map};
use saltern_config::Config;
use saltern_store::disk::{self, Draft, PRIVATE_FILE};
use tokio::task::spawn_local;

use crate::estate::Estate;
use crate::net::{self, Connection, Duty, Fanout, Talk};
use crate::plugins::{self, Content};
use crate::premises;
use crate::reactor::{Admission, MapFile, Reactor};
use crate::shared::Shared;

pub(crate) const READERS: &str = saltern_protocol::EVENT_READER_SOCKET;
pub(crate) const WRITERS: &str = saltern_protocol::EVENT_WRITER_SOCKET;
/// Stock `salt` and `salt-api` take the presence of these files to mean that a master runs.
const PRESENCE: [&str; 2] = ["publish_pull.ipc", "workers.ipc"];

#[derive(Clone)]
pub(crate) struct Bus {
    shared: Arc<Shared>,
    pub(crate) readers: Rc<Fanout>,
    pub(crate) writers: Rc<Fanout>,
    pub(crate) reactor: Rc<RefCell<Reactor>>,
    reactor_map: Rc<MapFile>,
}

impl Bus {
    pub(crate) fn new(shared: &Arc<Shared>) -> Self {
        Self {
            shared: Arc::clone(shared),
            readers: Rc::default(),
            writers: Rc::default(),
            reactor: Rc::default(),
            reactor_map: Rc::default(),
        }
    }

    pub(crate) fn bind(estate: &mut Estate, config: &Config) -> Result<()> {
        estate.listen(READERS, &config.sock_dir.join(READERS), reader_mode(config))?;
        estate.listen(WRITERS, &config.sock_dir.join(WRITERS), PRIVATE_FILE)?;
        for name in PRESENCE {
            Draft::new(&config.sock_dir.join(name), b"", PRIVATE_FILE)?.replace()?;
        }
        Ok(())
    }

    pub(crate) fn accept(&self, estate: &Estate) -> Result<()> {
        let bus = self.clone();
        spawn_local(async move { bus.reactor_map.follow(&bus.shared).await });
        for name in [READERS, WRITERS] {
            let bus = self.clone();
            spawn_local(net::accept_local(estate.listener(name)?, move |stream| {
                let series = bus.shared.running().config().saltern.salt_version;
                let talk = Talk::new(if name == READERS {
                    Duty::EventReader(series)
                } else {
                    Duty::EventWriter
                });
                if let Ok(connection) =
                    stream.into_std().and_then(|stream| Connection::new(stream.into(), talk))
                {
                    bus.serve(connection);
                }
            }));
        }
        Ok(())
    }

    pub(crate) fn serve(&self, connection: Rc<Connection>) {
        let (bus, is_writer) = (self.clone(), connection.duty() == Duty::EventWriter);
        let seat = if is_writer { &self.writers } else { &self.readers }.join(&connection);
        spawn_local(async move {
            if is_writer {
                bus.serve_writer(&connection).await
            } else {
                serve_reader(&connection).await
            }
            drop(seat);
        });
    }

    /// `body` is a packed event. `cause` is the depth of the event whose reaction fired it, if one did.
    pub(crate) fn relay(&self, body: &[u8], cause: Option<u32>) {
        let (frame, running) = (event::frame(body), self.shared.running());
        let dropped = self.readers.send(|talk| match talk.duty {
            Duty::EventReader(series) => Some([event::frame_for_reader(&frame, series)]),
            _ => None,
        });
        self.shared.metrics.dropped("event").inc_by(dropped);

        let config = running.config();
        let Some(tag) = Event::tag_of(body) else { return };
        self.shared.batches.offer(&self.shared, tag, body);
        for returner in
            config.plugins.event_returners.iter().filter(|_| config.plugins.returns_event(tag))
        {
            plugins::record(
                &self.shared,
                returner,
                Content::Events,
                frame.slice(frame.len() - body.len()..),
                None,
            );
        }
        if !self.reactor_map.may_react(&config.reactor, tag) {
            return;
        }
        let admission = self.reactor.borrow_mut().admit(
            tag,
            body.to_vec().into(),
            cause,
            config.reactor_worker_hwm.count(),
            Instant::now(),
        );
        match admission {
            Admission::Queued => {}
            Admission::LoopBegins => {
                log::error!(
                    "reactions are setting each other off in a loop, at {tag:.200}; it is slowed to one a second"
                );
                self.fire("saltern/reactor/loop", map! { "event" => tag });
            }
            Admission::Dropped => {
                if self.shared.metrics.count_overflow("reaction") {
                    log::error!(
                        "too many events wait for their reactions; {tag:.200} and others get none"
                    );
                }
            }
        }
    }

    pub(crate) fn fire(&self, tag: &str, data: Map) {
        let running = self.shared.running();
        self.relay(
            &Event::new(tag, data).pack(
                running.config().saltern.salt_version,
                running.config().max_event_size.count(),
            ),
            None,
        );
    }

    async fn serve_writer(&self, connection: &Connection) {
        loop {
            let body = event::take_body(&mut connection.talk.borrow_mut().unread);
            match body {
                Ok(Some(body)) => self.relay(&body, None),
                Ok(None) if connection.read(64 << 10).await.unwrap_or(false) => {}
                Ok(None) => return,
                Err(error) => return log::warn!("dropped an event writer that sent {error}"),
            }
        }
    }
}

async fn serve_reader(connection: &Connection) {
    let complain = async {
        connection.overflow().await;
        log::warn!(
            "an event reader is {} MiB behind, and misses events until it catches up",
            connection.duty().backlog() >> 20
        );
        std::future::pending().await
    };
    let until_closed = async {
        while connection.read(0).await.unwrap_or(false) {
            connection.talk.borrow_mut().unread.clear();
        }
    };
    tokio::select! {
        _ = connection.keep_writing() => {}
        () = until_closed => {}
        () = complain => {}
    }
}

/// Users other than root read their results from the bus, through the master's group.
fn reader_mode(config: &Config) -> u32 {
    let has_users = !config.publisher_acl.is_empty() || config.plugins.has("external_auth");
    if has_users { 0o660 } else { PRIVATE_FILE }
}

pub(crate) fn update_mode(config: &Config) -> disk::Result<()> {
    premises::set_mode(&config.sock_dir.join(READERS), reader_mode(config))
}

pub(crate) fn remove_sockets(sock_dir: &Path) {
    for name in [READERS, WRITERS].into_iter().chain(PRESENCE) {
        let _ = disk::remove(&sock_dir.join(name));
    }
}
