//! The hub's channels. Each part sends its own type of message, and so need not know the hub.

use std::future::poll_fn;
use std::task::{Context, Poll};

use tokio::sync::mpsc::{self, Receiver, Sender};

use super::handle::{HubCommand, HubHandle};
use super::spool::Written;
use crate::keys::KeyUpdate;
use crate::net::RawRequest;
use crate::python;
use crate::shared::{EventSender, NewEvent};
use crate::workers::{WorkerClient, WorkerEvent};

/// A sender waits while its channel holds this many messages.
const CAPACITY: usize = 1024;
/// The hub takes at most this many from each channel in one turn, so that none starves another.
const PER_TURN: usize = 64;

pub(super) enum Input {
    Worker(WorkerEvent),
    Python(python::AskOutcome),
    Keys(KeyUpdate),
    Spool(Written),
    Event(NewEvent),
    Command(HubCommand),
    /// A request of the master's own, which a worker trusts without a key.
    TrustedRequest(RawRequest),
    Request(RawRequest),
}

pub(crate) struct Inbox {
    pub(super) workers: Receiver<WorkerEvent>,
    python: Receiver<python::AskOutcome>,
    keys: Receiver<KeyUpdate>,
    spool: Receiver<Written>,
    /// The hub starts the spool itself, with this.
    pub(super) spool_sender: Sender<Written>,
    events: Receiver<NewEvent>,
    commands: Receiver<HubCommand>,
    trusted_requests: Receiver<RawRequest>,
    requests: Receiver<RawRequest>,
}

/// The other ends of the [`Inbox`], to be dealt out to the parts.
pub(crate) struct Senders {
    pub(crate) worker_events: Sender<WorkerEvent>,
    pub(crate) python: Sender<python::AskOutcome>,
    pub(crate) keys: Sender<KeyUpdate>,
    pub(crate) events: EventSender,
    pub(crate) hub: HubHandle,
    pub(crate) workers: WorkerClient,
    pub(crate) requests: Sender<RawRequest>,
}

pub(crate) fn channels() -> (Senders, Inbox) {
    let workers = mpsc::channel(CAPACITY);
    let python = mpsc::channel(CAPACITY);
    let keys = mpsc::channel(CAPACITY);
    let spool = mpsc::channel(CAPACITY);
    let events = mpsc::channel(CAPACITY);
    let commands = mpsc::channel(CAPACITY);
    let trusted_requests = mpsc::channel(CAPACITY);
    let requests = mpsc::channel(CAPACITY);
    let senders = Senders {
        worker_events: workers.0,
        python: python.0,
        keys: keys.0,
        events: EventSender::new(events.0),
        hub: HubHandle(commands.0),
        workers: WorkerClient::new(trusted_requests.0),
        requests: requests.0,
    };
    let inbox = Inbox {
        workers: workers.1,
        python: python.1,
        keys: keys.1,
        spool: spool.1,
        spool_sender: spool.0,
        events: events.1,
        commands: commands.1,
        trusted_requests: trusted_requests.1,
        requests: requests.1,
    };
    (senders, inbox)
}

impl Inbox {
    /// Waits until there is something to add to `inputs`. Cancelling this loses nothing.
    ///
    /// Each channel keeps its order. There is none between channels, so a sender that needs one
    /// waits for a reply.
    pub(super) async fn receive(&mut self, inputs: &mut Vec<Input>) {
        poll_fn(|context| {
            poll(&mut self.workers, context, inputs, Input::Worker);
            poll(&mut self.python, context, inputs, Input::Python);
            poll(&mut self.keys, context, inputs, Input::Keys);
            poll(&mut self.spool, context, inputs, Input::Spool);
            poll(&mut self.events, context, inputs, Input::Event);
            poll(&mut self.commands, context, inputs, Input::Command);
            poll(&mut self.trusted_requests, context, inputs, Input::TrustedRequest);
            poll(&mut self.requests, context, inputs, Input::Request);
            if inputs.is_empty() { Poll::Pending } else { Poll::Ready(()) }
        })
        .await;
    }

    pub(super) fn try_receive(&mut self) -> Option<Input> {
        (self.workers.try_recv().map(Input::Worker))
            .or_else(|_| self.python.try_recv().map(Input::Python))
            .or_else(|_| self.keys.try_recv().map(Input::Keys))
            .or_else(|_| self.spool.try_recv().map(Input::Spool))
            .or_else(|_| self.events.try_recv().map(Input::Event))
            .or_else(|_| self.commands.try_recv().map(Input::Command))
            .or_else(|_| self.trusted_requests.try_recv().map(Input::TrustedRequest))
            .or_else(|_| self.requests.try_recv().map(Input::Request))
            .ok()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.workers.is_empty()
            && self.python.is_empty()
            && self.keys.is_empty()
            && self.spool.is_empty()
            && self.events.is_empty()
            && self.commands.is_empty()
            && self.trusted_requests.is_empty()
            && self.requests.is_empty()
    }
}

fn poll<T>(
    channel: &mut Receiver<T>,
    context: &mut Context<'_>,
    inputs: &mut Vec<Input>,
    wrap: fn(T) -> Input,
) {
    // This spends one unit of tokio's budget for the whole lot. Taking messages one by one could
    // use the budget up, and so leave the later channels unread.
    let mut messages = Vec::new();
    let _ = channel.poll_recv_many(context, &mut messages, PER_TURN);
    inputs.extend(messages.into_iter().map(wrap));
}
