//! What a rollout must know of all its members together, kept up to date as each one changes.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_protocol::MemberState;

use super::progress::{Check, Group, Obstacle, Phase, Progress, Rank};

/// A turn is sent again this often, in case a message was lost. A member runs each turn only once.
pub(super) const RESEND_INTERVAL: Duration = Duration::from_secs(15);
/// How long an unfinished member is kept after the target has stopped matching it.
pub(super) const GRACE_PERIOD: Duration = Duration::from_secs(600);

/// The kinds of members that are only counted.
#[derive(Clone, Copy)]
pub(crate) enum Count {
    /// Turns wait for their checks.
    Awaited,
    /// Those of the awaited whose report can be compared with an earlier one.
    AwaitedWithRevision,
    InTurn,
    HoldingSlot,
    Owed,
    /// They are in a turn, or are owed one and could take it.
    WithTurnLeft,
    NotKnownCurrent,
    /// A rollout that ended now would not have reached them.
    Unreached,
    /// They block the rollout, or are in a turn.
    Unfinished,
    /// They are owed a turn, and are connected or expected to be.
    Expected,
    ShownChecking,
    ShownUpdating,
    ShownOwed,
}

/// The kinds of members that are listed, by a time where the kind has one, and then by id.
#[derive(Clone, Copy)]
pub(super) enum List {
    Blocker,
    Tolerated,
    /// They are owed a turn or are in one, and their groups are not known.
    Ungrouped,
    Reverted,
    Down,
    /// The time is that at which a member that the target has lost is dropped.
    Untargeted,
    CheckDue,
    /// The time is that of the sending.
    CheckSent,
    /// The time is that of the report.
    CheckDone,
    /// The same, for members whose files do not render.
    CheckBroken,
    /// The time is that at which the turn must be sent again, or is overdue.
    Turn,
}

type Entry = (Timestamp, MinionId);
type Order = (Rank, Group);

#[derive(Default)]
pub(super) struct Index {
    counts: [usize; Count::ALL.len()],
    lists: [BTreeSet<Entry>; List::ALL.len()],
    /// The members that are ready for a turn, by what they wait for, in the order of their turns.
    ready: BTreeMap<Obstacle, BTreeSet<(Order, MinionId)>>,
}

/// Where one member is in the index. The default is nowhere.
#[derive(Default)]
pub(super) struct Places {
    counts: [bool; Count::ALL.len()],
    lists: [Option<Timestamp>; List::ALL.len()],
    ready: Option<(Obstacle, Order)>,
}

impl Count {
    const ALL: [Self; 13] = [
        Self::Awaited,
        Self::AwaitedWithRevision,
        Self::InTurn,
        Self::HoldingSlot,
        Self::Owed,
        Self::WithTurnLeft,
        Self::NotKnownCurrent,
        Self::Unreached,
        Self::Unfinished,
        Self::Expected,
        Self::ShownChecking,
        Self::ShownUpdating,
        Self::ShownOwed,
    ];

    fn has(self, member: &Progress, has_checks: bool) -> bool {
        let Progress { check, seen, .. } = *member;
        let is_owed = member.phase == Phase::Owed;
        let is_awaited = has_checks && member.awaits_check();
        match self {
            Self::Awaited => is_awaited,
            Self::AwaitedWithRevision => is_awaited && !member.revision.is_empty(),
            Self::InTurn => member.is_in_turn(),
            Self::HoldingSlot => {
                let is_left_down = member.is_down && seen.is_up && !member.is_tolerated_failure();
                member.is_in_turn() || is_left_down || seen.has_turn_elsewhere
            }
            Self::Owed => is_owed,
            Self::WithTurnLeft => member.is_in_turn() || (is_owed && member.takes_part()),
            Self::NotKnownCurrent => {
                // A member that has not been checked since an abort may be owed the aborted change.
                let is_unknown = has_checks && member.revision.is_empty();
                member.phase != Phase::Current || is_unknown || is_awaited
            }
            Self::Unreached => {
                let is_unchecked = has_checks && (check.is_pending() || check.is_late());
                is_owed || (is_unchecked && !member.is_tolerated_failure())
            }
            Self::Unfinished => {
                !is_owed && member.phase != Phase::Current && !member.is_tolerated_failure()
            }
            Self::Expected => is_owed && member.is_targeted() && seen.is_expected,
            Self::ShownChecking => member.state(seen, has_checks) == MemberState::Checking,
            Self::ShownUpdating => member.state(seen, has_checks) == MemberState::Updating,
            Self::ShownOwed => member.state(seen, has_checks) == MemberState::Owed,
        }
    }
}

