//! The events that wait for their reactions. This does no I/O.
//!
//! Each event has a depth, which counts the reactions that led to it. The jids of the jobs that
//! reactions start carry the depth on. A chain that grows too deep is a loop, and is slowed down.

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;
use saltern_common::event::Event;
use saltern_common::msgpack;

const LOOP_DEPTH: u32 = 8;
const LOOP_PACE: Duration = Duration::from_secs(1);
const MAX_LOOPING: usize = 100;
/// A loop is reported again only after this long without one.
const LOOP_MEMORY: Duration = Duration::from_secs(60);
const MAX_BYTES: usize = 128 << 20;
/// At least this many jobs' depths are remembered, and at most twice as many.
const REMEMBERED_JOBS: usize = 20_000;

/// An event that a worker is to react to.
#[derive(Clone, Debug)]
pub(crate) struct Reaction {
    pub(crate) body: Bytes,
    pub(crate) depth: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Admission {
    Queued,
    /// The event is queued, and is the first sign of a loop.
    LoopBegins,
    Dropped,
}

#[derive(Default)]
pub(super) struct ReactionQueue {
    ready: VecDeque<Reaction>,
    looping: VecDeque<Reaction>,
    /// An event counts as open from its admission until a worker is done with it.
    open_count: usize,
    open_bytes: usize,
    recent_depths: HashMap<Vec<u8>, u32>,
    older_depths: HashMap<Vec<u8>, u32>,
    /// When an event of a loop was last let through.
    last_released: Option<Instant>,
    /// When an event of a loop last came, and its tag.
    last_loop: Option<(Instant, String)>,
}

impl ReactionQueue {
    /// `cause` is the depth of the event whose reaction fired this one directly, if one did.
    pub(super) fn admit(
        &mut self,
        tag: &str,
        body: Bytes,
        cause: Option<u32>,
        limit: usize,
        now: Instant,
    ) -> Admission {
        let depth = match cause {
            Some(depth) => depth + 1,
            None => self.inherited_depth(tag, &body).unwrap_or(0),
        };
        let is_loop = depth >= LOOP_DEPTH;
        let is_full = self.open_count >= limit || self.open_bytes >= MAX_BYTES;
        if is_full || (is_loop && self.looping.len() >= MAX_LOOPING) {
            return Admission::Dropped;
        }
        self.push(Reaction { body, depth });
        if !is_loop {
            return Admission::Queued;
        }
        let is_known = self.looping_tag(now).is_some();
        self.last_loop = Some((now, tag.into()));
        if is_known { Admission::Queued } else { Admission::LoopBegins }
    }

    /// Adds a reaction with no regard to the limits.
    pub(super) fn push(&mut self, reaction: Reaction) {
        self.open_count += 1;
        self.open_bytes += reaction.body.len();
        if reaction.depth >= LOOP_DEPTH {
            self.looping.push_back(reaction);
        } else {
            self.ready.push_back(reaction);
        }
    }

    pub(super) fn waiting(&self) -> Vec<Reaction> {
        self.ready.iter().chain(&self.looping).cloned().collect()
    }

    pub(super) fn next(&mut self, now: Instant) -> Option<Reaction> {
        if let Some(reaction) = self.ready.pop_front() {
            return Some(reaction);
        }
        let is_due = self.last_released.is_none_or(|last| now >= last + LOOP_PACE);
        let reaction = self.looping.pop_front_if(|_| is_due)?;
        self.last_released = Some(now);
        Some(reaction)
    }

    pub(super) fn started(&mut self, jid: &[u8], depth: u32) {
        if self.recent_depths.len() >= REMEMBERED_JOBS {
            self.older_depths = std::mem::take(&mut self.recent_depths);
        }
        self.recent_depths.insert(jid.into(), depth + 1);
    }

    pub(super) fn finished(&mut self, bytes: usize) {
        self.open_count -= 1;
        self.open_bytes -= bytes;
    }

    pub(super) fn looping_tag(&self, now: Instant) -> Option<&str> {
        let (seen, tag) = self.last_loop.as_ref()?;
        (now < *seen + LOOP_MEMORY).then_some(tag)
    }

    /// A job's own events have its jid in their tag. Events that it sends have it in their data.
    fn inherited_depth(&self, tag: &str, body: &[u8]) -> Option<u32> {
        let prefixes = ["salt/job/", "salt/run/", "salt/wheel/"];
        let jid = match prefixes.iter().find_map(|prefix| tag.strip_prefix(prefix)) {
            Some(rest) => rest.split('/').next()?.as_bytes(),
            None => msgpack::peek(Event::data_of(body)?, &["data", "__pub_jid"])?,
        };
        self.recent_depths.get(jid).or_else(|| self.older_depths.get(jid)).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIMIT: usize = 500;

    #[test]
    fn a_storm_passes_at_once_up_to_the_limit() {
        let mut queue = ReactionQueue::default();
        let now = Instant::now();
        for _ in 0..LIMIT {
            assert_eq!(queue.admit("start", Bytes::new(), None, LIMIT, now), Admission::Queued);
        }
        assert_eq!(queue.admit("start", Bytes::new(), None, LIMIT, now), Admission::Dropped);
        assert_eq!(std::iter::from_fn(|| queue.next(now)).count(), LIMIT);

        queue.finished(0);
        assert_eq!(queue.admit("start", Bytes::new(), None, LIMIT, now), Admission::Queued);
    }

    #[test]
    fn a_loop_is_reported_once_and_paced() {
        let mut queue = ReactionQueue::default();
        let start = Instant::now();
        let mut reports = 0;
        let mut turns = 0;
        queue.admit("start", Bytes::new(), None, LIMIT, start);
        for now in (0..5000).map(|millisecond| start + Duration::from_millis(millisecond)) {
            let Some(reaction) = queue.next(now) else { continue };
            turns += 1;
            queue.started(turns.to_string().as_bytes(), reaction.depth);
            queue.finished(0);
            let tag = format!("salt/job/{turns}/ret/web");
            if queue.admit(&tag, Bytes::new(), None, LIMIT, now) == Admission::LoopBegins {
                reports += 1;
            }
        }
        assert_eq!((reports, turns), (1, LOOP_DEPTH + 5));
    }
}
