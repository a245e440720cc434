//! Events that a minion with a list of masters sends to each of them.
//!
//! The masters that may have a copy take turns, in the order of their names. The first fires its
//! copy and tells the others, and each of those then drops its own. So the event is not lost with
//! any one master.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use saltern_common::MinionId;

use super::Members;
use crate::format::v1::cluster::messages::Message;

/// How long each master waits for the one before it.
const TURN: Duration = Duration::from_millis(500);
/// The copies of one event come within this time.
const WINDOW: Duration = Duration::from_secs(10);
const MAX_PER_MINION: usize = 1000;

/// The events that other masters have fired, and of which no copy has come here yet.
#[derive(Default)]
pub(super) struct Copies(HashMap<MinionId, Vec<(u64, Instant)>>);

impl Copies {
    fn add(&mut self, minion: MinionId, digest: u64, now: Instant) {
        let fired = self.0.entry(minion).or_default();
        if fired.len() < MAX_PER_MINION {
            fired.push((digest, now));
        }
    }

    /// Each event that was fired stands for one copy, so an event that is repeated fires again.
    fn take(&mut self, minion: &MinionId, digest: u64) -> bool {
        let Some(fired) = self.0.get_mut(minion) else { return false };
        fired.extract_if(.., |(known, _)| *known == digest).next().is_some()
    }

    pub(super) fn forget(&mut self, minion: &MinionId) {
        self.0.remove(minion);
    }

    pub(super) fn expire(&mut self, now: Instant) {
        self.0.retain(|_, fired| {
            fired.retain(|(_, at)| now < *at + WINDOW);
            !fired.is_empty()
        });
    }
}

impl Members {
    /// Returns how long to wait before asking [`is_first_copy`](Self::is_first_copy), or `None` if
    /// no other master can have a copy. At a minion's start, its other masters are not known yet.
    pub(crate) fn wait_for_copies(&self, minion: &MinionId, is_start: bool) -> Option<Duration> {
        let peers = self.peers.as_ref()?;
        let others = if is_start {
            peers.linked_names()
        } else {
            let locations = self.jobs.locations.borrow();
            let others: Vec<_> = locations.of(minion).map(|(name, _)| name.to_owned()).collect();
            let is_here = self.jobs.connected_here_since(minion).is_some();
            let has_several = others.len() > 1 || (is_here && !others.is_empty());
            has_several.then_some(others)?
        };
        Some(TURN * others.iter().filter(|name| **name < peers.name).count() as u32)
    }

    /// Says whether this master is to fire the event, and if so tells the others.
    pub(crate) fn is_first_copy(&self, minion: &MinionId, digest: u64) -> bool {
        let is_first = !self.copies.borrow_mut().take(minion, digest);
        if is_first && let Some(peers) = &self.peers {
            peers.broadcast(&Message::Fired { minion: minion.clone(), digest });
        }
        is_first
    }

    pub(crate) fn fired_elsewhere(&self, minion: MinionId, digest: u64) {
        self.copies.borrow_mut().add(minion, digest, Instant::now());
    }
}
