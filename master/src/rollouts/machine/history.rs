//! The latest changes that a rollout has carried, and how each went.

use jiff::Timestamp;
use saltern_common::text::shortened;
use saltern_protocol::PastRollout;

use super::events::{RolloutEvent, RolloutStep};
use super::rollout::Rollout;

const MAX_ENTRIES: usize = 20;
const MAX_CAUSE_CHARS: usize = 200;

impl Rollout {
    pub(crate) fn add_to_history(&mut self, event: &RolloutEvent, now: Timestamp) {
        let entries = &mut self.history.0;
        if event.step == RolloutStep::Started {
            entries.drain(..entries.len().saturating_sub(MAX_ENTRIES - 1));
            entries.push(PastRollout {
                rollout: self.number,
                user: self.asked_by.take(),
                cause: String::new(),
                started: now,
                ended: None,
                result: "open".into(),
                healthy: 0,
                failed: 0,
            });
        }
        let Some(latest) = entries.last_mut() else { return };
        match event.step {
            RolloutStep::Turn if latest.cause.is_empty() => {
                latest.cause = shortened(&event.reason, MAX_CAUSE_CHARS);
            }
            RolloutStep::Healthy => latest.healthy += 1,
            RolloutStep::Failed => latest.failed += 1,
            RolloutStep::Done | RolloutStep::Aborted | RolloutStep::Superseded
                if latest.ended.is_none() =>
            {
                latest.ended = Some(now);
                latest.result = event.step.name().into();
            }
            _ => {}
        }
    }
}
