//! Decides which events go to a worker for their reactions, and when.

mod edits;
mod map_file;
mod queue;
mod runner;

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Instant;

use bytes::Bytes;
use saltern_common::map;

use edits::Edits;
use map_file::MapFile;
pub(crate) use queue::Reaction;
use queue::{Admission, ReactionQueue};
pub(super) use runner::take_key;

use super::{Bus, BusEvent, Origin, Subscriber};
use crate::format::v1::ReactorEdits;
use crate::metrics::Metrics;
use crate::shared::{LiveConfig, Running};

pub(crate) struct Reactor {
    live: LiveConfig,
    metrics: Metrics,
    map_file: MapFile,
    edits: RefCell<Edits>,
    queue: RefCell<ReactionQueue>,
}

impl Reactor {
    pub(crate) fn new(live: LiveConfig, metrics: Metrics) -> Rc<Self> {
        Rc::new(Self {
            live,
            metrics,
            map_file: MapFile::default(),
            edits: RefCell::default(),
            queue: RefCell::default(),
        })
    }

    /// Keeps reading the file that the setting `reactor` may name. This never returns.
    pub(crate) async fn follow_map_file(self: Rc<Self>) {
        self.map_file.follow(&self.live).await;
    }

    /// Takes the next reaction that may go to a worker. [`finished`](Self::finished) must follow.
    pub(crate) fn next(&self, now: Instant) -> Option<Reaction> {
        self.queue.borrow_mut().next(now)
    }

    /// Notes that the reaction to an event of `depth` has started a job or a runner.
    pub(crate) fn started(&self, jid: &[u8], depth: u32) {
        self.queue.borrow_mut().started(jid, depth);
    }

    /// Frees the room of a reaction whose event has this many bytes.
    pub(crate) fn finished(&self, bytes: usize) {
        self.queue.borrow_mut().finished(bytes);
    }

    /// The tag of the latest event of a loop, if there has been a loop lately.
    pub(crate) fn looping_tag(&self, now: Instant) -> Option<String> {
        self.queue.borrow().looping_tag(now).map(Into::into)
    }

    /// Whether `reactor.set_leader False` has turned the reactions off.
    pub(crate) fn is_paused(&self) -> bool {
        self.edits.borrow().is_paused
    }

    pub(crate) fn waiting(&self) -> Vec<Reaction> {
        self.queue.borrow().waiting()
    }

    /// Returns the rules as msgpack, if the `reactor` runner has changed them.
    pub(crate) fn edited_rules(&self) -> Option<Bytes> {
        let running = self.live.running();
        let mut edits = self.edits.borrow_mut();
        edits.rules(running.loaded.resolved.field("reactor")).map(|rules| rules.packed.clone())
    }

    fn may_react(&self, running: &Running, tag: &str) -> bool {
        let mut edits = self.edits.borrow_mut();
        if edits.is_paused {
            return false;
        }
        let edited = edits.rules(running.loaded.resolved.field("reactor")).map(|rules| &rules.map);
        self.map_file.may_react(edited.unwrap_or(&running.config().reactor), tag)
    }

    pub(crate) fn pack_edits(&self) -> Option<ReactorEdits> {
        self.edits.borrow().pack()
    }

    pub(crate) fn unpack_edits(&self, edits: Option<ReactorEdits>) {
        self.edits.replace(edits.map(Edits::unpack).unwrap_or_default());
    }

    /// Takes back a reaction from before an upgrade, which has passed the limits once already.
    pub(crate) fn readmit(&self, reaction: Reaction) {
        self.queue.borrow_mut().push(reaction);
    }
}

impl Subscriber for Reactor {
    fn receive(&self, event: &BusEvent<'_>, bus: &Bus) {
        let Some(tag) = event.tag else { return };
        let running = self.live.running();
        let config = running.config();
        if let Some((_, order)) = tag.split_once(runner::TAG) {
            if event.origin == Origin::Socket {
                self.answer_runner(&running, order, event, bus);
            }
            return;
        }
        if !self.may_react(&running, tag) {
            return;
        }
        let cause = match event.origin {
            Origin::Reaction { depth } => Some(depth),
            Origin::Master | Origin::Request | Origin::Socket => None,
            Origin::OtherMaster => return,
        };
        let limit = config.reactor_worker_hwm.count();
        let admission =
            self.queue.borrow_mut().admit(tag, event.body.clone(), cause, limit, Instant::now());
        match admission {
            Admission::Queued => {}
            Admission::LoopBegins => {
                log::error!(
                    "reactions are setting each other off in a loop, at {tag:.200}; \
                    it is slowed to one a second"
                );
                bus.fire("saltern/reactor/loop", map! { "event" => tag });
            }
            Admission::Dropped => {
                if self.metrics.count_overflow("reaction") {
                    log::error!(
                        "too many events wait for their reactions; {tag:.200} and others get none"
                    );
                }
            }
        }
    }
}
