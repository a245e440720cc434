//! The event bus: two Unix sockets, and every event copied from the one to all readers of the other.

use std::cell::RefCell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use bytes::BytesMut;
use saltern_common::event::{self, Event};
use saltern_common::{Map, Series, map};
use saltern_config::Config;
use saltern_store::disk::{self, Draft, PRIVATE_FILE};
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;
use tokio::task::spawn_local;

use crate::fanout::Fanout;
use crate::plugins::{self, Content};
use crate::reactor::{Admission, Reactor};
use crate::shared::Shared;
use crate::{net, premises};

pub(crate) const READERS: &str = "master_event_pub.ipc";
pub(crate) const WRITERS: &str = "master_event_pull.ipc";
/// Stock `salt` and `salt-api` take the presence of these files to mean that a master runs.
const PRESENCE: [&str; 2] = ["publish_pull.ipc", "workers.ipc"];
const QUEUE_BYTES: usize = 128 << 20;

#[derive(Clone)]
pub(crate) struct Bus {
    shared: Arc<Shared>,
    /// A reader keeps the framing that it began with.
    readers: Rc<Fanout<Series>>,
    pub(crate) reactor: Rc<RefCell<Reactor>>,
}

impl Bus {
    pub(crate) fn open(shared: &Arc<Shared>) -> Result<Self> {
        let bus = Self {
            shared: Arc::clone(shared),
            readers: Fanout::new(QUEUE_BYTES),
            reactor: Rc::default(),
        };
        let running = shared.running();
        let dir = &running.config().sock_dir;
        let (for_readers, for_writers) = (bus.clone(), bus.clone());
        let readers = premises::listen(&dir.join(READERS), reader_mode(running.config()))?;
        spawn_local(net::accept_local(readers, move |stream| {
            for_readers.clone().serve_reader(stream)
        }));
        let writers = premises::listen(&dir.join(WRITERS), PRIVATE_FILE)?;
        spawn_local(net::accept_local(writers, move |stream| {
            for_writers.clone().serve_writer(stream)
        }));
        for name in PRESENCE {
            Draft::new(&dir.join(name), b"", PRIVATE_FILE)?.replace()?;
        }
        Ok(bus)
    }

    /// `body` is a packed event. `cause` is the depth of the event whose reaction fired it, if one did.
    pub(crate) fn relay(&self, body: &[u8], cause: Option<u32>) {
        let (frame, running) = (event::frame(body), self.shared.running());
        let dropped = self.readers.send(|series| Some([event::frame_for_reader(&frame, *series)]));
        self.shared.metrics.dropped("event").inc_by(dropped);

        let config = running.config();
        let Some(tag) = Event::tag_of(body) else { return };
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
        if config.reactor.files_for(tag).next().is_none() {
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
            Admission::Dropped
                if self.shared.metrics.dropped("reaction").inc().is_multiple_of(1000) =>
            {
                log::error!(
                    "too many events wait for their reactions; {tag:.200} and others get none"
                );
            }
            Admission::Dropped => {}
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

    pub(crate) fn reader_count(&self) -> usize {
        self.readers.len()
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.readers.is_flushed()
    }

    async fn serve_reader(self, mut stream: UnixStream) {
        let outbox = self.readers.join(self.shared.running().config().saltern.salt_version);
        let (mut from_reader, to_reader) = stream.split();
        let complain = async {
            outbox.overflow().await;
            log::warn!(
                "an event reader is {} MiB behind, and misses events until it catches up",
                QUEUE_BYTES >> 20
            );
            std::future::pending().await
        };
        let mut nowhere = tokio::io::sink();
        tokio::select! {
            _ = outbox.write_to(to_reader) => {}
            _ = tokio::io::copy(&mut from_reader, &mut nowhere) => {}
            () = complain => {}
        }
    }

    async fn serve_writer(self, mut stream: UnixStream) {
        let mut buffer = BytesMut::new();
        loop {
            match event::take_body(&mut buffer) {
                Ok(Some(body)) => self.relay(&body, None),
                Ok(None) => {
                    buffer.reserve(16 << 10);
                    let Ok(1..) = stream.read_buf(&mut buffer).await else { return };
                }
                Err(error) => return log::warn!("dropped an event writer that sent {error}"),
            }
        }
    }
}

/// Users of `publisher_acl` need to read the bus, through the master's group.
pub(crate) fn reader_mode(config: &Config) -> u32 {
    if config.publisher_acl.is_empty() { PRIVATE_FILE } else { 0o660 }
}

pub(crate) fn remove_sockets(sock_dir: &Path) {
    for name in [READERS, WRITERS].into_iter().chain(PRESENCE) {
        let _ = disk::remove(&sock_dir.join(name));
    }
}
