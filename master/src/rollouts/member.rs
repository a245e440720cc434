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
    /// Its key was deleted or replaced after its job began. The next holder of its id was not meant.
    #[serde(default)]
    pub(super) has_lost_key: bool,
    /// Since when the target has not matched it.
    #[serde(skip)]
    pub(super) missing_since: Option<Timestamp>,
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
    Asked {
        ticket: u64,
        at: Timestamp,
        urgency: Urgency,
    },
    Done(Timestamp),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Urgency {
    /// Something may have changed, so turns wait for the answer.
    Awaited,
    /// Something may have changed, but the member has let its deadline pass.
    Late,
    /// Nothing is known to have changed.
    Routine,
}

impl Check {
    /// Whether turns wait for it.
    pub(super) fn is_pending(self) -> bool {
        matches!(self, Self::Due | Self::Asked { urgency: Urgency::Awaited, .. })
    }

    pub(super) fn is_late(self) -> bool {
        matches!(self, Self::Asked { urgency: Urgency::Late, .. })
    }
}

impl Member {
    pub(super) fn is_targeted(&self) -> bool {
        self.missing_since.is_none() && !self.has_lost_key
    }

    /// The question that it has been asked under this ticket, and has yet to answer.
    pub(super) fn open_question(&self, ticket: u64) -> Option<Question> {
        match (self.turn(), self.check) {
            (Some(turn), _) if turn.token == ticket => self.turn_question(),
            (_, Check::Asked { ticket: asked, .. }) if asked == ticket => {
                Some(Question::Check { ticket })
            }
            _ => None,
        }
    }

    /// Whether no further turn may begin because of it.
    pub(super) fn is_obstacle(&self) -> bool {
        matches!(
            self.phase,
            Phase::Broken | Phase::Failed | Phase::Turn(Turn { is_overdue: true, .. })
        )
    }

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
