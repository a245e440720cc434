//! A connection to the request port.
//!
//! It has one request in the master at a time, so TCP slows a sender that outruns the workers.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::ipc::SMALL_MESSAGE;
use saltern_common::zmtp::{self, Incoming};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};

use super::connection::OpenRequest;
use super::reader::{Fault, Reader, TRANSFER_DEADLINE};
use super::{Connection, Custody, Network};

/// A reply holds memory that others wait for, so its reader must take some of it this often.
const MAX_STALL: Duration = Duration::from_secs(20);

/// What the hub does with an open request.
enum News {
    /// It is answered, or left unanswered.
    Ended(Option<Bytes>),
    Taken(Custody),
}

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
    custody: Option<mpsc::Sender<Custody>>,
}

impl Requester {
    pub(crate) fn new(reply: oneshot::Sender<Bytes>) -> Self {
        Self { reply, has_left: Arc::default(), stamp: None, custody: None }
    }

    pub(crate) fn has_left(&self) -> bool {
        self.has_left.load(Ordering::Relaxed)
    }

    pub(crate) fn tell(&self, custody: Custody) {
        if let Some(connection) = &self.custody {
            let _ = connection.try_send(custody);
        }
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
            submit(network, connection, &mut reader, request).await;
            reader.release();
        }
        write_reply(connection).await?;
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
    mut frames: Vec<Bytes>,
    stamp: Option<Timestamp>,
) -> RawRequest {
    let payload = frames.pop().unwrap_or_default();
    let (sender, reply) = oneshot::channel();
    let (teller, custody) = (payload.len() > SMALL_MESSAGE).then(|| mpsc::channel(2)).unzip();
    let requester = Requester { stamp, custody: teller, ..Requester::new(sender) };
    connection.open_request.replace(Some(OpenRequest {
        envelope: frames,
        payload: Some(payload.clone()),
        has_left: Arc::clone(&requester.has_left),
        reply,
        custody,
    }));
    RawRequest { payload, requester }
}

/// Waits for the reply even if the peer has gone, for as long as its request takes memory.
async fn submit(
    network: &Network,
    connection: &Connection,
    reader: &mut Reader<'_>,
    request: RawRequest,
) {
    let has_left = Arc::clone(&request.requester.has_left);
    let _ = network.outlets.requests.send(request).await;
    let mut is_spooled = false;
    while !(is_spooled && has_left.load(Ordering::Relaxed)) {
        tokio::select! {
            biased;
            news = poll_fn(|context| poll_news(connection, context)) => match news {
                News::Ended(reply) => return connection.answer(reply),
                News::Taken(custody) => {
                    is_spooled = custody == Custody::Disk;
                    reader.release();
                }
            },
            () = connection.hung_up(), if !has_left.load(Ordering::Relaxed) => {
                has_left.store(true, Ordering::Relaxed);
            }
        }
    }
    connection.answer(None);
}

fn poll_news(connection: &Connection, context: &mut Context<'_>) -> Poll<News> {
    let Some(open) = &mut *connection.open_request.borrow_mut() else {
        return Poll::Ready(News::Ended(None));
    };
    if let Poll::Ready(reply) = Pin::new(&mut open.reply).poll(context) {
        return Poll::Ready(News::Ended(reply.ok()));
    }
    let told = open.custody.as_mut().map(|custody| custody.poll_recv(context));
    let Some(Poll::Ready(Some(custody))) = told else { return Poll::Pending };
    if custody == Custody::Disk {
        open.payload = None;
        // The envelope shares its buffer with the payload.
        for frame in &mut open.envelope {
            *frame = Bytes::copy_from_slice(frame);
        }
    }
    Poll::Ready(News::Taken(custody))
}

async fn write_reply(connection: &Connection) -> Result<(), Fault> {
    let deadline = Instant::now() + TRANSFER_DEADLINE;
    while !connection.is_flushed() {
        let written =
            timeout_at(deadline.min(Instant::now() + MAX_STALL), connection.write()).await;
        written.map_err(|_| Fault::Slow("to read its reply"))??;
    }
    Ok(())
}
