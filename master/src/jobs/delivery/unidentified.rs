//! The connections whose minion is not known yet, and when each is to be probed.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use jiff::Timestamp;

use crate::net::ConnectionId;

pub(super) const FIRST_RETRY: Duration = Duration::from_secs(15);
/// When a whole fleet signs in, answers are slow, and second probes would only add to that.
const RETRY_PER_UNIDENTIFIED: Duration = Duration::from_millis(10);
const LONGEST_RETRY: Duration = Duration::from_secs(300);

#[derive(Default)]
pub(super) struct Strangers {
    connections: BTreeMap<ConnectionId, Unidentified>,
    /// The connections that have subscribed, in the order of their next probes.
    schedule: BTreeSet<(Timestamp, ConnectionId)>,
    /// How many of those have had no probe.
    unprobed: usize,
}

pub(super) struct Unidentified {
    pub(super) opened: Timestamp,
    pub(super) secret: String,
    /// There is no probe until the peer has subscribed.
    pub(super) next_probe: Option<Timestamp>,
    pub(super) probes_sent: u32,
}

impl Unidentified {
    fn awaits_first_probe(&self) -> bool {
        self.next_probe.is_some() && self.probes_sent == 0
    }
}

impl Strangers {
    pub(super) fn insert(&mut self, id: ConnectionId, connection: Unidentified) {
        self.remove(id);
        self.schedule.extend(connection.next_probe.map(|due| (due, id)));
        if connection.awaits_first_probe() {
            self.unprobed += 1;
        }
        self.connections.insert(id, connection);
    }

    pub(super) fn remove(&mut self, id: ConnectionId) -> Option<Unidentified> {
        let connection = self.connections.remove(&id)?;
        if let Some(due) = connection.next_probe {
            self.schedule.remove(&(due, id));
        }
        if connection.awaits_first_probe() {
            self.unprobed -= 1;
        }
        Some(connection)
    }

    pub(super) fn get(&self, id: ConnectionId) -> Option<&Unidentified> {
        self.connections.get(&id)
    }

    /// The lowest id is first.
    pub(super) fn iter(&self) -> impl DoubleEndedIterator<Item = (&ConnectionId, &Unidentified)> {
        self.connections.iter()
    }

    pub(super) fn has_any_in(&self, ids: Range<ConnectionId>) -> bool {
        self.connections.range(ids).next().is_some()
    }

    pub(super) fn has_unprobed(&self) -> bool {
        self.unprobed > 0
    }

    pub(super) fn subscribed(&mut self, id: ConnectionId, now: Timestamp) {
        if let Some(mut connection) = self.remove(id) {
            connection.next_probe.get_or_insert(now);
            self.insert(id, connection);
        }
    }

    /// Returns a connection whose probe is due, with the nonce to send it.
    pub(super) fn next_probe(&mut self, now: Timestamp) -> Option<(ConnectionId, String)> {
        let (_, id) = *self.schedule.first().filter(|(due, _)| *due <= now)?;
        let first_retry = FIRST_RETRY.max(RETRY_PER_UNIDENTIFIED * self.connections.len() as u32);
        let mut connection = self.remove(id)?;
        let backoff = first_retry * 2u32.pow(connection.probes_sent.min(8));
        connection.next_probe = Some(now + backoff.min(LONGEST_RETRY));
        connection.probes_sent += 1;
        let nonce = format!("probe-{id}-{}", connection.secret);
        self.insert(id, connection);
        Some((id, nonce))
    }
}
