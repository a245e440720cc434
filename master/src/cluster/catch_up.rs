//! Takes in the other masters' events and files: as they are sent, and after a gap by asking.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::time::{Duration, Instant, SystemTime};
use std::{io, thread};

use anyhow::Result;
use jiff::Timestamp;
use saltern_cluster::links::{Delivery, Incoming, Lane};
use saltern_common::event::Event;

use tokio::sync::mpsc;
use tokio::task::spawn_local;
use tokio::time::timeout;

use super::Cluster;
use super::join::MEMBERSHIP;
use crate::events::Origin;
use crate::format::v1::cluster::Membership;
use crate::format::v1::cluster::messages::{Batch, CacheFile, Listed, Request};
use crate::peers::Responder;
use crate::peers::cache_files::{CacheFiles, DATA_PARTS, PARTS};
use crate::shared::CommandError;
use crate::state::Store;
use crate::sys::disk_threads::DiskThreads;
use crate::sys::throttle::Outage;

/// A master asks for what is this much older than its gap, which covers backlogs and clocks.
const MARGIN: Duration = Duration::from_secs(180);
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
const RETRY_DELAY: Duration = Duration::from_secs(2);
const LOOK_INTERVAL: Duration = Duration::from_millis(250);
const ANSWER_DEADLINE: Duration = Duration::from_secs(300);
const FILES_AT_ONCE: usize = 1000;
const BYTES_AT_ONCE: usize = 4 << 20;
const MAX_STORED_BATCHES: usize = 16;

pub(super) struct CatchUp {
    /// When this master last had all that each other master had stored.
    in_step: RefCell<BTreeMap<String, Timestamp>>,
    /// The stream of each master that has been accounted for.
    streams: RefCell<BTreeMap<String, u64>>,
    gaps: RefCell<BTreeMap<String, Gap>>,
    /// Answers have a thread of their own, so two masters that ask each other never wait in turn.
    asking: DiskThreads,
    answering: Rc<DiskThreads>,
}

/// What is still to be fetched from one master.
#[derive(Clone, Copy, PartialEq)]
struct Gap {
    since: SystemTime,
    next_part: usize,
    not_before: Instant,
}

/// A batch whose files have been dealt with.
pub(super) struct Stored {
    batch: Batch,
    is_stored: bool,
    delivery: Delivery,
}

impl CatchUp {
    /// This reads a small file.
    pub(super) fn new(store: &Store) -> Self {
        let stored = store.record::<Membership>(MEMBERSHIP).peek();
        Self {
            in_step: stored.map(|stored| stored.in_step).unwrap_or_default().into(),
            streams: RefCell::default(),
            gaps: RefCell::default(),
            asking: DiskThreads::new(1),
            answering: Rc::new(DiskThreads::new(2)),
        }
    }

    /// Notes that `source` may have files that `writer` wrote since this master was in step with
    /// it.
    fn owe(&self, source: &str, writer: &str) {
        let in_step = self.in_step.borrow().get(writer).copied();
        let seconds = in_step.map_or(0, |time| (time - MARGIN).as_second());
        let since = SystemTime::UNIX_EPOCH + Duration::from_secs(seconds.try_into().unwrap_or(0));
        let mut gaps = self.gaps.borrow_mut();
        let before = gaps.get(source);
        let gap = Gap {
            since: before.map_or(since, |gap| gap.since.min(since)),
            next_part: 0,
            not_before: before.map_or_else(Instant::now, |gap| gap.not_before.max(Instant::now())),
        };
        gaps.insert(source.into(), gap);
    }
}

