//! Who is here, who has said that they would not be, and who has failed. This does no I/O.

mod stored;

pub(crate) use stored::new_leave;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_common::ipc::Notice;
use saltern_protocol::{MemberStatus, Presence};

/// A leave comes by another connection than the one that closes, and may be a little behind.
const BENEFIT_OF_DOUBT: Duration = Duration::from_millis(400);
const USUAL_LEAVE: Duration = Duration::from_secs(600);
const LONGEST_LEAVE: Duration = Duration::from_secs(366 * 86400);
const MAX_REASON: usize = 256;
/// Each change of status fires an event, so one advance makes only this many.
const CHANGES_AT_ONCE: usize = 200;

#[derive(Default)]
pub(super) struct Table {
    members: BTreeMap<MinionId, Entry>,
    /// The members whose status has changed since this was last taken, and their earlier status.
    changes: Vec<(MemberStatus, Presence)>,
    /// The members that have changed in any way since this was last taken.
    touched: Vec<MinionId>,
    /// When the passing of time next changes each member that it can change.
    timers: BTreeSet<(Timestamp, MinionId)>,
    /// The members that had yet to be heard from when the master started.
    awaited: Vec<MinionId>,
}

#[derive(Default)]
struct Entry {
    status: Presence,
    since: Option<Timestamp>,
    leave: Option<Leave>,
    tags: BTreeMap<String, String>,
    /// What the minion's own clock said when it last came back, in seconds.
    returned_at: i64,
    link: LinkState,
    /// The time under which the member is in `timers`.
    timer: Option<Timestamp>,
}

#[derive(Clone, Debug)]
pub(super) struct Leave {
    taken: Timestamp,
    pub(super) reason: Option<String>,
    /// A permanent leave has no such time.
    pub(super) expected_back: Option<Timestamp>,
}

/// The state of a member's connection to the publish port.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum LinkState {
    Up,
    Closed(Timestamp),
    Down,
    /// The master has started, and has yet to hear from the minion.
    #[default]
    Awaited,
}

impl Leave {
    pub(super) fn new(notice: Notice, now: Timestamp) -> Self {
        let longest = LONGEST_LEAVE.as_secs_f64();
        let length = notice
            .seconds
            .and_then(|seconds| Duration::try_from_secs_f64(seconds.clamp(f64::MIN, longest)).ok())
            .unwrap_or(USUAL_LEAVE);
        Self {
            taken: now,
            reason: notice
                .reason
                .filter(|reason| !reason.is_empty())
                .map(|reason| reason.chars().take(MAX_REASON).collect()),
            expected_back: (!notice.permanent).then(|| now + length),
        }
    }
}

impl Table {
    /// A connection that was `opened` before a leave is no return from it.
    pub(super) fn connected(
        &mut self,
        id: &MinionId,
        opened: Timestamp,
        minion_clock: i64,
        now: Timestamp,
    ) {
        self.change(id, now, |member| {
            // If only the master went away, the leave is still to come.
            let never_left =
                member.link == LinkState::Awaited && member.status == Presence::Leaving;
            member.leave.take_if(|leave| leave.taken <= opened && !never_left);
            member.link = LinkState::Up;
            member.returned_at = minion_clock;
        });
    }

    pub(super) fn disconnected(&mut self, id: &MinionId, now: Timestamp) {
        self.change(id, now, |member| member.link = LinkState::Closed(now));
    }

    /// The master that had the member is gone, or has let it go. That says nothing of the member.
    pub(super) fn await_return(&mut self, id: &MinionId, now: Timestamp) {
        if self.members.get(id).is_some_and(|member| member.link == LinkState::Up) {
            self.change(id, now, |member| member.link = LinkState::Awaited);
            self.awaited.push(id.clone());
        }
    }

    pub(super) fn returned_at(&self, id: &MinionId) -> i64 {
        self.members.get(id).map_or(0, |member| member.returned_at)
    }

    pub(super) fn leave(&mut self, id: &MinionId, notice: Notice, now: Timestamp) {
        self.change(id, now, |member| member.leave = Some(Leave::new(notice, now)));
    }

