//! A connection to the publish port.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use saltern_common::zmtp::{self, Incoming};
use tokio::time::timeout;

use super::fanout::Seat;
use super::link::{Fault, Link};
use super::{Connection, Duty, Network};
use crate::members::ConnectionId;

const PINGS_MISSED: u32 = 3;
const MAX_TOPICS: usize = 16;

/// One that was numbered before an upgrade must be sent jobs even before its task first runs.
pub(super) fn seat(network: &Network, connection: &Rc<Connection>) -> Option<(ConnectionId, Seat)> {
    let Duty::Jobs(Some(id)) = connection.duty() else { return None };
    Some((id, network.members.publisher.subscribers.join_as(id, connection)))
}

pub(super) async fn serve(
    network: &Network,
    connection: &Rc<Connection>,
    mut seated: Option<(ConnectionId, Seat)>,
) -> Result<(), Fault> {
    let link = Link::open(connection, &network.budget).await?;
    if seated.is_none() {
        // Pings wait behind jobs, so this is what ends a connection that is cut with some unread.
        connection.socket().set_tcp_user_timeout(Some(heartbeat(network) * (PINGS_MISSED + 1)))?;
        connection.talk.borrow_mut().duty = Duty::Jobs(Some(network.members.opened()?));
        seated = seat(network, connection);
    }
    let Some((id, _seat)) = seated else { return Ok(()) };
    let ended = tokio::select! {
        biased;
        // It is disconnected, rather than quietly missing jobs.
        () = connection.overflow() => Err(Fault::Backlog),
        ended = connection.keep_writing() => ended.map_err(Into::into),
        ended = listen(network, id, link, connection) => ended,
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
    connection: &Connection,
) -> Result<(), Fault> {
    let mut unanswered = 0;
    loop {
        let Ok(incoming) = timeout(heartbeat(network), link.next()).await else {
            // A ping queues behind jobs, so it is no fault of a slow link that it goes unanswered.
            if connection.talk.borrow().decoder.peer_knows_ping() && connection.is_flushed() {
                if unanswered == PINGS_MISSED {
                    return Err(Fault::Slow("to answer a heartbeat"));
                }
                unanswered += 1;
                connection.push(&[zmtp::ping()]);
            }
            continue;
        };
        unanswered = 0;
        match incoming? {
            None => return Ok(()),
            Some(Incoming::Ping(context)) => _ = connection.push(&[zmtp::pong(&context)]),
            Some(Incoming::Subscribe(topic))
                if connection.talk.borrow().topics.len() < MAX_TOPICS =>
            {
                connection.talk.borrow_mut().topics.push(Bytes::copy_from_slice(&topic));
                network.members.subscribed(id);
            }
            Some(Incoming::Cancel(topic)) => {
                connection.talk.borrow_mut().topics.retain(|known| *known != topic)
            }
            Some(_) => {}
        }
    }
}