impl Cluster {
    /// Starts the thread that stores the files of each batch as it comes.
    pub(super) fn store_received(
        &self,
        mut inbox: mpsc::Receiver<Incoming>,
    ) -> io::Result<mpsc::Receiver<Stored>> {
        let (sender, stored) = mpsc::channel(MAX_STORED_BATCHES);
        let files = self.cache_files();
        thread::Builder::new().name("copies".into()).spawn(move || {
            let mut outage = Outage::default();
            while let Some(Incoming { body, delivery }) = inbox.blocking_recv() {
                let mut batch: Batch = rmp_serde::from_slice(&body).unwrap_or_default();
                drop(body);
                let has_files = !batch.files.is_empty();
                let result = store_all(&files, std::mem::take(&mut batch.files));
                let is_stored = result.is_ok();
                if has_files && let Some(error) = outage.begins(result) {
                    log::error!("cannot store the other masters' returns and data: {error}");
                }
                let _ = sender.blocking_send(Stored { batch, is_stored, delivery });
            }
        })?;
        Ok(stored)
    }

    pub(super) async fn fire_received(self: Rc<Self>, mut batches: mpsc::Receiver<Stored>) {
        while let Some(Stored { batch, is_stored, delivery }) = batches.recv().await {
            for body in &batch.events {
                let is_news = |tag| self.parts.seen_returns.borrow_mut().is_news(tag);
                if Event::tag_of(body).is_none_or(is_news) {
                    self.parts.bus.relay(body, Origin::OtherMaster);
                }
            }
            if batch.has_gap || !is_stored {
                self.catch_up.owe(delivery.sender(), delivery.sender());
            }
            delivery.acknowledge(is_stored);
        }
    }

    /// A master that has gone may have given a return to just one of the others.
    pub(super) fn catch_up_on_behalf_of(&self, gone: &str) {
        for name in self.peers.linked_names() {
            self.catch_up.owe(&name, gone);
        }
    }

    pub(super) fn has_minion_data(&self) -> bool {
        self.note_gaps();
        let streams = self.catch_up.streams.borrow();
        let gaps = self.catch_up.gaps.borrow();
        self.peers.linked_names().iter().all(|name| {
            streams.contains_key(name)
                && gaps.get(name).is_none_or(|gap| gap.next_part >= DATA_PARTS)
        })
    }

    /// Returns the linked masters from which something is still to be fetched.
    pub(super) fn catching_up(&self) -> Vec<String> {
        self.note_gaps();
        let gaps = self.catch_up.gaps.borrow();
        self.peers.linked_names().into_iter().filter(|name| gaps.contains_key(name)).collect()
    }

    fn note_gaps(&self) {
        let catch_up = &self.catch_up;
        for name in self.peers.linked_names() {
            let stream =
                self.peers.links.status(&name, Lane::Data).map_or(0, |link| link.stream_in);
            if stream == 0 {
                continue;
            }
            if catch_up.streams.borrow_mut().insert(name.clone(), stream) != Some(stream) {
                catch_up.owe(&name, &name);
            } else if !catch_up.gaps.borrow().contains_key(&name) {
                catch_up.in_step.borrow_mut().insert(name, Timestamp::now());
            }
        }
    }

    pub(super) async fn keep_caught_up(self: Rc<Self>) {
        let mut saved = (Instant::now(), BTreeMap::new());
        loop {
            self.note_gaps();
            let addresses = self.peers.links.addresses();
            if saved.0.elapsed() >= SAVE_INTERVAL || saved.1 != addresses {
                saved = (Instant::now(), addresses);
                self.save_membership().await;
            }
            let Some((name, gap)) = self.next_gap() else {
                let _ = timeout(LOOK_INTERVAL, self.peers.changed.notified()).await;
                continue;
            };
            let fetched = self.fetch_part(&name, gap).await;
            let mut gaps = self.catch_up.gaps.borrow_mut();
            let Some(now) = gaps.get_mut(&name) else { continue };
            if let Err(error) = fetched {
                // A master that goes away, or is upgraded, is no fault of the catching up.
                let is_away = matches!(error.downcast_ref(), Some(CommandError::TimedOut(_)));
                let level = if is_away { log::Level::Info } else { log::Level::Warn };
                log::log!(level, "cannot catch up with {name}, and will try again: {error:#}");
                now.not_before = Instant::now() + RETRY_DELAY;
            } else if *now == gap {
                now.next_part += 1;
                gaps.retain(|_, gap| gap.next_part < PARTS);
            }
        }
    }

