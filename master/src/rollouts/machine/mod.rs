//! One rollout, as a state machine without I/O: reports and the time go in, and instructions and
//! events come out.
//!
//! The machine remembers no list of changes. A *check* asks a member to compare what it should have
//! with what it last started with. A member is *owed* a *turn*, in which it applies the change and
//! restarts, until it reports that the two agree.
//!
//! No step looks at every member. The [`roster`] keeps an [`index`] of those that matter to each
//! step, and what does concern them all is worked off in slices, as the [`backlog`].

mod advance;
mod backlog;
mod catch_up;
mod checks;
mod conditions;
mod events;
mod gates;
mod history;
mod holds;
mod index;
mod progress;
mod reports;
mod rollout;
mod roster;
mod targeting;
#[cfg(test)]
mod tests;
mod turns;

pub(super) use advance::Advance;
pub(super) use conditions::Conditions;
pub(super) use events::RolloutEvent;

pub(super) use index::Count;
pub(super) use progress::{
    DownFor, Group, Instruction, InstructionKind, Phase, Progress, Rank, Turn,
};
pub(super) use reports::MemberReport;
pub(super) use rollout::{History, Hold, Rollout};
pub(super) use roster::Roster;
