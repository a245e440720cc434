//! Where one member stands in a rollout.

use std::time::Duration;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::machine::Question;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Member {
    pub(super) phase: Phase,
    pub(super) reason: String,
    /// Stands for all that it should have.
    pub(super) revision: String,
    /// A turn has failed, and left its service down.
    pub(super) is_down: bool,
    /// It went first and failed, so it goes first again.
    pub(super) has_failed: bool,
    /// It failed, and has nothing to try again, since its watched files were put back too.
    pub(super) is_reverted: bool,
    pub(super) stale_turns: u8,
    #[serde(skip)]
    pub(super) check: Check,
    #[serde(skip)]
    pub(super) was_up: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Phase {
    #[default]
    Current,
    Owed,
    /// Its files do not render.
    Broken,
    Turn(Turn),
    Failed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Turn {
    pub(super) token: u64,
    pub(super) delay: Duration,
    pub(super) is_overdue: bool,
    pub(super) rollout: u64,
    pub(super) deadline: Timestamp,
    #[serde(skip)]
    pub(super) asked: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Check {
    #[default]
    Due,
    /// Turns do not wait for one in the background.
    Asked {
        ticket: u64,
        at: Timestamp,
        is_in_background: bool,
    },
    Done(Timestamp),
}

impl Check {
    /// Whether turns wait for it.
    pub(super) fn is_pending(self) -> bool {
        matches!(self, Self::Due | Self::Asked { is_in_background: false, .. })
    }
}

impl Member {
    pub(super) fn turn_question(&self) -> Option<Question> {
        self.turn().map(|turn| Question::Turn {
            token: turn.token,
            revision: self.revision.clone(),
            delay: turn.delay,
        })
    }

    pub(super) fn turn(&self) -> Option<&Turn> {
        if let Phase::Turn(turn) = &self.phase { Some(turn) } else { None }
    }
}