    fn next_gap(&self) -> Option<(String, Gap)> {
        let gaps = self.catch_up.gaps.borrow();
        let linked = self.peers.linked.borrow();
        let now = Instant::now();
        let due =
            gaps.iter().filter(|(name, gap)| linked.contains_key(*name) && gap.not_before <= now);
        due.min_by_key(|(_, gap)| gap.next_part).map(|(name, gap)| (name.clone(), *gap))
    }

    async fn fetch_part(&self, name: &str, gap: Gap) -> Result<()> {
        let request = Request::List { part: gap.next_part, since: gap.since };
        let listed: Vec<Listed> = self.peers.ask(name, &request, ANSWER_DEADLINE).await?;
        if listed.is_empty() {
            return Ok(());
        }
        let files = self.cache_files();

        let choose = move || wanted(&files, listed);
        let wanted = self.catch_up.asking.reserve().await?.run(choose).await?;
        let mut rest = &wanted[..];
        while !rest.is_empty() {
            let request = Request::Fetch(rest.iter().take(FILES_AT_ONCE).cloned().collect());
            let fetched: Vec<Option<CacheFile>> =
                self.peers.ask(name, &request, ANSWER_DEADLINE).await?;
            rest = rest.get(fetched.len().max(1)..).unwrap_or_default();
            let files = self.cache_files();
            let store = move || store_all(&files, fetched.into_iter().flatten());
            self.catch_up.asking.reserve().await?.run(store).await??;
        }
        Ok(())
    }

    /// A master that was away first deletes the data of the minions that were deleted meanwhile.
    pub(super) async fn answer_listing(
        self: Rc<Self>,
        part: usize,
        since: SystemTime,
        responder: Responder,
    ) {
        let is_tidy = || self.keys.is_in_step() || self.followed.borrow().has_failed;
        self.peers.wait_until(ANSWER_DEADLINE / 2, is_tidy).await;
        let files = self.cache_files();
        self.answer(move || responder.reply(files.list(part, since).map_err(CommandError::failed)));
    }

    pub(super) fn answer_fetch(&self, paths: Vec<String>, responder: Responder) {
        let files = self.cache_files();
        self.answer(move || {
            responder.reply(read_some(&files, &paths).map_err(CommandError::failed));
        });
    }

    fn answer(&self, work: impl FnOnce() + Send + 'static) {
        let threads = Rc::clone(&self.catch_up.answering);
        spawn_local(async move { threads.reserve().await?.run(work).await });
    }

    pub(super) async fn save_membership(&self) {
        let membership = Membership {
            name: self.peers.name.clone(),
            slot: self.peers.slot,
            has_run_alone: false,
            addresses: self.peers.links.addresses(),
            in_step: self.catch_up.in_step.borrow().clone(),
        };
        let record = self.parts.store.record(MEMBERSHIP);
        let save = async {
            let save = move || record.put_if(record.revision(), &membership);
            anyhow::Ok(self.catch_up.asking.reserve().await?.run(save).await??)
        };
        if let Err(error) = save.await {
            log::warn!("cannot store how far this master has caught up: {error:#}");
        }
    }

    fn cache_files(&self) -> CacheFiles {
        CacheFiles::new(self.parts.live.running().config())
    }
}

fn store_all(
    files: &CacheFiles,
    copies: impl IntoIterator<Item = CacheFile>,
) -> saltern_store::Result<()> {
    for copy in copies {
        files.store(&copy)?;
    }
    Ok(())
}

fn wanted(files: &CacheFiles, listed: Vec<Listed>) -> Vec<String> {
    listed.into_iter().filter(|file| files.lacks(file)).map(|file| file.path).collect()
}

fn read_some(
    files: &CacheFiles,
    paths: &[String],
) -> saltern_store::Result<Vec<Option<CacheFile>>> {
    let mut read = Vec::new();
    let mut bytes = 0;
    for path in paths {
        let file = files.read(Path::new(path))?;
        bytes += file.as_ref().map_or(0, |file| file.content.len());
        read.push(file);
        if bytes >= BYTES_AT_ONCE {
            break;
        }
    }
    Ok(read)
}
