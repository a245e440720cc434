//! A connection to the publish port.

use std::io;
use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use saltern_common::zmtp::{self, Incoming};
use tokio::time::timeout;

use super::fanout::Registration;
use super::reader::{Fault, Reader};
use super::{Connection, ConnectionId, ConnectionKind, Network};
use crate::sys::clock::monotonic;

/// A peer has one heartbeat to answer a ping, but at least and at most this long.
const MIN_ANSWER_TIME: Duration = Duration::from_secs(3);
const MAX_ANSWER_TIME: Duration = Duration::from_secs(30);
/// Pings that fall due within this time go out together, which costs a large master much less.
const PING_GRAIN_NANOS: u32 = 250_000_000;
const MAX_TOPICS: usize = 16;

/// Follows the connections to the publish port.
///
/// These are calls and not messages, because no job may be routed between an event on a socket and
/// the watcher's knowledge of it.
pub(crate) trait PublishPortWatcher {
    /// A peer has shaken hands. The watcher gives the connection its id, or refuses it.
    fn opened(&self) -> io::Result<ConnectionId>;
    /// The peer has subscribed to a topic, so it now receives what is sent to it.
    fn subscribed(&self, connection: ConnectionId);
    /// The connection has ended. This is called once for each that was opened.
    fn closed(&self, connection: ConnectionId);
}

pub(super) struct Subscription {
    id: ConnectionId,
    _registration: Registration,
}

/// A connection that got its id before an upgrade must be sent jobs before its task first runs.
pub(super) fn resume(network: &Network, connection: &Rc<Connection>) -> Option<Subscription> {
    let ConnectionKind::Jobs(Some(id)) = connection.kind() else { return None };
    Some(register(network, connection, id))
}

fn register(network: &Network, connection: &Rc<Connection>, id: ConnectionId) -> Subscription {
    Subscription { id, _registration: network.outlets.publish_port.join_as(id, connection) }
}

pub(super) async fn serve(
    network: &Network,
    connection: &Rc<Connection>,
    resumed: Option<Subscription>,
) -> Result<(), Fault> {
    let reader = Reader::open(connection, &network.budget).await?;
    let subscription = match resumed {
        Some(subscription) => subscription,
        None => open(network, connection)?,
    };
    let result = tokio::select! {
        biased;
        // A peer that is too far behind is disconnected, so that it does not miss jobs quietly.
        () = connection.overflow() => Err(Fault::Backlog),
        result = connection.keep_writing() => result.map_err(Into::into),
        result = listen(network, subscription.id, reader, connection) => result,
    };
    network.outlets.watcher.closed(subscription.id);
    result
}

fn open(network: &Network, connection: &Rc<Connection>) -> io::Result<Subscription> {
    // Pings wait behind jobs, so only this timeout ends a connection that is cut with jobs unread.
    if let Some(socket) = connection.socket() {
        socket.set_tcp_user_timeout(Some(heartbeat(network) + answer_time(network)))?;
    }
    let id = network.outlets.watcher.opened()?;
    connection.read_state.borrow_mut().kind = ConnectionKind::Jobs(Some(id));
    Ok(register(network, connection, id))
}

fn heartbeat(network: &Network) -> Duration {
    Duration::from_secs(network.live.running().config().saltern.heartbeat.count() as u64)
}

fn answer_time(network: &Network) -> Duration {
    heartbeat(network).clamp(MIN_ANSWER_TIME, MAX_ANSWER_TIME)
}

fn time_to_next_ping(network: &Network) -> Duration {
    let past_the_grain = monotonic().subsec_nanos() % PING_GRAIN_NANOS;
    heartbeat(network) - Duration::from_nanos(past_the_grain.into())
}

async fn listen(
    network: &Network,
    id: ConnectionId,
    mut reader: Reader<'_>,
    connection: &Connection,
) -> Result<(), Fault> {
    let mut is_pinged = false;
    loop {
        let patience = if is_pinged { answer_time(network) } else { time_to_next_ping(network) };
        let Ok(incoming) = timeout(patience, reader.next()).await else {
            // A ping queues behind jobs, so a slow link is not blamed for leaving it unanswered.
            let can_answer =
                connection.read_state.borrow().decoder.peer_knows_ping() && connection.is_flushed();
            if can_answer && is_pinged {
                return Err(Fault::Slow("to answer a heartbeat"));
            }
            if can_answer {
                connection.push(&[zmtp::ping()]);
                is_pinged = true;
            }
            continue;
        };
        is_pinged = false;

        let topic_count = connection.read_state.borrow().topics.len();
        match incoming? {
            None => return Ok(()),
            Some(Incoming::Ping(context)) => {
                connection.push(&[zmtp::pong(&context)]);
            }
            Some(Incoming::Subscribe(topic)) if topic_count < MAX_TOPICS => {
                connection.read_state.borrow_mut().topics.push(Bytes::copy_from_slice(&topic));
                network.outlets.watcher.subscribed(id);
            }
            Some(Incoming::Cancel(topic)) => {
                connection.read_state.borrow_mut().topics.retain(|known| *known != topic);
            }
            Some(_) => {}
        }
    }
}
