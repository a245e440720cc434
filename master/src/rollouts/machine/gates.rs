//! What a strategy adds to a rollout: promotion, tolerated failures, the window and the groups.

use saltern_common::MinionId;
use saltern_config::strategy::Spread;

use super::backlog::Sweep;
use super::conditions::Conditions;
use super::events::RolloutStep;
use super::index::{Count, List};
use super::progress::{Group, Phase};
use super::rollout::Rollout;

impl Rollout {
    /// Whether the canaries are healthy, and the others wait for an operator's word.
    pub(crate) fn awaits_promotion(&self, conditions: &Conditions<'_>) -> bool {
        !conditions.strategy.auto_promote
            && !self.is_promoted
            && !self.is_aborted()
            && self.successes >= conditions.policy.canary
            && self.has_any(Count::WithTurnLeft)
    }

    pub(crate) fn promote(&mut self) {
        self.is_promoted = true;
        self.record(RolloutStep::Promoted, "by an operator");
    }

    /// Says once that the rollout has begun to wait for its promotion.
    pub(super) fn announce_promotable(&mut self, conditions: &Conditions<'_>) {
        let is_promotable = self.awaits_promotion(conditions);
        if is_promotable && !self.was_promotable {
            self.record(RolloutStep::Promotable, "the canaries are healthy");
        }
        self.was_promotable = is_promotable;
    }

    /// A job leaves out no member for being away while none could have its turn anyway.
    pub(crate) fn waits_for_window(&self, conditions: &Conditions<'_>) -> bool {
        let window = conditions.strategy.window.as_ref();
        let is_closed = window.is_some_and(|window| window.closed_until(conditions.now).is_some());
        is_closed && !self.is_aborted() && self.has_any(Count::Owed)
    }

    /// Says why no turn may begin just now, if the strategy forbids it.
    pub(crate) fn closed_gate(&self, conditions: &Conditions<'_>) -> Option<String> {
        let strategy = conditions.strategy;
        if self.awaits_promotion(conditions) {
            return Some("the canaries are healthy; `rollout promote` lets the rest go".into());
        }
        let window = strategy.window.as_ref();
        if let Some(opens) = window.and_then(|window| window.closed_until(conditions.now)) {
            return Some(format!("it waits for its window, which opens at {opens:.0}"));
        }
        let spread = strategy.spread_by.as_ref()?;
        let is_unsorted = self.spread.as_ref() != Some(spread) || !self.ungrouped(1).is_empty();
        is_unsorted.then(|| format!("it is looking up {spread}"))
    }

    /// Lets the rollout go on past as many failures as `max_failures` allows. A canary that fails
    /// always stops it.
    pub(super) fn tolerate_failures(&mut self, conditions: &Conditions<'_>) {
        let allowed = conditions.strategy.max_failures.at_most(self.members.len());
        if allowed == 0 || !self.has_blocker() || self.successes < conditions.policy.canary {
            return;
        }
        let room = allowed.saturating_sub(self.tolerated_failures());
        let has_failed =
            |id: &&MinionId| self.members.get(id).is_some_and(|it| it.phase == Phase::Failed);
        let failed = self.members.ids(List::Blocker).filter(has_failed).take(room);
        for id in Vec::from_iter(failed.cloned()) {
            self.members.edit(&id, |member| member.is_tolerated = true);
        }
    }

    pub(crate) fn tolerated_failures(&self) -> usize {
        self.members.ids(List::Tolerated).count()
    }

    /// Has every member's group looked up again, if it now goes by something else.
    pub(crate) fn set_spread(&mut self, spread: Option<&Spread>) {
        if self.spread.as_ref() != spread {
            self.spread = spread.cloned();
            self.backlog.sweep(Sweep::Observe);
        }
    }

    /// Returns up to `limit` of the members whose groups are needed, and not known.
    pub(crate) fn ungrouped(&self, limit: usize) -> Vec<MinionId> {
        self.members.ids(List::Ungrouped).take(limit).cloned().collect()
    }

    pub(crate) fn set_group(&mut self, id: &MinionId, name: Option<String>) {
        self.members.edit(id, |member| member.group = name.map_or(Group::None, Group::Named));
    }

    /// Whether the member may have its turn beside those that are having theirs. One that has no
    /// group could be in any, so it goes alone.
    pub(super) fn fits_with_open_turns(&self, id: &MinionId) -> bool {
        let group_of = |id| self.members.get(id).map(|member| &member.group);
        let own = group_of(id).filter(|group| matches!(group, Group::Named(_)));
        let open = self.members.ids(List::Turn).next();
        self.spread.is_none() || open.is_none_or(|other| own == group_of(other))
    }
}
