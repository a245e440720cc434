//! The requests that wait for a worker. Their number is bounded where they come from: one for each
//! connection, the reactor's window, and the master's own few.
//!
//! A request that was open in a worker when that worker died may be the cause. Such a *suspect*
//! gathers *blame* with each death, and is given up when it has too much.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use saltern_common::MinionId;
use saltern_common::ipc::{Lane, RequestId, SMALL_MESSAGE};

/// Workers often die together, so a suspect waits until the pool can have learnt of every death.
const RETRY_DELAY: Duration = Duration::from_millis(50);
/// A larger request would gain nothing from a batch, and this bounds a batch's size in bytes.
pub(super) const LARGEST_IN_A_BATCH: usize = SMALL_MESSAGE;
/// A lane counts as overloaded for this long after a sender has given up waiting in it.
const OVERLOAD_TIME: Duration = Duration::from_secs(10);
/// A request that is still wanted after this long goes next, even in an overloaded lane.
const LONGEST_WAIT: Duration = Duration::from_secs(120);

/// What the pool knows of a request. The content stays with the hub.
#[derive(Debug)]
pub(crate) struct Ticket {
    pub(super) id: RequestId,
    pub(super) lane: Lane,
    /// The size of the request, in bytes.
    size: usize,
    /// Requests that name the same minion here go out one at a time, in the order of their arrival.
    in_order_for: Option<MinionId>,
    arrived: Instant,
    blame: u8,
}

#[derive(Default)]
struct Line {
    tickets: VecDeque<Ticket>,
    overloaded_until: Option<Instant>,
}

pub(super) struct Queue {
    lanes: [Line; Lane::ALL.len()],
    /// The lane that was served longest ago is first, so that the lanes take turns.
    order: [Lane; Lane::ALL.len()],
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
        arrived: Instant,
    ) -> Self {
        Self { id, lane, size, in_order_for, arrived, blame: 0 }
    }

    pub(super) fn goes_alone(&self) -> bool {
        self.is_suspect() || self.size > LARGEST_IN_A_BATCH
    }

    pub(super) fn is_suspect(&self) -> bool {
        self.blame > 0
    }
}

impl Line {
    /// Returns the place of the request that is to go next.
    ///
    /// When more is asked than can be done in the senders' time, the oldest request is always the
    /// one whose sender is about to give up. Work on it would be wasted, so the newest goes first.
    fn next(&self, now: Instant) -> Option<usize> {
        let oldest = self.tickets.front()?;
        let is_overloaded = self.overloaded_until.is_some_and(|until| now < until);
        let takes_newest = is_overloaded && now < oldest.arrived + LONGEST_WAIT;
        Some(if takes_newest { self.tickets.len() - 1 } else { 0 })
    }
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            lanes: Default::default(),
            order: Lane::ALL,
            suspects: VecDeque::new(),
            held_back: HashMap::new(),
        }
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
        self.lanes[ticket.lane as usize].tickets.push_back(ticket);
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

        for (turn, lane) in self.order.into_iter().enumerate() {
            let line = &mut self.lanes[lane as usize];
            let Some(index) = line.next(now) else { continue };
            let Some(destination) = choose(&line.tickets[index]) else { continue };
            self.order[turn..].rotate_left(1);
            return Some((line.tickets.remove(index)?, destination));
        }
        None
    }

    /// Removes and returns the oldest requests of each lane, for as long as they are abandoned.
    /// Senders give up in the order in which they came, so the others need not be looked at.
    pub(super) fn remove_abandoned(
        &mut self,
        now: Instant,
        is_abandoned: impl Fn(RequestId) -> bool,
    ) -> Vec<RequestId> {
        let mut removed = Vec::new();
        for line in &mut self.lanes {
            while let Some(ticket) = line.tickets.pop_front_if(|ticket| is_abandoned(ticket.id)) {
                // An operator's jobs must keep their order.
                if ticket.lane != Lane::Operators {
                    line.overloaded_until = Some(now + OVERLOAD_TIME);
                }
                removed.push(ticket);
            }
        }
        for ticket in &removed {
            self.finish(ticket);
        }
        removed.iter().map(|ticket| ticket.id).collect()
    }

    /// Removes up to `most` further requests, to go in a batch with the one that was popped.
    pub(super) fn pop_more(&mut self, lane: Lane, most: usize) -> impl Iterator<Item = Ticket> {
        let waiting = &mut self.lanes[lane as usize].tickets;
        let count = waiting.iter().take(most).take_while(|ticket| !ticket.goes_alone()).count();
        waiting.drain(..count)
    }

    /// Whether what waits in `lane` is one batch, with room for more.
    pub(super) fn has_open_batch(&self, lane: Lane, batch_size: usize) -> bool {
        let waiting = &self.lanes[lane as usize].tickets;
        (1..batch_size).contains(&waiting.len()) && !waiting.iter().any(Ticket::goes_alone)
    }

    /// Notes that a request has ended, so that the next ordered request of its minion can go.
    pub(super) fn finish(&mut self, ticket: &Ticket) {
        let Some(minion) = &ticket.in_order_for else { return };
        match self.held_back.get_mut(minion).and_then(VecDeque::pop_front) {
            Some(next) => self.lanes[next.lane as usize].tickets.push_back(next),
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
        self.lanes[lane as usize].tickets.len() + elsewhere
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn once_a_sender_has_given_up_the_newest_request_goes_first_until_the_overload_is_over() {
        let start = Instant::now();
        let mut queue = Queue::default();
        for id in 1..=6 {
            queue.push(Ticket::new(id, Lane::Pillars, 0, None, start));
        }
        let pop = |queue: &mut Queue, after| queue.pop(start + after, |_| Some(())).unwrap().0.id;

        assert_eq!(pop(&mut queue, Duration::ZERO), 1);
        assert_eq!(queue.remove_abandoned(start, |id| id == 2), [2]);
        assert_eq!(pop(&mut queue, Duration::ZERO), 6);
        assert_eq!(pop(&mut queue, OVERLOAD_TIME), 3);

        queue.remove_abandoned(start + LONGEST_WAIT, |id| id == 4);
        queue.push(Ticket::new(7, Lane::Pillars, 0, None, start + LONGEST_WAIT));
        assert_eq!(pop(&mut queue, LONGEST_WAIT), 5);
    }
}
