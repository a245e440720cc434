//! Where one member stands in a rollout.

use std::time::Duration;

use jiff::Timestamp;

#[derive(Default)]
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
    /// The number of turns that found other files than the check before them.
    pub(crate) stale_turns: u8,
    /// Whether the member's key was deleted or replaced after its job began. The job was not meant
    /// for the next holder of the id.
    pub(crate) has_lost_key: bool,
    /// When the target stopped matching the member.
    pub(crate) untargeted_since: Option<Timestamp>,
    pub(crate) check: Check,
    /// Whether the member was up and targeted when the rollout last advanced.
    pub(crate) took_part: bool,
}

#[derive(Debug, Default, PartialEq)]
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

#[derive(Debug, PartialEq)]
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

    /// Whether this member keeps any further turn from beginning.
    pub(crate) fn is_blocker(&self) -> bool {
        matches!(
            self.phase,
            Phase::Broken | Phase::Failed | Phase::Turn(Turn { is_overdue: true, .. })
        )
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
