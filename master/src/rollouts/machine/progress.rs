//! Where one member stands in a rollout.

use std::time::Duration;

use jiff::Timestamp;
use saltern_protocol::MemberState;

#[derive(Clone, Default)]
pub(crate) struct Progress {
    pub(crate) phase: Phase,
    /// Why the member is in this phase, in words for an operator.
    pub(crate) reason: String,
    /// The digest of all that the member should have, from its last check. It is empty if unknown.
    pub(crate) revision: String,
    /// Whether a failed turn has left the service down.
    pub(crate) is_down: bool,
    /// Whether the member's last turn failed. Such a member goes first, to try out the mend.
    pub(crate) has_failed: bool,
    /// Whether the member failed but has nothing to try again, because its watched files were put
    /// back too.
    pub(crate) is_reverted: bool,
    /// Whether the rollout goes on though the member's last turn failed.
    pub(crate) is_tolerated: bool,
    pub(crate) group: Group,
    /// The number of turns that found other files than the check before them.
    pub(crate) stale_turns: u8,
    /// Whether the member's key was deleted or replaced after its job began. The job was not meant
    /// for the next holder of the id.
    pub(crate) has_lost_key: bool,
    /// When the target stopped matching the member.
    pub(crate) untargeted_since: Option<Timestamp>,
    pub(crate) check: Check,
    pub(crate) seen: Seen,
    /// Whether the member was up and targeted when the rollout last looked at it.
    pub(crate) took_part: bool,
    /// What stood in the way of the member's turn, when that was last tried.
    pub(crate) waits_for: Obstacle,
}

/// A member's value of the tag or grain of `spread_by`. Turns are taken in this order.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Group {
    Named(String),
    None,
    #[default]
    Unknown,
}

/// Why a rollout has a member down. If several rollouts have, the greatest reason counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DownFor {
    Failure,
    Turn,
}

/// What a rollout knows of a member from outside. It looks again whenever any of this changes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Seen {
    pub(crate) is_up: bool,
    pub(crate) is_expected: bool,
    pub(crate) has_turn_elsewhere: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Obstacle {
    #[default]
    None,
    /// The member has a turn in another rollout.
    OtherRollout,
    /// The nodegroup of this name cannot spare the member.
    Nodegroup(String),
}