    /// The plain notice of a minion that stops must not replace a leave that an operator gave it.
    pub(super) fn announce(
        &mut self,
        id: &MinionId,
        notice: Notice,
        minion_clock: i64,
        now: Timestamp,
    ) {
        let member = self.members.get(id);
        let is_old = member.is_some_and(|member| minion_clock < member.returned_at);
        let has_leave = member
            .and_then(|member| member.leave.as_ref())
            .is_some_and(|leave| leave.expected_back.is_none_or(|back| back > now));
        let keeps_leave = has_leave && notice.seconds.is_none() && !notice.permanent;
        if !is_old && !keeps_leave {
            self.leave(id, notice, now);
        }
    }

    pub(super) fn cancel_leave(&mut self, id: &MinionId, now: Timestamp) {
        self.change(id, now, |member| member.leave = None);
    }

    pub(super) fn set_tags(
        &mut self,
        id: &MinionId,
        tags: BTreeMap<String, String>,
        now: Timestamp,
    ) {
        self.change(id, now, |member| member.tags = tags);
    }

    pub(super) fn remove(&mut self, id: &MinionId) {
        if let Some(time) = self.members.remove(id).and_then(|member| member.timer) {
            self.timers.remove(&(time, id.clone()));
        }
        self.touched.push(id.clone());
    }

    /// Makes a slice of the changes that are due, and returns whether more may be.
    ///
    /// While the master `awaits_reconnects`, a minion that it has not heard from keeps its status.
    pub(super) fn advance(&mut self, now: Timestamp, awaits_reconnects: bool) -> bool {
        for _ in 0..CHANGES_AT_ONCE {
            let due =
                self.timers.first().filter(|(time, _)| *time <= now).map(|(_, id)| id.clone());
            let Some(id) = due.or_else(|| self.awaited.pop_if(|_| !awaits_reconnects)) else {
                return false;
            };
            let is_gone = match self.members.get(&id).map(|member| member.link) {
                None => continue,
                Some(LinkState::Awaited) => !awaits_reconnects,
                Some(LinkState::Closed(at)) => now >= at + BENEFIT_OF_DOUBT,
                Some(LinkState::Up | LinkState::Down) => false,
            };
            self.change(&id, now, |member| {
                if is_gone {
                    member.link = LinkState::Down;
                }
            });
        }
        true
    }

    pub(super) fn take_touched(&mut self) -> Vec<MinionId> {
        std::mem::take(&mut self.touched)
    }

    pub(super) fn ids(&self) -> impl Iterator<Item = &MinionId> {
        self.members.keys()
    }

    pub(super) fn status(&self, id: &MinionId) -> Presence {
        self.members.get(id).map(|member| member.status).unwrap_or_default()
    }

    pub(super) fn take_changes(&mut self) -> Vec<(MemberStatus, Presence)> {
        std::mem::take(&mut self.changes)
    }

    pub(super) fn describe(&self, id: &MinionId) -> MemberStatus {
        self.members
            .get(id)
            .map_or_else(|| Entry::default().describe(id), |member| member.describe(id))
    }

    /// Whether the member is alive, and its connection shows that.
    pub(super) fn is_up(&self, id: &MinionId) -> bool {
        self.members
            .get(id)
            .is_some_and(|member| member.status == Presence::Alive && member.link == LinkState::Up)
    }

    pub(super) fn present(&self) -> impl Iterator<Item = &MinionId> {
        self.members.iter().filter(|(_, member)| member.status.is_present()).map(|(id, _)| id)
    }

    fn change(&mut self, id: &MinionId, now: Timestamp, change: impl FnOnce(&mut Entry)) {
        let member = self
            .members
            .entry(id.clone())
            .or_insert_with(|| Entry { link: LinkState::Down, ..Entry::default() });
        change(member);
        if let Some(before) = member.settle(now) {
            self.changes.push((member.describe(id), before));
        }
        if let Some(time) = member.timer {
            self.timers.remove(&(time, id.clone()));
        }
        member.timer = member.next_change(now);
        self.timers.extend(member.timer.map(|time| (time, id.clone())));
        self.touched.push(id.clone());
    }
}

