//! Who is here, who has said that they would not be, and who has failed. No I/O.

use std::collections::BTreeMap;
use std::time::Duration;

use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_common::ipc::Notice;
use serde::{Deserialize, Serialize};

use crate::control::protocol::{MemberStatus, Presence};

/// A leave comes by another connection than the one that closes, and may be a little behind.
const BENEFIT_OF_DOUBT: Duration = Duration::from_millis(400);
const USUAL_LEAVE: Duration = Duration::from_secs(600);
const LONGEST_LEAVE: Duration = Duration::from_secs(366 * 86400);
const MAX_REASON: usize = 256;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Table {
    members: BTreeMap<MinionId, Member>,
    /// Since they were last taken, each with the status that it had before.
    #[serde(skip)]
    changes: Vec<(MemberStatus, Presence)>,
    /// Time alone can change no member.
    #[serde(skip)]
    is_at_rest: bool,
}

#[derive(Clone, Default, Serialize, Deserialize)]
struct Member {
    status: Presence,
    since: Option<Timestamp>,
    leave: Option<Leave>,
    tags: BTreeMap<String, String>,
    /// What its own clock said when it last came back.
    returned: i64,
    #[serde(skip)]
    link: Link,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Leave {
    taken: Timestamp,
    pub(crate) reason: Option<String>,
    /// `None` is for good.
    pub(crate) expected_back: Option<Timestamp>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Link {
    Up,
    Closed(Timestamp),
    Down,
    /// The master has started, and has yet to hear from it.
    #[default]
    Awaited,
}

impl Leave {
    pub(crate) fn new(notice: Notice, now: Timestamp) -> Self {
        let length = notice
            .seconds
            .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
            .unwrap_or(USUAL_LEAVE);
        Self {
            taken: now,
            reason: notice
                .reason
                .filter(|reason| !reason.is_empty())
                .map(|reason| reason.chars().take(MAX_REASON).collect()),
            expected_back: (!notice.permanent).then(|| now + length.min(LONGEST_LEAVE)),
        }
    }
}

impl Table {
    /// A connection that was `opened` before a leave is no return from it.
    pub(crate) fn connected(
        &mut self,
        id: &MinionId,
        opened: Timestamp,
        clock: i64,
        now: Timestamp,
    ) {
        self.change(id, now, |member| {
            // It was the master that went away.
            let never_left = member.link == Link::Awaited && member.status == Presence::Leaving;
            member.leave.take_if(|leave| leave.taken <= opened && !never_left);
            (member.link, member.returned) = (Link::Up, clock);
        });
    }

    pub(crate) fn disconnected(&mut self, id: &MinionId, now: Timestamp) {
        self.change(id, now, |member| member.link = Link::Closed(now));
    }

    pub(crate) fn leave(&mut self, id: &MinionId, notice: Notice, now: Timestamp) {
        self.change(id, now, |member| member.leave = Some(Leave::new(notice, now)));
    }

    /// As the minion stops, it must not replace a leave that an operator has given it.
    pub(crate) fn announce(&mut self, id: &MinionId, notice: Notice, clock: i64, now: Timestamp) {
        let member = self.members.get(id);
        let is_old = member.is_some_and(|member| clock < member.returned);

        let has_leave = member
            .and_then(|member| member.leave.as_ref())
            .is_some_and(|leave| leave.expected_back.is_none_or(|back| back > now));
        let keeps_leave = has_leave && notice.seconds.is_none() && !notice.permanent;
        if !is_old && !keeps_leave {
            self.leave(id, notice, now);
        }
    }

    pub(crate) fn cancel_leave(&mut self, id: &MinionId, now: Timestamp) {
        self.change(id, now, |member| member.leave = None);
    }

    pub(crate) fn set_tags(
        &mut self,
        id: &MinionId,
        tags: BTreeMap<String, String>,
        now: Timestamp,
    ) {
        self.change(id, now, |member| member.tags = tags);
    }

    pub(crate) fn retain(&mut self, is_kept: impl Fn(&MinionId) -> bool) {
        self.members.retain(|id, _| is_kept(id));
    }

    pub(crate) fn remove(&mut self, id: &MinionId) {
        self.members.remove(id);
    }

    /// `is_patient` while minions may still be on their way back after the master's start.
    pub(crate) fn advance(&mut self, now: Timestamp, is_patient: bool) {
        if std::mem::replace(&mut self.is_at_rest, true) {
            return;
        }
        for (id, member) in &mut self.members {
            let has_deadline = member
                .leave
                .as_ref()
                .is_some_and(|leave| leave.expected_back.is_some_and(|back| now < back));
            self.is_at_rest &= !has_deadline && matches!(member.link, Link::Up | Link::Down);
            match member.link {
                Link::Awaited if !is_patient => member.link = Link::Down,
                Link::Closed(at) if now >= at + BENEFIT_OF_DOUBT => member.link = Link::Down,
                _ if member.leave.is_none() => continue,
                _ => {}
            }
            self.changes.extend(member.settle(now).map(|before| (member.describe(id), before)));
        }
    }

    /// These are not stored, and outlive only an upgrade.
    pub(super) fn links(&self) -> Vec<Link> {
        self.members.values().map(|member| member.link).collect()
    }

    pub(super) fn with_links(mut self, links: Vec<Link>) -> Self {
        self.members.values_mut().zip(links).for_each(|(member, link)| member.link = link);
        self
    }

    pub(crate) fn take_changes(&mut self) -> Vec<(MemberStatus, Presence)> {
        std::mem::take(&mut self.changes)
    }

    pub(crate) fn describe(&self, id: &MinionId) -> MemberStatus {
        self.members
            .get(id)
            .map_or_else(|| Member::default().describe(id), |member| member.describe(id))
    }

    /// Alive, and known to be so.
    pub(crate) fn is_up(&self, id: &MinionId) -> bool {
        self.members
            .get(id)
            .is_some_and(|member| member.status == Presence::Alive && member.link == Link::Up)
    }

    pub(crate) fn present(&self) -> impl Iterator<Item = &MinionId> {
        self.members.iter().filter(|(_, member)| member.status.is_present()).map(|(id, _)| id)
    }

    fn change(&mut self, id: &MinionId, now: Timestamp, change: impl FnOnce(&mut Member)) {
        let member = self
            .members
            .entry(id.clone())
            .or_insert_with(|| Member { link: Link::Down, ..Member::default() });
        change(member);
        self.is_at_rest = false;
        self.changes.extend(member.settle(now).map(|before| (member.describe(id), before)));
    }
}

impl Member {
    /// Gives the status that it had, if it now has another.
    fn settle(&mut self, now: Timestamp) -> Option<Presence> {
        let is_present = match self.link {
            Link::Up => true,
            Link::Closed(_) => self.status == Presence::Alive && self.leave.is_none(),
            Link::Down => false,
            Link::Awaited => self.status.is_present(),
        };
        let is_due = self
            .leave
            .as_ref()
            .and_then(|leave| leave.expected_back)
            .is_some_and(|back| now >= back);
        let is_overdue = is_due && (self.link != Link::Awaited || self.status == Presence::Failed);
        // It never went.
        self.leave.take_if(|_| is_overdue && is_present);
        let status = match &self.leave {
            None if is_present => Presence::Alive,
            Some(_) if is_present => Presence::Leaving,
            None if self.status == Presence::None => Presence::None,
            Some(Leave { expected_back: None, .. }) => Presence::Left,
            Some(_) if !is_overdue => Presence::Offline,
            _ => Presence::Failed,
        };
        (status != self.status).then(|| {
            self.since = Some(now);
            std::mem::replace(&mut self.status, status)
        })
    }

    fn describe(&self, id: &MinionId) -> MemberStatus {
        MemberStatus {
            id: id.clone(),
            status: self.status,
            since: self.since,
            reason: self.leave.as_ref().and_then(|leave| leave.reason.clone()),
            expected_back: self.leave.as_ref().and_then(|leave| leave.expected_back),
            connected: self.link == Link::Up,
            tags: self.tags.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each step is a second after the one before.
    fn statuses(steps: &str) -> String {
        let (mut table, id, mut seen) =
            (Table::default(), MinionId::parse("web").unwrap(), Vec::new());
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
                    "restart" => table = serde_json::from_value(serde_json::json!(table)).unwrap(),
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
