//! Which events go to a worker for their reactions, and when. Only [`map_file`] does I/O.
//!
//! Each event has a depth: how many reactions led to it. It is carried by the jid of the jobs that
//! reactions start. A chain that grows too deep is a loop, and is slowed to a walk.

mod map_file;

use std::collections::{HashMap, VecDeque};
use std::time::{Duration, Instant};

use bytes::Bytes;
use saltern_common::msgpack;
use serde::{Deserialize, Serialize};

pub(crate) use map_file::MapFile;

const LOOP_DEPTH: u32 = 8;
const LOOP_PACE: Duration = Duration::from_secs(1);
const MAX_LOOPING: usize = 100;
/// A loop is reported again only after this much peace.
const LOOP_MEMORY: Duration = Duration::from_secs(60);
const MAX_BYTES: usize = 128 << 20;
/// At least this many jobs' depths are remembered, and at most twice as many.
const REMEMBERED_JOBS: usize = 20_000;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Trigger {
    pub(crate) body: Bytes,
    pub(crate) depth: u32,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Admission {
    Queued,
    /// Queued, and the first sign of a loop.
    LoopBegins,
    Dropped,
}

#[derive(Default)]
pub(crate) struct Reactor {
    ready: VecDeque<Trigger>,
    looping: VecDeque<Trigger>,
    /// Count and bytes, from admission until a worker is done.
    open: (usize, usize),
    depths: [HashMap<Vec<u8>, u32>; 2],
    last_released: Option<Instant>,
    last_loop: Option<(Instant, String)>,
}

impl Reactor {
    /// `cause` is the depth of the event whose reaction fired this one directly, if one did.
    pub(crate) fn admit(
        &mut self,
        tag: &str,
        body: Bytes,
        cause: Option<u32>,
        limit: usize,
        now: Instant,
    ) -> Admission {
        let depth =
            cause.map(|depth| depth + 1).or_else(|| self.inherited_depth(tag, &body)).unwrap_or(0);
        let is_loop = depth >= LOOP_DEPTH;
        if self.open.0 >= limit
            || self.open.1 >= MAX_BYTES
            || (is_loop && self.looping.len() >= MAX_LOOPING)
        {
            return Admission::Dropped;
        }
        self.readmit(Trigger { body, depth });
        let is_news = is_loop && self.looping_tag(now).is_none();
        self.last_loop = is_loop.then(|| (now, tag.into())).or(self.last_loop.take());
        if is_news { Admission::LoopBegins } else { Admission::Queued }
    }

    /// With no regard to the limits, which it has passed before.
    pub(crate) fn readmit(&mut self, trigger: Trigger) {
        self.open = (self.open.0 + 1, self.open.1 + trigger.body.len());
        if trigger.depth >= LOOP_DEPTH { &mut self.looping } else { &mut self.ready }
            .push_back(trigger);
    }

    pub(crate) fn waiting(&self) -> impl Iterator<Item = Trigger> {
        self.ready.iter().chain(&self.looping).cloned()
    }

    pub(crate) fn next(&mut self, now: Instant) -> Option<Trigger> {
        let is_due = self.last_released.is_none_or(|last| now >= last + LOOP_PACE);
        self.ready.pop_front().or_else(|| {
            self.looping.pop_front_if(|_| is_due).inspect(|_| self.last_released = Some(now))
        })
    }

    /// A reaction to an event of `depth` has started a job or a runner.
    pub(crate) fn started(&mut self, jid: &[u8], depth: u32) {
        if self.depths[0].len() >= REMEMBERED_JOBS {
            self.depths = [HashMap::new(), std::mem::take(&mut self.depths[0])];
        }
        self.depths[0].insert(jid.into(), depth + 1);
    }

    pub(crate) fn finished(&mut self, bytes: usize) {
        self.open = (self.open.0 - 1, self.open.1 - bytes);
    }

    pub(crate) fn looping_tag(&self, now: Instant) -> Option<&str> {
        self.last_loop
            .as_ref()
            .filter(|(seen, _)| now < *seen + LOOP_MEMORY)
            .map(|(_, tag)| tag.as_str())
    }

    /// A job's own events have its jid in their tag. Those that it sends have it in their data.
    fn inherited_depth(&self, tag: &str, body: &[u8]) -> Option<u32> {
        let in_tag = ["salt/job/", "salt/run/", "salt/wheel/"]
            .iter()
            .find_map(|prefix| tag.strip_prefix(prefix))
            .and_then(|rest| rest.split('/').next())
            .map(str::as_bytes);
        let jid =
            in_tag.or_else(|| msgpack::peek(body.get(tag.len() + 2..)?, &["data", "__pub_jid"]))?;
        self.depths.iter().find_map(|depths| depths.get(jid).copied())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_storm_passes_at_once_and_a_loop_is_reported_once_and_paced() {
        let (mut reactor, start) = (Reactor::default(), Instant::now());
        let storm: Vec<_> =
            (0..501).map(|_| reactor.admit("start", Bytes::new(), None, 500, start)).collect();
        assert_eq!(
            (std::iter::from_fn(|| reactor.next(start)).count(), &storm[500]),
            (500, &Admission::Dropped)
        );
        (0..500).for_each(|_| reactor.finished(0));

        let (mut reports, mut turns) = (0, 0);
        reactor.admit("start", Bytes::new(), None, 500, start);
        for now in (0..5000).map(|millisecond| start + Duration::from_millis(millisecond)) {
            let Some(trigger) = reactor.next(now) else { continue };
            turns += 1;
            reactor.started(turns.to_string().as_bytes(), trigger.depth);
            reactor.finished(0);
            reports += u32::from(
                reactor.admit(&format!("salt/job/{turns}/ret/web"), Bytes::new(), None, 500, now)
                    == Admission::LoopBegins,
            );
        }
        assert_eq!((reports, turns), (1, LOOP_DEPTH + 5));
    }
}
