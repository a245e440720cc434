//! A connection to the publish port.

use std::cell::RefCell;
use std::collections::HashSet;
use std::time::Duration;

use bytes::Bytes;
use saltern_common::zmtp::{self, Incoming, SocketType};
use socket2::SockRef;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::Network;
use super::link::{Fault, Link};
use crate::fanout::Outbox;
use crate::members::ConnectionId;

const PINGS_MISSED: u32 = 3;
const MAX_TOPICS: usize = 16;

/// What a subscriber has asked for. It counts only under `zmq_filtering`.
#[derive(Default)]
pub(crate) struct Topics(RefCell<Vec<Bytes>>);

impl Topics {
    pub(crate) fn first_among<'a>(&self, topics: &HashSet<&'a [u8]>) -> Option<&'a [u8]> {
        let find = |wanted: &Bytes| {
            if wanted.is_empty() { topics.iter().next() } else { topics.get(&wanted[..]) }.copied()
        };
        self.0.borrow().iter().find_map(find)
    }
}

pub(super) async fn serve(network: &Network, stream: TcpStream) -> Result<(), Fault> {
    // Pings wait behind jobs, so this is what ends a connection that is cut with some unread.
    SockRef::from(&stream).set_tcp_user_timeout(Some(heartbeat(network) * (PINGS_MISSED + 1)))?;
    let (link, writer) = Link::open(stream, SocketType::Pub, &network.budget).await?;
    let id = network.members.opened()?;
    let outbox = network.members.publisher.subscribers.join_as(id, Topics::default());
    let ended = tokio::select! {
        biased;
        () = outbox.overflow() => Err(Fault::Backlog),
        ended = outbox.write_to(writer) => Ok(ended?),
        ended = listen(network, id, link, &outbox) => ended,
    };
    network.members.closed(id);
    ended
}

fn heartbeat(network: &Network) -> Duration {
    Duration::from_secs(network.shared.running().config().saltern.heartbeat.count() as u64)
}

async fn listen(
    network: &Network,
    id: ConnectionId,
    mut link: Link<'_>,
    outbox: &Outbox<Topics>,
) -> Result<(), Fault> {
    let mut unanswered = 0;
    loop {
        let Ok(incoming) = timeout(heartbeat(network), link.next()).await else {
            // A ping queues behind jobs, so it is no fault of a slow link that it goes unanswered.
            if link.peer_knows_ping() && outbox.is_empty() {
                if unanswered == PINGS_MISSED {
                    return Err(Fault::Slow("to answer a heartbeat"));
                }
                unanswered += 1;
                outbox.push(&[zmtp::ping()]);
            }
            continue;
        };
        unanswered = 0;
        let mut topics = outbox.peer.0.borrow_mut();
        match incoming? {
            None => return Ok(()),
            Some(Incoming::Ping(context)) => _ = outbox.push(&[zmtp::pong(&context)]),
            Some(Incoming::Subscribe(topic)) if topics.len() < MAX_TOPICS => {
                topics.push(Bytes::copy_from_slice(&topic));
                network.members.subscribed(id);
            }
            Some(Incoming::Cancel(topic)) => topics.retain(|known| *known != topic),
            Some(_) => {}
        }
    }
}
