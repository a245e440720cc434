//! The requests that wait for a worker. Their number is bounded where they come from: one for each
//! connection, the reactor's window, and the master's own few.

use std::collections::hash_map::Entry;
use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use saltern_common::MinionId;
use saltern_common::ipc::{Crew, Lane, RequestId};

/// Workers often die together. A suspect waits until we can have heard of them all.
const COOLING: Duration = Duration::from_millis(50);
/// A larger request would gain nothing from a batch, and this bounds a batch's size in bytes.
pub(super) const LARGEST_IN_A_BATCH: usize = 64 << 10;

#[derive(Debug)]
pub(crate) struct Ticket {
    pub(super) id: RequestId,
    pub(super) lane: Lane,
    size: usize,
    in_order_for: Option<MinionId>,
    blame: u8,
}

#[derive(Default)]
pub(super) struct Queue {
    lanes: [VecDeque<Ticket>; Lane::ALL.len()],
    /// The lane to look at first, so that they take turns.
    turn: usize,
    /// Requests that were open in a worker when it died, and when each may go out again.
    suspects: VecDeque<(Ticket, Instant)>,
    /// For each minion with an ordered request under way, those that came after it.
    held_back: HashMap<MinionId, VecDeque<Ticket>>,
}

impl Ticket {
    pub(crate) fn new(
        id: RequestId,
        lane: Lane,
        size: usize,
        in_order_for: Option<MinionId>,
    ) -> Self {
        Self { id, lane, size, in_order_for, blame: 0 }
    }

    pub(super) fn travels_alone(&self) -> bool {
        self.is_suspect() || self.size > LARGEST_IN_A_BATCH
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.blame > 0
    }
}

impl Queue {
    /// A request is given up after two crashes, four SIGKILLs or eight stalls.
    pub(super) const FATAL_BLAME: u8 = 8;

    pub(super) fn push(&mut self, ticket: Ticket) {
        match ticket.in_order_for.clone().map(|minion| self.held_back.entry(minion)) {
            Some(Entry::Occupied(mut later)) => return later.get_mut().push_back(ticket),
            Some(Entry::Vacant(later)) => _ = later.insert(VecDeque::new()),
            None => {}
        }
        self.lanes[ticket.lane as usize].push_back(ticket);
    }

    /// The next request for which `place` has somewhere to go.
    pub(super) fn pop<Place>(
        &mut self,
        now: Instant,
        place: impl Fn(&Ticket) -> Option<Place>,
    ) -> Option<(Ticket, Place)> {
        let mut cooled = self.suspects.iter().enumerate().filter(|(_, (_, due))| *due <= now);
        if let Some((index, found)) =
            cooled.find_map(|(index, (ticket, _))| Some((index, place(ticket)?)))
        {
            return Some((self.suspects.remove(index)?.0, found));
        }
        let mut lanes = (0..self.lanes.len()).map(|step| (self.turn + step) % self.lanes.len());
        let (lane, found) =
            lanes.find_map(|lane| Some((lane, place(self.lanes[lane].front()?)?)))?;
        let ticket = self.lanes[lane].pop_front()?;
        // A lane with a crew of its own takes no turn from the others.
        if ticket.lane.crew() == Crew::General {
            self.turn = lane + 1;
        }
        Some((ticket, found))
    }

    /// Up to `most` more, to go with the one that was popped.
    pub(super) fn take(&mut self, lane: Lane, most: usize) -> impl Iterator<Item = Ticket> {
        let waiting = &mut self.lanes[lane as usize];
        let count = waiting.iter().take(most).take_while(|ticket| !ticket.travels_alone()).count();
        waiting.drain(..count)
    }

    /// Whether what waits in `lane` is one batch, with room for more.
    pub(super) fn has_open_batch(&self, lane: Lane, batch_size: usize) -> bool {
        let waiting = &self.lanes[lane as usize];
        (1..batch_size).contains(&waiting.len()) && !waiting.iter().any(Ticket::travels_alone)
    }

    pub(super) fn finish(&mut self, ticket: &Ticket) {
        let Some(minion) = &ticket.in_order_for else { return };
        match self.held_back.get_mut(minion).and_then(VecDeque::pop_front) {
            Some(next) => self.lanes[next.lane as usize].push_back(next),
            None => _ = self.held_back.remove(minion),
        }
    }

    /// Queues a request again, or gives back its id if it has done too much harm.
    pub(super) fn take_back(
        &mut self,
        mut ticket: Ticket,
        blame: u8,
        now: Instant,
    ) -> Option<RequestId> {
        ticket.blame += blame;
        match ticket.blame {
            ..Self::FATAL_BLAME => self.suspects.push_back((ticket, now + COOLING)),
            _ => {
                self.finish(&ticket);
                return Some(ticket.id);
            }
        }
        None
    }

    pub(super) fn len(&self, lane: Lane) -> usize {
        let elsewhere =
            self.suspects.iter().map(|(ticket, _)| ticket).chain(self.held_back.values().flatten());
        self.lanes[lane as usize].len() + elsewhere.filter(|ticket| ticket.lane == lane).count()
    }
}
