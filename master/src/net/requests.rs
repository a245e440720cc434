//! A connection to the request port. It has one request at a time in the master, so a sender that
//! outruns the workers is slowed by TCP.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use saltern_common::zmtp::{self, Incoming, SocketType};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::Network;
use super::link::{Fault, Link, TRANSFER};
use crate::hub::{self, Input, Requester};

pub(super) async fn serve(network: &Network, stream: TcpStream) -> Result<(), Fault> {
    let (mut link, mut writer) = Link::open(stream, SocketType::Router, &network.budget).await?;
    loop {
        let incoming = tokio::select! {
            biased;
            () = network.shared.stopping() => None,
            incoming = link.next() => Some(incoming),
        };
        // When stopping, a request that has begun to arrive is still answered.
        let is_last = incoming.is_none();
        let incoming = match incoming {
            Some(incoming) => incoming?,
            None if link.has_more() => link.next().await?,
            None => None,
        };
        let answer = match incoming {
            None => return Ok(()),
            Some(Incoming::Ping(context)) => Some(zmtp::pong(&context)),
            Some(Incoming::Message(mut frames)) => {
                // What comes before the payload is the peer's envelope, and goes back as it came.
                let payload = frames.pop().unwrap_or_default();
                let reply = submit(network, &mut link, payload).await;
                reply.map(|reply| zmtp::message(&[frames, vec![reply]].concat()))
            }
            Some(_) => None,
        };
        if let Some(answer) = answer {
            timeout(TRANSFER, writer.write_all(&answer))
                .await
                .map_err(|_| Fault::Slow("to read its reply"))??;
        }
        if is_last {
            return Ok(());
        }
    }
}

/// Waits even for a peer that has gone, because its request still takes memory.
async fn submit(network: &Network, link: &mut Link<'_>, payload: Bytes) -> Option<Bytes> {
    let has_left = Arc::<AtomicBool>::default();
    let asking = hub::ask(&network.shared, |reply| {
        Input::Request(payload, Requester { reply, has_left: Arc::clone(&has_left) })
    });
    let watching = async {
        link.hung_up().await;
        has_left.store(true, Ordering::Relaxed);
        std::future::pending().await
    };
    tokio::select! {
        reply = asking => reply,
        never = watching => never,
    }
}
