//! A set of connections, each with its own bounded outbox, so that a slow one delays nobody.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::net::{IpAddr, Shutdown};
use std::rc::Rc;

use bytes::Bytes;

use super::{Connection, ReadState};

#[derive(Default)]
pub(crate) struct Fanout {
    connections: RefCell<HashMap<u64, Rc<Connection>>>,
    next_id: Cell<u64>,
}

/// The connection leaves the fanout when this is dropped.
pub(crate) struct Registration {
    fanout: Rc<Fanout>,
    id: u64,
}

impl Fanout {
    pub(crate) fn join(self: &Rc<Self>, connection: &Rc<Connection>) -> Registration {
        let id = self.next_id.get();
        self.next_id.set(id + 1);
        self.join_as(id, connection)
    }

    /// Adds a connection under an id that was given out elsewhere.
    pub(crate) fn join_as(self: &Rc<Self>, id: u64, connection: &Rc<Connection>) -> Registration {
        self.connections.borrow_mut().insert(id, Rc::clone(connection));
        Registration { fanout: Rc::clone(self), id }
    }

    /// Offers each peer what `pieces` makes for it, and says how many had no room.
    pub(crate) fn send<Pieces: AsRef<[Bytes]>>(
        &self,
        pieces: impl Fn(&ReadState) -> Option<Pieces>,
    ) -> u64 {
        offer(self.connections.borrow().values(), pieces)
    }

    pub(crate) fn send_to<Pieces: AsRef<[Bytes]>>(
        &self,
        ids: &[u64],
        pieces: impl Fn(&ReadState) -> Option<Pieces>,
    ) -> u64 {
        let connections = self.connections.borrow();
        offer(ids.iter().filter_map(|id| connections.get(id)), pieces)
    }

    pub(crate) fn has_flushed(&self, ids: &[u64]) -> bool {
        let connections = self.connections.borrow();
        ids.iter().filter_map(|id| connections.get(id)).all(|connection| connection.is_flushed())
    }

    /// Ends these connections from this side. Each peer still reads all that was written to it. The
    /// peer's own close is not awaited, because a minion's running jobs hold copies of its socket.
    pub(crate) fn close(&self, ids: &[u64]) {
        let connections = self.connections.borrow();
        for socket in ids.iter().filter_map(|id| connections.get(id)?.socket()) {
            let _ = socket.shutdown(Shutdown::Both);
        }
    }

    pub(crate) fn address_of(&self, id: u64) -> Option<IpAddr> {
        let address = self.connections.borrow().get(&id)?.socket()?.peer_addr().ok()?;
        Some(address.as_socket()?.ip().to_canonical())
    }

    pub(crate) fn all(&self) -> Vec<Rc<Connection>> {
        self.connections.borrow().values().cloned().collect()
    }

    pub(crate) fn len(&self) -> usize {
        self.connections.borrow().len()
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.connections.borrow().values().all(|connection| connection.is_flushed())
    }
}

fn offer<'a, Pieces: AsRef<[Bytes]>>(
    to: impl Iterator<Item = &'a Rc<Connection>>,
    pieces: impl Fn(&ReadState) -> Option<Pieces>,
) -> u64 {
    let mut overflowed = 0;
    for connection in to {
        let Some(pieces) = pieces(&connection.read_state.borrow()) else { continue };
        if !connection.push(pieces.as_ref()) {
            overflowed += 1;
        }
    }
    overflowed
}

impl Drop for Registration {
    fn drop(&mut self) {
        self.fanout.connections.borrow_mut().remove(&self.id);
    }
}
