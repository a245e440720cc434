//! Tells the sender of a job which of its minions were not sent it, and why.

use saltern_common::ipc::Publication;
use saltern_common::{Map, MinionId, map};
use saltern_protocol::{MemberStatus, Presence};

use super::Members;
use crate::jobs::Published;

#[derive(Default)]
pub(crate) struct Unsent {
    /// Each minion, with its status and the reason for its leave.
    minions: Vec<(MinionId, Presence, Option<String>)>,
    is_queued: bool,
    /// Why the job could not be queued after all, and the minions that this concerns, sorted.
    pub(super) withdrawn: Option<(String, Vec<MinionId>)>,
}

impl Members {
    /// The result is empty unless the job's sender wants a report.
    pub(crate) fn unsent(&self, publication: &Publication, published: Published) -> Unsent {
        let is_queued = published == Published::SentAndQueued;
        let mut unsent = Unsent { is_queued, ..Unsent::default() };
        if !publication.wants_report {
            return unsent;
        }
        for id in publication.expected.iter().filter(|id| !self.jobs.is_connected(id)) {
            let MemberStatus { id, status, since, reason, .. } = self.describe(id);
            let may_have_it = status.is_present() || self.jobs.may_be_back(&id, since);
            if is_queued || !may_have_it {
                unsent.minions.push((id, status, reason));
            }
        }
        unsent
    }
}

impl Unsent {
    pub(crate) fn len(&self) -> usize {
        self.minions.len()
    }

    /// Returns the report as it stands in a reply.
    pub(crate) fn into_map(self) -> Map {
        let mut unsent = Map::new();
        for (id, status, reason) in self.minions {
            let mut report =
                map! { "status" => status.name(), "reason" => reason, "queued" => self.is_queued };
            if let Some((cause, ids)) = &self.withdrawn
                && ids.binary_search(&id).is_ok()
            {
                report.extend(map! { "queued" => false, "error" => cause });
            }
            unsent.set(&id, report);
        }
        unsent
    }
}
