//! A connection to the request port.
//!
//! It has one request in the master at a time, so TCP slows a sender that outruns the workers.

use std::future::{pending, poll_fn};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::zmtp::{self, Incoming};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::connection::OpenRequest;
use super::reader::{Fault, Reader, TRANSFER_DEADLINE};
use super::{Connection, Network};

pub(crate) struct RawRequest {
    pub(crate) payload: Bytes,
    pub(crate) requester: Requester,
}

/// The way back to whoever sent a request.
pub(crate) struct Requester {
    /// Dropping this leaves the request unanswered.
    pub(crate) reply: oneshot::Sender<Bytes>,
    /// This is set when the peer hangs up.
    pub(crate) has_left: Arc<AtomicBool>,
    /// The time in the request's jid, if the request was given one before an upgrade.
    pub(crate) stamp: Option<Timestamp>,
}

impl Requester {
    pub(crate) fn new(reply: oneshot::Sender<Bytes>) -> Self {
        Self { reply, has_left: Arc::default(), stamp: None }
    }

    /// The requester of a request whose reply nobody reads.
    pub(crate) fn nobody() -> Self {
        Self::new(oneshot::channel().0)
    }
}

/// `request` is set if the connection came with an open request from before an upgrade.
pub(super) async fn serve(
    network: &Network,
    connection: &Connection,
    mut request: Option<RawRequest>,
) -> Result<(), Fault> {
    let mut reader = Reader::open(connection, &network.budget).await?;
    let mut stopping = pin!(network.stop.cancelled());
    let mut is_last = false;
    loop {
        if let Some(request) = request.take() {
            submit(network, connection, request).await;
        }
        let flushed = timeout(TRANSFER_DEADLINE, connection.flush()).await;
        flushed.map_err(|_| Fault::Slow("to read its reply"))??;
        if is_last {
            return Ok(());
        }

        let incoming = tokio::select! {
            biased;
            () = &mut stopping => None,
            incoming = reader.next() => Some(incoming),
        };
        // When the master is stopping, a request that has begun to arrive is still answered.
        is_last = incoming.is_none();
        let incoming = match incoming {
            Some(incoming) => incoming?,
            None if reader.has_more() => reader.next().await?,
            None => None,
        };
        match incoming {
            None => return Ok(()),
            Some(Incoming::Ping(context)) => {
                connection.push(&[zmtp::pong(&context)]);
            }
            Some(Incoming::Message(frames)) => request = Some(open(connection, frames, None)),
            Some(_) => {}
        }
    }
}

/// Makes `frames` the open request of the connection.
pub(super) fn open(
    connection: &Connection,
    frames: Vec<Bytes>,
    stamp: Option<Timestamp>,
) -> RawRequest {
    let payload = frames.last().cloned().unwrap_or_default();
    let (sender, reply) = oneshot::channel();
    let requester = Requester { stamp, ..Requester::new(sender) };
    let has_left = Arc::clone(&requester.has_left);
    connection.open_request.replace(Some(OpenRequest { frames, has_left, reply }));
    RawRequest { payload, requester }
}

/// Waits for the reply even if the peer has gone, because its request still takes memory.
async fn submit(network: &Network, connection: &Connection, request: RawRequest) {
    let has_left = Arc::clone(&request.requester.has_left);
    let _ = network.outlets.requests.send(request).await;
    let replied = poll_fn(|context| match &mut *connection.open_request.borrow_mut() {
        Some(open) => Pin::new(&mut open.reply).poll(context).map(Result::ok),
        None => Poll::Ready(None),
    });
    let watch_for_hang_up = async {
        connection.hung_up().await;
        has_left.store(true, Ordering::Relaxed);
        pending::<()>().await;
    };
    tokio::select! {
        biased;
        reply = replied => connection.answer(reply),
        () = watch_for_hang_up => {}
    }
}