impl List {
    const ALL: [Self; 11] = [
        Self::Blocker,
        Self::Tolerated,
        Self::Ungrouped,
        Self::Reverted,
        Self::Down,
        Self::Untargeted,
        Self::CheckDue,
        Self::CheckSent,
        Self::CheckDone,
        Self::CheckBroken,
        Self::Turn,
    ];

    /// Returns the time under which the member is listed, if it is.
    fn time_of(self, member: &Progress, has_checks: bool) -> Option<Timestamp> {
        let untimed = |is_listed: bool| is_listed.then_some(Timestamp::MIN);
        let can_be_checked = has_checks && member.takes_part() && !member.is_in_turn();
        let is_broken = member.phase == Phase::Broken;
        match (self, member.check) {
            (Self::Blocker, _) => untimed(member.is_blocker()),
            (Self::Tolerated, _) => untimed(member.is_tolerated_failure()),
            (Self::Ungrouped, _) => {
                let has_turn_left = member.phase == Phase::Owed || member.is_in_turn();
                untimed(has_turn_left && member.group == Group::Unknown)
            }
            (Self::Reverted, _) => untimed(member.is_reverted),
            (Self::Down, _) => untimed(member.down_for().is_some()),
            (Self::Untargeted, _) => {
                let since = member.untargeted_since.filter(|_| !member.is_working())?;
                let is_finished = member.phase == Phase::Current && !member.is_down;
                Some(if is_finished { Timestamp::MIN } else { since + GRACE_PERIOD })
            }
            (Self::CheckDue, Check::Due) => untimed(can_be_checked),
            (Self::CheckSent, Check::Sent { at, .. }) => Some(at),
            (Self::CheckDone, Check::Done(at)) => (can_be_checked && !is_broken).then_some(at),
            (Self::CheckBroken, Check::Done(at)) => (can_be_checked && is_broken).then_some(at),
            (Self::CheckDue | Self::CheckSent | Self::CheckDone | Self::CheckBroken, _) => None,
            (Self::Turn, _) => {
                let turn = member.turn()?;
                let resend = turn.last_sent.map_or(Timestamp::MIN, |sent| sent + RESEND_INTERVAL);
                Some(if turn.is_overdue { resend } else { resend.min(turn.deadline) })
            }
        }
    }
}

impl Places {
    pub(super) fn of(member: &Progress, has_checks: bool) -> Self {
        let is_checked = !has_checks || member.check.is_done();
        let is_ready = member.phase == Phase::Owed && member.takes_part() && is_checked;
        Self {
            counts: Count::ALL.map(|count| count.has(member, has_checks)),
            lists: List::ALL.map(|list| list.time_of(member, has_checks)),
            ready: is_ready
                .then(|| (member.waits_for.clone(), (member.rank(), member.group.clone()))),
        }
    }
}

impl Index {
    pub(super) fn count(&self, count: Count) -> usize {
        self.counts[count as usize]
    }

    pub(super) fn list(&self, list: List) -> impl DoubleEndedIterator<Item = &Entry> {
        self.lists[list as usize].iter()
    }

    /// Returns the first member in the order of turns, among those whose obstacle `is_gone`.
    pub(super) fn first_ready(&self, is_gone: impl Fn(&Obstacle) -> bool) -> Option<&MinionId> {
        let open = self.ready.iter().filter(|(obstacle, _)| is_gone(obstacle));
        open.filter_map(|(_, members)| members.first()).min().map(|(_, id)| id)
    }

    pub(super) fn update(&mut self, id: &MinionId, before: Places, after: Places) {
        for (index, count) in self.counts.iter_mut().enumerate() {
            match (before.counts[index], after.counts[index]) {
                (false, true) => *count += 1,
                (true, false) => *count -= 1,
                _ => {}
            }
        }
        for (index, list) in self.lists.iter_mut().enumerate() {
            if before.lists[index] == after.lists[index] {
                continue;
            }
            if let Some(time) = before.lists[index] {
                list.remove(&(time, id.clone()));
            }
            list.extend(after.lists[index].map(|time| (time, id.clone())));
        }
        if before.ready == after.ready {
            return;
        }
        if let Some((obstacle, rank)) = before.ready {
            self.ready.entry(obstacle).or_default().remove(&(rank, id.clone()));
        }
        if let Some((obstacle, rank)) = after.ready {
            self.ready.entry(obstacle).or_default().insert((rank, id.clone()));
        }
    }
}
