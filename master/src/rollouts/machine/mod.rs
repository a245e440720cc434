//! One rollout, as a state machine without I/O: reports and the time go in, and instructions and
//! events come out.
//!
//! The machine remembers no list of changes. A *check* asks a member to compare what it should have
//! with what it last started with. A member is *owed* a *turn*, in which it applies the change and
//! restarts, until it reports that the two agree.

mod advance;
mod checks;
mod conditions;
mod events;
mod holds;
mod progress;
mod reports;
mod rollout;
mod targeting;
#[cfg(test)]
mod tests;
mod turns;

pub(super) use conditions::{Conditions, DownFor};
pub(super) use events::RolloutEvent;
pub(super) use progress::{Check, Instruction, InstructionKind, Phase, Progress, Turn};
pub(super) use reports::MemberReport;
pub(super) use rollout::{Hold, Rollout};
