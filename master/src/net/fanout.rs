//! A set of connections, each with its own bounded outbox, so that a slow one delays nobody.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::rc::Rc;

use bytes::Bytes;

use super::{Connection, Talk};

#[derive(Default)]
pub(crate) struct Fanout {
    connections: RefCell<HashMap<u64, Rc<Connection>>>,
    joined: Cell<u64>,
}

/// Leaves the fanout when dropped.
pub(crate) struct Seat {
    fanout: Rc<Fanout>,
    id: u64,
}

impl Fanout {
    pub(crate) fn join(self: &Rc<Self>, connection: &Rc<Connection>) -> Seat {
        self.join_as(self.joined.replace(self.joined.get() + 1), connection)
    }

    /// For a fanout whose peers are numbered by someone else.
    pub(crate) fn join_as(self: &Rc<Self>, id: u64, connection: &Rc<Connection>) -> Seat {
        self.connections.borrow_mut().insert(id, Rc::clone(connection));
        Seat { fanout: Rc::clone(self), id }
    }

    /// Offers each peer what `pieces` makes for it, and says how many had no room.
    pub(crate) fn send<Pieces: AsRef<[Bytes]>>(
        &self,
        pieces: impl Fn(&Talk) -> Option<Pieces>,
    ) -> u64 {
        offer(self.connections.borrow().values(), pieces)
    }

    pub(crate) fn send_to<Pieces: AsRef<[Bytes]>>(
        &self,
        ids: &[u64],
        pieces: impl Fn(&Talk) -> Option<Pieces>,
    ) -> u64 {
        let connections = self.connections.borrow();
        offer(ids.iter().filter_map(|id| connections.get(id)), pieces)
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
    pieces: impl Fn(&Talk) -> Option<Pieces>,
) -> u64 {
    let has_no_room = |connection: &&Rc<Connection>| {
        pieces(&connection.talk.borrow()).is_some_and(|pieces| !connection.push(pieces.as_ref()))
    };
    to.filter(has_no_room).count() as u64
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.fanout.connections.borrow_mut().remove(&self.id);
    }
}
