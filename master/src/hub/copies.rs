//! Holds back an event that other masters may have a copy of, until it is this master's turn.

use std::time::Instant;

use jiff::Timestamp;
use saltern_common::ipc::Effect;
use saltern_common::{Jid, MinionId};

use super::Hub;

/// Beyond this, an event is fired at once, and so perhaps twice.
const MAX_WAITING: usize = 10_000;

/// The effects of a request that has been answered.
pub(super) struct MaybeCopy {
    minion: MinionId,
    digest: u64,
    /// The jid that this master has given to a return that came without one.
    own_jid: Jid,
    effects: Vec<Effect>,
}

impl Hub {
    /// Returns the effects that are to be applied now.
    pub(super) fn hold_if_copied(
        &mut self,
        mut effects: Vec<Effect>,
        stamp: Timestamp,
        now: Instant,
    ) -> Vec<Effect> {
        let is_mark = |effect: &Effect| matches!(effect, Effect::SentToEachMaster { .. });
        let Some(at) = effects.iter().position(is_mark) else { return effects };
        if let Effect::SentToEachMaster { minion, digest, is_start } = effects.remove(at)
            && self.maybe_copies.len() < MAX_WAITING
            && let Some(wait) = self.parts.members.wait_for_copies(&minion, is_start)
        {
            let held = MaybeCopy {
                minion,
                digest,
                own_jid: Jid::at(stamp),
                effects: effects.split_off(at),
            };
            self.last_request += 1;
            self.maybe_copies.insert((now + wait, self.last_request), held);
        }
        effects
    }

    /// Fires or drops the events that are due by `time`. With no time, all are.
    pub(super) fn settle_copies(&mut self, time: Option<Instant>) {
        while let Some(first) = self.maybe_copies.first_entry()
            && time.is_none_or(|time| first.key().0 <= time)
        {
            let MaybeCopy { minion, digest, own_jid, effects } = first.remove();
            if self.parts.members.is_first_copy(&minion, digest) {
                self.apply_effects(effects, None, None);
            } else if effects.iter().any(|effect| is_return_of(effect, &own_jid)) {
                self.remove_from_job_cache(&own_jid, Instant::now());
            }
        }
    }
}

fn is_return_of(effect: &Effect, job: &Jid) -> bool {
    matches!(effect, Effect::FireReturn { jid, .. } if jid == job)
}
