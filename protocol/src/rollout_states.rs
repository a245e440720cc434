//! The states of a rollout and of its members, which an answer gives by name.

/// What [`RolloutStatus::state`](crate::RolloutStatus::state) names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RolloutState {
    /// The master does not know yet whether any member needs a turn.
    Checking,
    Running,
    /// An operator, a failure or a fault has stopped the turns.
    Paused,
    /// An operator has given up on the present change.
    Aborted,
    Done,
    /// The answer is that of a dry run.
    Preview,
}

impl RolloutState {
    const ALL: [Self; 6] =
        [Self::Checking, Self::Running, Self::Paused, Self::Aborted, Self::Done, Self::Preview];

    pub fn name(self) -> &'static str {
        match self {
            Self::Checking => "checking",
            Self::Running => "running",
            Self::Paused => "paused",
            Self::Aborted => "aborted",
            Self::Done => "done",
            Self::Preview => "preview",
        }
    }

    /// Returns `None` for an unknown name, which a newer master may send.
    pub fn parse(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|state| state.name() == name)
    }
}

/// What [`RolloutMember::state`](crate::RolloutMember::state) names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum MemberState {
    /// The member has yet to say whether it needs a turn.
    Checking,
    /// The member runs on the files that it should have.
    Current,
    /// The member waits for its turn.
    Owed,
    /// The member is in its turn.
    Updating,
    /// The member is away, silent or no longer targeted, and the rollout goes on without it.
    Skipped,
    /// The member's turn has failed.
    Failed,
    /// The member has not reported on its turn by the deadline.
    Overdue,
    /// The member's files do not render.
    Broken,
}

impl MemberState {
    const ALL: [Self; 8] = [
        Self::Checking,
        Self::Current,
        Self::Owed,
        Self::Updating,
        Self::Skipped,
        Self::Failed,
        Self::Overdue,
        Self::Broken,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Checking => "checking",
            Self::Current => "current",
            Self::Owed => "owed",
            Self::Updating => "updating",
            Self::Skipped => "skipped",
            Self::Failed => "failed",
            Self::Overdue => "overdue",
            Self::Broken => "broken",
        }
    }

    /// Returns `None` for an unknown name, which a newer master may send.
    pub fn parse(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|state| state.name() == name)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_released_name_of_a_rollout_state_is_parsed_and_no_other() {
        let names = ["checking", "running", "paused", "aborted", "done", "preview"];
        assert_eq!(names.map(RolloutState::parse), RolloutState::ALL.map(Some));
        assert_eq!(RolloutState::parse("owed"), None);
    }

    #[test]
    fn each_released_name_of_a_member_state_is_parsed_and_no_other() {
        let names =
            ["checking", "current", "owed", "updating", "skipped", "failed", "overdue", "broken"];
        assert_eq!(names.map(MemberState::parse), MemberState::ALL.map(Some));
        assert_eq!(MemberState::parse("done"), None);
    }
}
