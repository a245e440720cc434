//! The steps of a rollout, which are logged, counted and fired on the event bus.

use saltern_common::MinionId;

use super::progress::Progress;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RolloutStep {
    Started,
    Turn,
    Healthy,
    Failed,
    Overdue,
    Broken,
    Superseded,
    Promotable,
    Promoted,
    Paused,
    Resumed,
    Aborted,
    Done,
}

impl RolloutStep {
    /// Returns the last part of the event's tag, which is also the label of the metric.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Started => "started",
            Self::Turn => "turn",
            Self::Healthy => "healthy",
            Self::Failed => "failed",
            Self::Overdue => "overdue",
            Self::Broken => "broken",
            Self::Superseded => "superseded",
            Self::Promotable => "promotable",
            Self::Promoted => "promoted",
            Self::Paused => "paused",
            Self::Resumed => "resumed",
            Self::Aborted => "aborted",
            Self::Done => "done",
        }
    }

    pub(crate) fn is_error(self) -> bool {
        matches!(self, Self::Failed | Self::Overdue | Self::Broken)
    }
}

/// A step that a rollout has taken.
#[derive(Debug)]
pub(crate) struct RolloutEvent {
    pub(crate) step: RolloutStep,
    /// The member that took the step, unless the rollout took it as a whole.
    pub(crate) member: Option<MinionId>,
    pub(crate) reason: String,
}

impl RolloutEvent {
    /// Makes an event that gives the member's present reason as its own.
    pub(super) fn of_member(step: RolloutStep, id: &MinionId, member: &Progress) -> Self {
        Self { step, member: Some(id.clone()), reason: member.reason.clone() }
    }
}
