//! A connection to the publish port.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use saltern_common::zmtp::{self, Incoming};
use tokio::time::timeout;

use super::fanout::Seat;
use super::link::{Fault, Link};
use super::{Connection, Duty, Network};
use crate::clock::monotonic;
use crate::members::ConnectionId;

/// A peer has a heartbeat's time to answer a ping, within these bounds.
const ANSWER_TIMES: (Duration, Duration) = (Duration::from_secs(3), Duration::from_secs(30));
/// Pings that fall due within this go out together, which costs a large fleet's master much less.
const GRAIN_NANOS: u32 = 250_000_000;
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
        connection
            .socket()
            .set_tcp_user_timeout(Some(heartbeat(network) + answer_time(network)))?;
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

fn answer_time(network: &Network) -> Duration {
    heartbeat(network).clamp(ANSWER_TIMES.0, ANSWER_TIMES.1)
}

async fn listen(
    network: &Network,
    id: ConnectionId,
    mut link: Link<'_>,
    connection: &Connection,
) -> Result<(), Fault> {
    let mut is_pinged = false;
    loop {
        let early = Duration::from_nanos((monotonic().subsec_nanos() % GRAIN_NANOS).into());
        let patience = if is_pinged { answer_time(network) } else { heartbeat(network) - early };
        let Ok(incoming) = timeout(patience, link.next()).await else {
            // A ping queues behind jobs, so it is no fault of a slow link that it goes unanswered.
            if connection.talk.borrow().decoder.peer_knows_ping() && connection.is_flushed() {
                if std::mem::replace(&mut is_pinged, true) {
                    return Err(Fault::Slow("to answer a heartbeat"));
                }

                connection.push(&[zmtp::ping()]);
            }
            continue;
        };
        is_pinged = false;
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
