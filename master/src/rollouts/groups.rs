//! Looks up the tag or grain by which a rollout is spread, for the members that are owed a turn.

use saltern_common::{MinionId, Value, map};
use saltern_config::strategy::Spread;

use super::Rollouts;
use crate::shared::CommandError;
use crate::sys::turns::SLICE;

impl Rollouts {
    /// After a failure the turns wait, and the next call tries again.
    pub(super) async fn find_groups(&self) -> Result<(), CommandError> {
        let names = self.state.borrow().open_names();
        for name in names {
            let spread = self.with_rollout(&name, |rollout, conditions| {
                rollout.set_spread(conditions.strategy.spread_by.as_ref());
                conditions.strategy.spread_by.clone()
            });
            if let Some(spread) = spread.flatten() {
                while self.group_a_slice(&name, &spread).await? {}
            }
        }
        Ok(())
    }

    /// Returns whether there was any member to look up.
    async fn group_a_slice(&self, name: &str, spread: &Spread) -> Result<bool, CommandError> {
        self.caught_up().await;
        let ids = self.with_rollout(name, |rollout, _| rollout.ungrouped(SLICE));
        let Some(ids) = ids.filter(|ids| !ids.is_empty()) else { return Ok(false) };
        let groups = self.groups_of(&ids, spread).await?;
        self.with_rollout(name, |rollout, _| {
            let mut groups = groups.into_iter();
            for id in &ids {
                rollout.set_group(id, groups.next().flatten());
            }
        });
        tokio::task::yield_now().await;
        Ok(true)
    }

    async fn groups_of(
        &self,
        ids: &[MinionId],
        spread: &Spread,
    ) -> Result<Vec<Option<String>>, CommandError> {
        match spread {
            Spread::Tag(name) => {
                Ok(ids.iter().map(|id| self.members.describe(id).tags.remove(name)).collect())
            }
            Spread::Grain(name) => {
                let request =
                    map! { "cmd" => "grain", "name" => name, "minions" => Value::from_iter(ids) };
                let answer = self.workers.ask(&request).await?;
                let values = answer.field("values").as_list().unwrap_or_default();
                Ok(values.iter().map(|value| value.as_str().map(String::from)).collect())
            }
        }
    }
}
