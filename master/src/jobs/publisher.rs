//! The one writer of jobs. Minions drop a job whose serial does not rise, so jobs are written in
//! the order in which they were numbered.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, VecDeque};
use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use anyhow::Result;
use bytes::Bytes;
use saltern_common::crypto::{PrivateKey, SealingKey};
use saltern_common::ipc::Keys;
use saltern_common::topic;
use saltern_common::zmtp;
use tokio::sync::Notify;

use super::rekeying::Outgoing;
use super::signer::{Sealing, Signer};
use crate::keys::Serials;
use crate::metrics::Metrics;
use crate::net::{ConnectionId, Fanout};
use crate::shared::LiveConfig;
use crate::sys::turns::{SLICE, take_last};

const MAX_JOBS: usize = 10_000;
const MAX_BYTES: usize = 128 << 20;
/// The master's own jobs wait while this many are ahead, so that they never delay an operator's.
const SHORT_BACKLOG: usize = 16;

pub(crate) struct Publisher {
    live: LiveConfig,
    metrics: Metrics,
    pub(super) serials: Serials,
    signer: Signer,
    publish_key: RefCell<SealingKey>,
    pub(super) publish_port: Rc<Fanout>,
    /// The jobs that have their serial, and are not yet with all their connections.
    backlog: RefCell<VecDeque<Numbered>>,
    backlog_bytes: Cell<usize>,
    sealed: Arc<Notify>,
    shortened: Notify,
}

struct Numbered {
    sealing: Arc<Sealing>,
    topics: Option<BTreeSet<Vec<u8>>>,
    /// The connections that have yet to be given the job.
    connections: Vec<ConnectionId>,
    size: usize,
}

impl Publisher {
    pub(crate) fn new(
        live: LiveConfig,
        metrics: Metrics,
        keys: &Keys,
        serials: Serials,
        publish_port: Rc<Fanout>,
    ) -> Result<Self> {
        let master_key = PrivateKey::parse(keys.master_pem.expose().as_bytes(), None)?;
        let sealed = Arc::<Notify>::default();
        Ok(Self {
            live,
            metrics,
            serials,
            signer: Signer::start(master_key, Arc::clone(&sealed))?,
            publish_key: SealingKey::parse(keys.publish_key.expose())?.into(),
            publish_port,
            backlog: RefCell::default(),
            backlog_bytes: Cell::new(0),
            sealed,
            shortened: Notify::new(),
        })
    }

    pub(super) fn rotate(&self, keys: &Keys) -> Result<()> {
        self.publish_key.replace(SealingKey::parse(keys.publish_key.expose())?);
        Ok(())
    }

    /// Gives the job the next serial. It is written as soon as it is sealed.
    pub(super) fn submit(&self, outgoing: Outgoing) {
        if outgoing.connections.is_empty() {
            return;
        }
        let size = outgoing.size();
        let Outgoing { job, topics, connections } = outgoing;
        let running = self.live.running();
        let config = running.config();
        let sealing = Arc::new(Sealing {
            job,
            serial: self.serials.next(),
            publish_key: self.publish_key.borrow().clone(),
            algorithm: config.sign_pub_messages.then_some(config.publish_signing_algorithm),
            frame: OnceLock::new(),
        });
        self.signer.submit(Arc::clone(&sealing));
        let topics = topics.map(|topics| topics.into_iter().map(String::into_bytes).collect());
        self.backlog.borrow_mut().push_back(Numbered { sealing, topics, connections, size });
        self.backlog_bytes.update(|bytes| bytes + size);
    }

    pub(super) fn has_room(&self) -> bool {
        self.backlog.borrow().len() < MAX_JOBS && self.backlog_bytes.get() < MAX_BYTES
    }

    pub(super) fn is_backlog_short(&self) -> bool {
        self.backlog.borrow().len() < SHORT_BACKLOG
    }

    pub(super) async fn until_backlog_is_short(&self) {
        while !self.is_backlog_short() {
            self.shortened.notified().await;
        }
    }

    pub(super) fn is_flushed(&self) -> bool {
        self.backlog.borrow().is_empty() && self.publish_port.is_flushed()
    }

    /// Whether these connections have been written every job up to this serial.
    pub(super) fn has_written(&self, serial: u64, connections: &[ConnectionId]) -> bool {
        self.backlog.borrow().front().is_none_or(|next| next.sealing.serial > serial)
            && self.publish_port.has_flushed(connections)
    }

    /// Writes the jobs as they are sealed. This never returns.
    pub(super) async fn run(&self) {
        loop {
            self.sealed.notified().await;
            while self.write_slice() {
                tokio::task::yield_now().await;
            }
        }
    }

    /// Puts the whole backlog in the connections' outboxes, where an upgrade can carry it.
    pub(super) fn write_all_now(&self) {
        for numbered in self.backlog.borrow().iter() {
            self.signer.seal_now(&numbered.sealing);
        }
        while self.write_slice() {}
    }

    /// Gives sealed jobs to a slice of connections, and returns whether there may be more to give.
    fn write_slice(&self) -> bool {
        let mut backlog = self.backlog.borrow_mut();
        let mut room = SLICE;
        while let Some(first) = backlog.front_mut()
            && let Some(frame) = first.sealing.frame.get()
        {
            let connections = take_last(&mut first.connections, room);
            room -= connections.len();
            match frame {
                Ok(frame) => self.write(frame, first.topics.as_ref(), &connections),
                Err(error) => {
                    log::error!("cannot publish a job: {error:#}");
                    first.connections.clear();
                }
            }
            if !first.connections.is_empty() {
                return true;
            }
            self.backlog_bytes.update(|bytes| bytes - first.size);
            backlog.pop_front();
            if backlog.len() < SHORT_BACKLOG {
                self.shortened.notify_waiters();
            }
        }
        false
    }

    fn write(&self, frame: &Bytes, topics: Option<&BTreeSet<Vec<u8>>>, to: &[ConnectionId]) {
        let overflowed = match topics {
            None => self.publish_port.send_to(to, |_| Some([frame.clone()])),
            Some(topics) => self.publish_port.send_to(to, |subscriber| {
                let topic = first_wanted(&subscriber.topics, topics)?;
                Some([zmtp::leading_frame(topic), frame.clone()])
            }),
        };
        self.metrics.dropped("job").inc_by(overflowed);
    }
}

/// Returns the first of a job's `topics` that a subscriber wants. One that subscribes to all still
/// drops what is under another's topic, so it is sent the job as a broadcast.
fn first_wanted<'a>(wanted: &[Bytes], topics: &'a BTreeSet<Vec<u8>>) -> Option<&'a [u8]> {
    wanted.iter().find_map(|wanted| match &wanted[..] {
        [] => Some(topic::BROADCAST.as_bytes()),
        wanted => topics.get(wanted).map(Vec::as_slice),
    })
}
