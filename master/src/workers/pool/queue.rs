//! The requests that wait for a worker. Their number is bounded where they come from: one for each
//! connection, the reactor's window, and the master's own few.
//!
//! A request that was open in a worker when that worker died may be the cause. Such a *suspect*
//! gathers *blame* with each death, and is given up when it has too much.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use saltern_common::MinionId;
use saltern_common::ipc::{Lane, RequestId, ThreadGroup};

/// Workers often die together, so a suspect waits until the pool can have learnt of every death.
const RETRY_DELAY: Duration = Duration::from_millis(50);
/// A larger request would gain nothing from a batch, and this bounds a batch's size in bytes.
pub(super) const LARGEST_IN_A_BATCH: usize = 64 << 10;

/// What the pool knows of a request. The content stays with the hub.
#[derive(Debug)]
pub(crate) struct Ticket {
    pub(super) id: RequestId,
    pub(super) lane: Lane,
    /// The size of the request, in bytes.
    size: usize,
    /// Requests that name the same minion here go out one at a time, in the order of their arrival.
    in_order_for: Option<MinionId>,
    blame: u8,
}

#[derive(Default)]
pub(super) struct Queue {
    lanes: [VecDeque<Ticket>; Lane::ALL.len()],
    /// The lane to look at first, so that the lanes take turns.
    next_lane: usize,
    /// The suspects, and when each may go out again.
    suspects: VecDeque<(Ticket, Instant)>,
    /// For each minion with an ordered request under way, the ones that came after it.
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

    pub(super) fn goes_alone(&self) -> bool {
        self.is_suspect() || self.size > LARGEST_IN_A_BATCH
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.blame > 0
    }
}

impl Queue {
    /// A request is given up after two crashes, four SIGKILLs or eight stalls.
    pub(super) const FATAL_BLAME: u8 = 8;
    pub(super) const CRASH_BLAME: u8 = 4;
    pub(super) const KILL_BLAME: u8 = 2;
    pub(super) const STALL_BLAME: u8 = 1;

    pub(super) fn push(&mut self, ticket: Ticket) {
        if let Some(minion) = &ticket.in_order_for {
            if let Some(held_back) = self.held_back.get_mut(minion) {
                held_back.push_back(ticket);
                return;
            }
            self.held_back.insert(minion.clone(), VecDeque::new());
        }
        self.lanes[ticket.lane as usize].push_back(ticket);
    }

    /// Removes the next request for which `choose` finds a destination, and returns the two.
    /// Suspects go first.
    pub(super) fn pop<Destination>(
        &mut self,
        now: Instant,
        choose: impl Fn(&Ticket) -> Option<Destination>,
    ) -> Option<(Ticket, Destination)> {
        for (index, (ticket, due)) in self.suspects.iter().enumerate() {
            if *due <= now
                && let Some(destination) = choose(ticket)
            {
                let (ticket, _) = self.suspects.remove(index)?;
                return Some((ticket, destination));
            }
        }

        for offset in 0..self.lanes.len() {
            let lane = (self.next_lane + offset) % self.lanes.len();
            let Some(destination) = self.lanes[lane].front().and_then(&choose) else { continue };
            let ticket = self.lanes[lane].pop_front()?;
            // A lane with threads of its own takes no turn from the others.
            if ticket.lane.thread_group() == ThreadGroup::General {
                self.next_lane = lane + 1;
            }
            return Some((ticket, destination));
        }
        None
    }

    /// Removes up to `most` further requests, to go in a batch with the one that was popped.
    pub(super) fn pop_more(&mut self, lane: Lane, most: usize) -> impl Iterator<Item = Ticket> {
        let waiting = &mut self.lanes[lane as usize];
        let count = waiting.iter().take(most).take_while(|ticket| !ticket.goes_alone()).count();
        waiting.drain(..count)
    }

    /// Whether what waits in `lane` is one batch, with room for more.
    pub(super) fn has_open_batch(&self, lane: Lane, batch_size: usize) -> bool {
        let waiting = &self.lanes[lane as usize];
        (1..batch_size).contains(&waiting.len()) && !waiting.iter().any(Ticket::goes_alone)
    }

    /// Notes that a request has ended, so that the next ordered request of its minion can go.
    pub(super) fn finish(&mut self, ticket: &Ticket) {
        let Some(minion) = &ticket.in_order_for else { return };
        match self.held_back.get_mut(minion).and_then(VecDeque::pop_front) {
            Some(next) => self.lanes[next.lane as usize].push_back(next),
            None => _ = self.held_back.remove(minion),
        }
    }

    /// Queues a request again, unless it now has too much blame. Then its id is returned.
    pub(super) fn retry(
        &mut self,
        mut ticket: Ticket,
        blame: u8,
        now: Instant,
    ) -> Option<RequestId> {
        ticket.blame += blame;
        if ticket.blame >= Self::FATAL_BLAME {
            self.finish(&ticket);
            return Some(ticket.id);
        }
        self.suspects.push_back((ticket, now + RETRY_DELAY));
        None
    }

    pub(super) fn len(&self, lane: Lane) -> usize {
        let suspects = self.suspects.iter().map(|(ticket, _)| ticket);
        let held_back = self.held_back.values().flatten();
        let elsewhere = suspects.chain(held_back).filter(|ticket| ticket.lane == lane).count();
        self.lanes[lane as usize].len() + elsewhere
    }
}