impl Entry {
    /// Returns when time alone may change the member, which was last settled at `settled`.
    fn next_change(&self, settled: Timestamp) -> Option<Timestamp> {
        let doubt_ends = match self.link {
            LinkState::Closed(at) => Some(at + BENEFIT_OF_DOUBT),
            _ => None,
        };
        let leave_ends = self.leave.as_ref().and_then(|leave| leave.expected_back);
        doubt_ends.into_iter().chain(leave_ends.filter(|back| *back > settled)).min()
    }

    /// Works out the status, and returns the earlier one if that has changed.
    fn settle(&mut self, now: Timestamp) -> Option<Presence> {
        let is_present = match self.link {
            LinkState::Up => true,
            LinkState::Closed(_) => self.status == Presence::Alive && self.leave.is_none(),
            LinkState::Down => false,
            LinkState::Awaited => self.status.is_present(),
        };
        let is_due = self
            .leave
            .as_ref()
            .and_then(|leave| leave.expected_back)
            .is_some_and(|back| now >= back);
        let is_overdue =
            is_due && (self.link != LinkState::Awaited || self.status == Presence::Failed);
        // A member that is still here when its leave ends never went.
        self.leave.take_if(|_| is_overdue && is_present);
        let status = match &self.leave {
            None if is_present => Presence::Alive,
            Some(_) if is_present => Presence::Leaving,
            None if self.status == Presence::None => Presence::None,
            Some(Leave { expected_back: None, .. }) => Presence::Left,
            Some(_) if !is_overdue => Presence::Offline,
            _ => Presence::Failed,
        };
        if status == self.status {
            return None;
        }
        self.since = Some(now);
        Some(std::mem::replace(&mut self.status, status))
    }

    fn describe(&self, id: &MinionId) -> MemberStatus {
        MemberStatus {
            id: id.clone(),
            status: self.status,
            since: self.since,
            reason: self.leave.as_ref().and_then(|leave| leave.reason.clone()),
            expected_back: self.leave.as_ref().and_then(|leave| leave.expected_back),
            connected: self.link == LinkState::Up,
            tags: self.tags.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step is a second after the one before.
    fn statuses(steps: &str) -> String {
        let mut table = Table::default();
        let id = MinionId::parse("web").unwrap();
        let mut seen = Vec::new();
        let notice = || Notice { seconds: Some(3.5), ..Notice::default() };
        for (step, second) in steps.split(' ').zip(1..) {
            let now = Timestamp::from_second(second).unwrap();
            for action in step.split('+') {
                match action {
                    "connect" => table.connected(&id, now, second, now),
                    "close" => table.disconnected(&id, now),
                    "leave" => table.announce(&id, notice(), second, now),
                    "old-leave" => table.announce(&id, notice(), 1, now),
                    "retire" => table.leave(&id, Notice { permanent: true, ..notice() }, now),
                    "stop" => table.announce(&id, Notice::default(), second, now),
                    "restart" => table = Table::unpack(table.pack(), Vec::new()),
                    _ => {}
                }
            }
            table.advance(now, step != "grace-ends");
            seen.extend(table.take_changes().iter().map(|(member, _)| member.status.name()));
        }
        seen.join(" ")
    }

    #[test]
    fn each_history_gives_its_statuses() {
        for (steps, expected) in [
            ("connect close wait connect", "alive failed alive"),
            ("connect leave close connect", "alive leaving offline alive"),
            ("connect close+leave wait", "alive offline"),
            ("connect leave close wait wait wait", "alive leaving offline failed"),
            ("connect leave wait wait wait wait", "alive leaving alive"),
            ("connect close connect old-leave close wait", "alive failed"),
            ("connect retire stop close wait", "alive leaving left"),
            ("connect restart wait wait connect grace-ends", "alive"),
            ("connect restart wait grace-ends", "alive failed"),
            ("connect leave restart connect", "alive leaving"),
            (
                "connect leave+close restart wait wait wait wait connect",
                "alive leaving offline alive",
            ),
        ] {
            assert_eq!(statuses(steps), expected, "{steps}");
        }
    }
}