/// Members take their turns in this order, and by their groups and ids within it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Rank {
    DownAndFailed,
    Down,
    Failed,
    Other,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) enum Phase {
    /// The member runs on the files that it should have.
    #[default]
    Current,
    /// The member waits for a turn.
    Owed,
    /// The member's files do not render.
    Broken,
    Turn(Turn),
    /// The member's last turn failed.
    Failed,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Turn {
    pub(crate) ticket: u64,
    /// How long the member waits before it begins, for the splay.
    pub(crate) delay: Duration,
    pub(crate) is_overdue: bool,
    /// The number that the rollout had when this turn began.
    pub(crate) rollout_number: u64,
    pub(crate) deadline: Timestamp,
    /// When the member was last sent this turn. With `None`, the next advance sends it.
    pub(crate) last_sent: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Check {
    #[default]
    Due,
    Sent {
        ticket: u64,
        at: Timestamp,
        urgency: Urgency,
    },
    Done(Timestamp),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Urgency {
    /// Something may have changed, so turns wait for the report.
    Awaited,
    /// Something may have changed, but the member has let its deadline pass.
    Late,
    /// Nothing is known to have changed.
    Routine,
}

/// What a member is told to do. Its report counts only if it quotes the ticket.
#[derive(Debug)]
pub(crate) enum Instruction {
    Check { ticket: u64 },
    Turn { ticket: u64, revision: String, delay: Duration },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum InstructionKind {
    Check,
    Turn,
}

impl Instruction {
    pub(crate) fn ticket(&self) -> u64 {
        match *self {
            Self::Check { ticket } | Self::Turn { ticket, .. } => ticket,
        }
    }

    pub(crate) fn kind(&self) -> InstructionKind {
        match self {
            Self::Check { .. } => InstructionKind::Check,
            Self::Turn { .. } => InstructionKind::Turn,
        }
    }
}

impl Check {
    /// Whether the check is still to be sent, or is one whose report turns wait for.
    pub(crate) fn is_pending(self) -> bool {
        matches!(self, Self::Due | Self::Sent { urgency: Urgency::Awaited, .. })
    }

    pub(crate) fn is_late(self) -> bool {
        matches!(self, Self::Sent { urgency: Urgency::Late, .. })
    }

    pub(super) fn is_done(self) -> bool {
        matches!(self, Self::Done(_))
    }
}

impl Progress {
    pub(crate) fn is_targeted(&self) -> bool {
        self.untargeted_since.is_none() && !self.has_lost_key
    }

    pub(super) fn takes_part(&self) -> bool {
        self.is_targeted() && self.seen.is_up
    }

    /// Whether turns wait for this member's check, if its rollout has checks.
    pub(super) fn awaits_check(&self) -> bool {
        self.check.is_pending() && !self.is_in_turn() && self.takes_part()
    }

    /// Says whether the member is in a turn, or a failed turn has left it down.
    pub(crate) fn down_for(&self) -> Option<DownFor> {
        if self.is_in_turn() {
            Some(DownFor::Turn)
        } else {
            self.is_down.then_some(DownFor::Failure)
        }
    }

    pub(crate) fn rank(&self) -> Rank {
        match (self.is_down, self.has_failed) {
            (true, true) => Rank::DownAndFailed,
            (true, false) => Rank::Down,
            (false, true) => Rank::Failed,
            (false, false) => Rank::Other,
        }
    }

    /// Returns the state that an operator is shown, for a member that is `seen` so.
    pub(crate) fn state(&self, seen: Seen, has_checks: bool) -> MemberState {
        let is_unchecked = has_checks && self.check.is_pending();
        match &self.phase {
            Phase::Turn(turn) if turn.is_overdue => MemberState::Overdue,
            Phase::Turn(_) => MemberState::Updating,
            Phase::Failed => MemberState::Failed,
            Phase::Broken => MemberState::Broken,
            Phase::Owed if self.has_lost_key => MemberState::Skipped,
            _ if self.untargeted_since.is_some() => MemberState::Skipped,
            _ if !seen.is_up && seen.is_expected => MemberState::Checking,
            phase if !seen.is_up && (is_unchecked || *phase == Phase::Owed) => MemberState::Skipped,
            Phase::Current if self.check.is_late() => MemberState::Skipped,
            _ if is_unchecked => MemberState::Checking,
            Phase::Owed => MemberState::Owed,
            Phase::Current => MemberState::Current,
        }
    }

    /// Makes the member current, and forgets its failures.
    pub(super) fn clear(&mut self) {
        self.phase = Phase::Current;
        self.reason.clear();
        self.is_down = false;
        self.has_failed = false;
        self.is_reverted = false;
        self.is_tolerated = false;
        self.stale_turns = 0;
    }

    /// The next report of a member that has yet to be checked may be about an aborted change. With
    /// no revision to compare it to, that report cannot pass for a newer change.
    pub(super) fn forget_unchecked_revision(&mut self) {
        if !self.is_in_turn() && !self.check.is_done() {
            self.revision.clear();
        }
    }

    /// Whether the two are the same in all that outlives the master.
    pub(super) fn is_stored_like(&self, other: &Self) -> bool {
        let phase = |member: &Self| match &member.phase {
            Phase::Turn(turn) => Phase::Turn(Turn { last_sent: None, ..turn.clone() }),
            phase => phase.clone(),
        };
        let flags = |member: &Self| {
            [
                member.is_down,
                member.has_failed,
                member.is_reverted,
                member.has_lost_key,
                member.is_tolerated,
            ]
        };
        phase(self) == phase(other)
            && flags(self) == flags(other)
            && self.stale_turns == other.stale_turns
            && self.reason == other.reason
            && self.revision == other.revision
    }

    /// Whether this member keeps any further turn from beginning.
    pub(crate) fn is_blocker(&self) -> bool {
        match &self.phase {
            Phase::Broken => true,
            Phase::Failed => !self.is_tolerated,
            Phase::Turn(turn) => turn.is_overdue,
            Phase::Current | Phase::Owed => false,
        }
    }

    pub(super) fn is_tolerated_failure(&self) -> bool {
        self.phase == Phase::Failed && self.is_tolerated
    }

    /// Returns the instruction with this ticket, if the member has yet to report on it.
    pub(crate) fn open_instruction(&self, ticket: u64) -> Option<Instruction> {
        match (self.turn(), self.check) {
            (Some(turn), _) if turn.ticket == ticket => self.turn_instruction(),
            (_, Check::Sent { ticket: sent, .. }) if sent == ticket => {
                Some(Instruction::Check { ticket })
            }
            _ => None,
        }
    }

    pub(super) fn turn_instruction(&self) -> Option<Instruction> {
        self.turn().map(|turn| Instruction::Turn {
            ticket: turn.ticket,
            revision: self.revision.clone(),
            delay: turn.delay,
        })
    }

    pub(super) fn turn(&self) -> Option<&Turn> {
        if let Phase::Turn(turn) = &self.phase { Some(turn) } else { None }
    }

    pub(super) fn is_in_turn(&self) -> bool {
        self.turn().is_some()
    }

    /// Whether the member is in a turn, and within its deadline.
    pub(super) fn is_working(&self) -> bool {
        self.turn().is_some_and(|turn| !turn.is_overdue)
    }

    /// Makes the next advance send the member its turn again, if it is in one.
    pub(super) fn resend_turn(&mut self) {
        if let Phase::Turn(turn) = &mut self.phase {
            turn.last_sent = None;
        }
    }
}
