//! Turns the [`Table`] into the structs that are stored or handed over, and back.

use std::collections::BTreeMap;

use jiff::Timestamp;
use saltern_common::MinionId;
use saltern_common::ipc::Notice;
use saltern_protocol::Presence;

use super::{Entry, Leave, LinkState, Table};
use crate::format::v1::members as wire;

impl Table {
    pub(in crate::members) fn pack(&self) -> BTreeMap<MinionId, wire::Member> {
        self.members.iter().map(|(id, entry)| (id.clone(), entry.pack())).collect()
    }

    pub(in crate::members) fn pack_one(&self, id: &MinionId) -> Option<wire::Member> {
        self.members.get(id).map(Entry::pack)
    }

    /// Takes what the leader of a cluster has recorded. Whether the member is connected, this
    /// master knows by itself, unless it has never heard of the member.
    pub(in crate::members) fn adopt(
        &mut self,
        id: &MinionId,
        member: wire::Member,
        now: Timestamp,
    ) {
        let recorded = Entry::unpack(member, LinkState::Awaited);
        let is_unknown = self.status(id) == Presence::None;
        if is_unknown && recorded.status != Presence::None {
            self.awaited.push(id.clone());
        }
        self.change(id, now, |entry| {
            entry.leave = recorded.leave;
            entry.tags = recorded.tags;
            entry.returned_at = entry.returned_at.max(recorded.returned_at);
            if is_unknown && recorded.status != Presence::None {
                entry.status = recorded.status;
                entry.link = recorded.link;
            }
        });
        if let Some(entry) =
            self.members.get_mut(id).filter(|entry| entry.status == recorded.status)
        {
            entry.since = recorded.since;
        }
    }

    /// The states of the connections are not stored, because they outlive only an upgrade.
    pub(in crate::members) fn pack_links(&self) -> Vec<wire::Link> {
        let pack = |entry: &Entry| match entry.link {
            LinkState::Up => wire::Link::Up,
            LinkState::Closed(at) => wire::Link::Closed(at),
            LinkState::Down => wire::Link::Down,
            LinkState::Awaited => wire::Link::Awaited,
        };
        self.members.values().map(pack).collect()
    }

    /// After a restart there are no `links`, and every member is awaited.
    pub(in crate::members) fn unpack(
        members: BTreeMap<MinionId, wire::Member>,
        links: Vec<wire::Link>,
    ) -> Self {
        let mut table = Self::default();
        let mut links = links.into_iter();
        for (id, member) in members {
            let link = match links.next() {
                Some(wire::Link::Up) => LinkState::Up,
                Some(wire::Link::Closed(at)) => LinkState::Closed(at),
                Some(wire::Link::Down) => LinkState::Down,
                Some(wire::Link::Awaited) | None => LinkState::Awaited,
            };
            let mut entry = Entry::unpack(member, link);
            entry.timer = entry.next_change(Timestamp::MIN);
            table.timers.extend(entry.timer.map(|time| (time, id.clone())));
            if link == LinkState::Awaited {
                table.awaited.push(id.clone());
            }
            table.members.insert(id, entry);
        }
        table
    }
}

impl Entry {
    fn pack(&self) -> wire::Member {
        wire::Member {
            status: self.status,
            since: self.since,
            leave: self.leave.clone().map(pack_leave),
            tags: self.tags.clone(),
            returned: self.returned_at,
        }
    }

    fn unpack(member: wire::Member, link: LinkState) -> Self {
        let unpack_leave =
            |wire::Leave { taken, reason, expected_back }| Leave { taken, reason, expected_back };
        Self {
            status: member.status,
            since: member.since,
            leave: member.leave.map(unpack_leave),
            tags: member.tags,
            returned_at: member.returned,
            link,
            timer: None,
        }
    }
}

/// Returns the leave that a notice announces, as it is stored.
pub(crate) fn new_leave(notice: Notice, now: Timestamp) -> wire::Leave {
    pack_leave(Leave::new(notice, now))
}

fn pack_leave(Leave { taken, reason, expected_back }: Leave) -> wire::Leave {
    wire::Leave { taken, reason, expected_back }
}
