//! What an operator asks of the members.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use saltern_common::ipc::Notice;
use saltern_common::{MinionId, Value, map};

use super::Members;
use super::availability::{self, Group};
use crate::control::protocol::{MemberList, MemberStatus, Presence, Selection, Verdict};
use crate::hub;

const MAX_TAGS: usize = 64;
const MAX_TAG_BYTES: usize = 256;

impl Members {
    /// The accepted minions of each target, sorted.
    pub(crate) async fn select(
        &self,
        targets: impl IntoIterator<Item = (&str, Value)>,
    ) -> Result<Vec<Vec<MinionId>>> {
        let targets: Vec<Value> = targets
            .into_iter()
            .map(|(kind, target)| map! { "kind" => kind, "target" => target }.into())
            .collect();
        if targets.is_empty() {
            return Ok(Vec::new());
        }
        let answer =
            hub::ask_worker(&self.shared, &map! { "cmd" => "select", "targets" => targets })
                .await?;
        let ids = |ids: &Value| {
            ids.as_list()
                .unwrap_or_default()
                .iter()
                .filter_map(|id| MinionId::parse(id.as_str()?).ok())
                .collect()
        };
        Ok(answer.field("minions").as_list().unwrap_or_default().iter().map(ids).collect())
    }

    pub(crate) async fn groups(&self) -> Result<Vec<Group>> {
        let rules = self.shared.running().config().saltern.availability.0.clone();
        let selected =
            self.select(rules.iter().map(|(name, _)| ("nodegroup", name.into()))).await?;
        let groups = rules.into_iter().zip(selected);
        Ok(groups
            .map(|((name, portion), members)| Group {
                name,
                min_alive: portion.at_least(members.len()),
                members,
            })
            .collect())
    }

    pub(crate) async fn list(
        &self,
        selection: &Selection,
        statuses: &[Presence],
    ) -> Result<MemberList> {
        let ids =
            self.select([(selection.kind.as_str(), (&selection.target).into())]).await?.concat();
        let all = ids.iter().map(|id| self.describe(id));
        Ok(MemberList {
            members: all
                .filter(|member| statuses.is_empty() || statuses.contains(&member.status))
                .collect(),
        })
    }

    /// With a `notice`, it also takes the leave if it may. Nothing else runs between the check and that.
    pub(crate) async fn ask_leave(
        &self,
        id: &str,
        notice: Option<Notice>,
        force: bool,
    ) -> Result<Verdict> {
        let (id, groups) = (self.accepted(id).await?, self.groups().await?);
        let is_up = |other: &MinionId| {
            // Just after the master's start it may well be up, though we cannot yet count on that.
            let is_up = if *other == id {
                self.describe(other).status == Presence::Alive
            } else {
                self.is_up(other)
            };
            is_up && (*other == id || !self.in_rollout.borrow().contains(other))
        };
        let objection = availability::objection(&groups, &id, is_up);
        let allowed = force || objection.is_none();
        if let Some(notice) = notice.filter(|_| allowed) {
            self.update(|table, now| table.leave(&id, notice, now));
            self.save().await.context("the leave holds, but is not stored")?;
        }
        let reason = objection.unwrap_or_else(|| {
            match groups.iter().any(|group| group.members.contains(&id)) {
                true => "each of its nodegroups keeps enough members alive".into(),
                false => "it is in no nodegroup of `saltern.availability`".into(),
            }
        });
        Ok(Verdict { allowed, reason, member: self.describe(&id) })
    }

    pub(crate) async fn cancel_leave(&self, id: &str) -> Result<MemberStatus> {
        let id = self.accepted(id).await?;
        self.update(|table, now| table.cancel_leave(&id, now));
        self.save().await.map(|()| self.describe(&id))
    }

    /// An empty value removes its tag.
    pub(crate) async fn tag(
        &self,
        id: &str,
        changes: BTreeMap<String, String>,
    ) -> Result<MemberStatus> {
        let id = self.accepted(id).await?;
        let mut tags = self.describe(&id).tags;
        tags.extend(changes);
        tags.retain(|_, value| !value.is_empty());
        ensure!(
            tags.len() <= MAX_TAGS
                && tags
                    .iter()
                    .all(|(name, value)| !name.is_empty()
                        && name.len() + value.len() <= MAX_TAG_BYTES),
            "a member may have {MAX_TAGS} tags, each with a name and up to {MAX_TAG_BYTES} bytes"
        );
        self.update(|table, now| table.set_tags(&id, tags, now));
        self.save().await.map(|()| self.describe(&id))
    }

    async fn accepted(&self, id: &str) -> Result<MinionId> {
        let found = self.select([("list", Value::from_iter([id]))]).await?.concat().pop();
        found.with_context(|| format!("no accepted minion has the id {id}"))
    }
}
