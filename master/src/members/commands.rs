//! What an operator asks of the members.

use std::collections::BTreeMap;

use saltern_common::ipc::Notice;
use saltern_common::{MinionId, Value};
use saltern_protocol::{LeaveVerdict, MemberStatus, Presence, Selection};

use super::Members;
use crate::shared::CommandError;
use crate::sys::turns::SLICE;

const MAX_TAGS: usize = 64;
const MAX_TAG_BYTES: usize = 256;

type Result<T> = std::result::Result<T, CommandError>;

pub(crate) enum LeaveRequest {
    /// Only ask whether the member could leave.
    Check,
    /// Take the leave, if the member's nodegroups can spare it.
    IfAllowed(Notice),
    Forced(Notice),
}

impl Members {
    /// Brings the nodegroups of `saltern.availability` up to date with their present members.
    pub(crate) async fn update_groups(&self) -> Result<()> {
        let _lock = self.groups_lock.lock().await;
        let rules = self.live.running().config().saltern.availability.0.clone();
        let known = |name: &str| self.availability.borrow().members_of(name);
        let targets = rules.iter().map(|(name, _)| ("nodegroup", name.into(), known(name)));
        let updates = self.workers.follow(targets).await?;

        let mut groups = Vec::new();
        for ((name, portion), update) in rules.into_iter().zip(updates) {
            groups.push((name, portion.at_least(update.matches.ids.len()), update));
        }
        self.availability.borrow_mut().set_groups(groups);
        while self.look_at_moved() {
            tokio::task::yield_now().await;
        }
        Ok(())
    }

    pub(crate) async fn list(&self, selection: &Selection) -> Result<Vec<MemberStatus>> {
        let ids = self.workers.select(&selection.kind, (&selection.target).into()).await?;
        let mut members = Vec::new();
        for slice in ids.chunks(SLICE) {
            members.extend(slice.iter().map(|id| self.describe(id)));
            tokio::task::yield_now().await;
        }
        Ok(members)
    }

    /// Nothing else runs between the verdict and the start of the leave, so two leaves cannot break
    /// one budget.
    pub(crate) async fn ask_leave(&self, id: &str, request: LeaveRequest) -> Result<LeaveVerdict> {
        let id = self.accepted(id).await?;
        self.update_groups().await?;

        // A member that is down can always be spared. Just after the master's start, it may well be
        // up though it has not connected yet, and so may one whose master is cut off from this one.
        let is_alive = match self.status(&id) {
            Presence::Failed => self.jobs.locations.borrow().is_out_of_sight(&id),
            status => status == Presence::Alive,
        };
        let objection = self.availability.borrow().objection(&id);
        let objection = objection.filter(|_| is_alive);
        let allowed = objection.is_none() || matches!(request, LeaveRequest::Forced(_));
        if allowed && let LeaveRequest::IfAllowed(notice) | LeaveRequest::Forced(notice) = request {
            self.change_and_store(&id, |table, now| table.leave(&id, notice, now)).await?;
        }

        let is_in_a_group = self.availability.borrow().is_in_a_group(&id);
        let reason = match objection {
            Some(objection) => objection,
            None if is_in_a_group => "each of its nodegroups keeps enough members alive".into(),
            None => "it is in no nodegroup of `saltern.availability`".into(),
        };
        Ok(LeaveVerdict { allowed, reason, member: self.describe(&id) })
    }

    pub(crate) async fn cancel_leave(&self, id: &str) -> Result<MemberStatus> {
        let id = self.accepted(id).await?;
        self.change_and_store(&id, |table, now| table.cancel_leave(&id, now)).await?;
        Ok(self.describe(&id))
    }

    /// An empty value removes its tag.
    pub(crate) async fn tag(
        &self,
        id: &str,
        changes: BTreeMap<String, String>,
    ) -> Result<MemberStatus> {
        let id = self.accepted(id).await?;
        let mut tags = self.describe(&id).tags;
        change_tags(&mut tags, changes)?;
        self.change_and_store(&id, |table, now| table.set_tags(&id, tags, now)).await?;
        Ok(self.describe(&id))
    }

    async fn accepted(&self, id: &str) -> Result<MinionId> {
        let found = self.workers.select("list", Value::from_iter([id])).await?.pop();
        found.ok_or_else(|| CommandError::NotFound(format!("no accepted minion has the id {id}")))
    }
}

/// An empty value removes its tag. After an error, `tags` must not be kept.
pub(crate) fn change_tags(
    tags: &mut BTreeMap<String, String>,
    changes: BTreeMap<String, String>,
) -> Result<()> {
    tags.extend(changes);
    tags.retain(|_, value| !value.is_empty());

    let is_valid = |(name, value): (&String, &String)| {
        !name.is_empty() && name.len() + value.len() <= MAX_TAG_BYTES
    };
    if tags.len() > MAX_TAGS || !tags.iter().all(is_valid) {
        return Err(CommandError::Invalid(format!(
            "a member may have {MAX_TAGS} tags, each with a name and up to \
                {MAX_TAG_BYTES} bytes"
        )));
    }
    Ok(())
}
