//! A connection to the request port. It has one request at a time in the master, so a sender that
//! outruns the workers is slowed by TCP.

use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::Poll;

use bytes::Bytes;
use jiff::Timestamp;
use saltern_common::zmtp::{self, Incoming};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::connection::OpenRequest;
use super::link::{Fault, Link, TRANSFER};
use super::{Connection, Network};
use crate::hub::{Input, Requester};

/// `carried` is from [`open`], if the connection came with a request from before an upgrade.
pub(super) async fn serve(
    network: &Network,
    connection: &Connection,
    carried: Option<Input>,
) -> Result<(), Fault> {
    let (mut link, mut request, mut is_last) =
        (Link::open(connection, &network.budget).await?, carried, false);
    loop {
        if let Some(request) = request.take() {
            submit(network, connection, request).await;
        }
        timeout(TRANSFER, connection.flush())
            .await
            .map_err(|_| Fault::Slow("to read its reply"))??;
        if is_last {
            return Ok(());
        }
        let incoming = tokio::select! {
            biased;
            () = network.shared.stopping() => None,
            incoming = link.next() => Some(incoming),
        };
        // When stopping, a request that has begun to arrive is still answered.
        is_last = incoming.is_none();
        let incoming = match incoming {
            Some(incoming) => incoming?,
            None if link.has_more() => link.next().await?,
            None => None,
        };
        match incoming {
            None => return Ok(()),
            Some(Incoming::Ping(context)) => _ = connection.push(&[zmtp::pong(&context)]),
            Some(Incoming::Message(frames)) => request = Some(open(connection, frames, None)),
            Some(_) => {}
        }
    }
}

pub(super) fn open(connection: &Connection, frames: Vec<Bytes>, stamp: Option<Timestamp>) -> Input {
    let (payload, has_left, (reply, receiver)) = (
        frames.last().cloned().unwrap_or_default(),
        Arc::<AtomicBool>::default(),
        oneshot::channel(),
    );
    connection.open_request.replace(Some(OpenRequest {
        frames,
        has_left: Arc::clone(&has_left),
        reply: receiver,
    }));
    Input::Request(payload, Requester { reply, has_left, stamp })
}

/// Waits even for a peer that has gone, because its request still takes memory.
async fn submit(network: &Network, connection: &Connection, request: Input) {
    let _ = network.shared.hub.send(request).await;
    let replied = poll_fn(|context| match &mut *connection.open_request.borrow_mut() {
        Some(open) => Pin::new(&mut open.reply).poll(context).map(Result::ok),
        None => Poll::Ready(None),
    });
    let watching = async {
        connection.hung_up().await;
        connection
            .open_request
            .borrow()
            .iter()
            .for_each(|open| open.has_left.store(true, Ordering::Relaxed));
        std::future::pending().await
    };
    tokio::select! {
        biased;
        reply = replied => connection.answer(reply),
        never = watching => never,
    }
}
