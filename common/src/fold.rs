//! Groups the minions whose results are the same, and the states that failed for the same cause.

use std::cmp::Reverse;
use std::hash::{DefaultHasher, Hash, Hasher};

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Serialize;

use crate::returns::{State, StateCounts, states};
use crate::text::shortened;
use crate::{Value, python};

const MAX_CHARS: usize = 120;
/// A minion is listed under this many of its failures.
const MAX_CAUSES: usize = 20;
/// Salt gives this as the cause of each state that depends on a failed one.
const CONSEQUENCE: &str = "One or more requisite failed";

#[derive(Default)]
pub struct Fold {
    pub results: Groups,
    /// A minion is in one of these for each of its failures.
    pub failures: Groups,
}

#[derive(Default)]
pub struct Groups(IndexMap<u64, Group>);

#[derive(Clone)]
pub struct Group {
    pub label: String,
    pub outcome: GroupOutcome,
    pub minions: Vec<String>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum GroupOutcome {
    Failed,
    Changed,
    Succeeded,
}

impl Fold {
    /// Returns whether no minion before has had this result.
    pub fn add(&mut self, id: &str, succeeded: bool, result: &Value) -> bool {
        let Some(states) = states(result) else {
            let (groups, outcome) = if succeeded {
                (&mut self.results, GroupOutcome::Succeeded)
            } else {
                (&mut self.failures, GroupOutcome::Failed)
            };
            return groups.add(python::repr(result), id, outcome, || gist(result));
        };
        self.add_failures(id, &states);

        let eventful = states.iter().filter(|state| !state.is_clean());
        let essence: Vec<_> = eventful.map(essence_of).collect();
        let (outcome, count, fate) = match StateCounts::of(&states) {
            StateCounts { failed: count @ 1.., .. } => (GroupOutcome::Failed, count, "failed"),
            StateCounts { pending: count @ 1.., .. } => {
                (GroupOutcome::Changed, count, "would change")
            }
            StateCounts { changed: count @ 1.., .. } => (GroupOutcome::Changed, count, "changed"),
            _ => (GroupOutcome::Succeeded, 0, ""),
        };
        self.results.add(essence, id, outcome, || match count {
            0 => "no changes".into(),
            1 => format!("1 state {fate}"),
            _ => format!("{count} states {fate}"),
        })
    }

    fn add_failures(&mut self, id: &str, states: &[State<'_>]) {
        let failed: Vec<_> = states.iter().filter(|state| state.has_failed()).collect();
        let is_cause = |state: &&State<'_>| !state.comment().starts_with(CONSEQUENCE);
        let has_cause = failed.iter().any(is_cause);
        let causes = failed.into_iter().filter(|state| is_cause(state) || !has_cause);
        for state in causes.take(MAX_CAUSES) {
            let cause = cause_of(state);
            let name = || shortened(&format!("{} {}", state.function, state.id), MAX_CHARS);
            let label = || format!("{}: {cause}", name());
            // A cause often names the minion.
            let key = (state.id, &state.function, cause.replace(id, ""));
            self.failures.add(key, id, GroupOutcome::Failed, label);
        }
    }
}

/// The comment of a command's state says only that it was run.
fn cause_of(state: &State<'_>) -> String {
    let changes = state.changes();
    let Some(status) = changes.field("retcode").as_int::<i64>() else {
        return gist(&state.comment().into());
    };
    match changes.field("stderr").as_str().and_then(|text| text.trim().lines().next_back()) {
        Some(words) => format!("exited with {status}: {}", shortened(words, MAX_CHARS)),
        None => format!("exited with {status}"),
    }
}

/// Returns what happened to a state, without what differs each time that it happens.
fn essence_of(state: &State<'_>) -> String {
    let mut changes = state.changes().clone();
    if let Value::Map(changes) = &mut changes {
        changes.take("pid");
    }
    let State { id, name, function, result, .. } = state;
    format!("{id} {name} {function} {result:?} {} {}", state.comment(), python::repr(&changes))
}

/// Returns the line of a result, or of its only error, that says most.
fn gist(result: &Value) -> String {
    let text = match result.as_list() {
        Some([error @ Value::Text(_)]) => python::str(error),
        _ => python::str(result),
    };
    let mut lines = text.trim().lines();
    let line =
        if text.contains("Traceback (most recent") { lines.next_back() } else { lines.next() };
    shortened(line.unwrap_or_default(), MAX_CHARS)
}

impl Groups {
    /// Returns whether the group is new.
    fn add(
        &mut self,
        key: impl Hash,
        id: &str,
        outcome: GroupOutcome,
        label: impl FnOnce() -> String,
    ) -> bool {
        let mut hasher = DefaultHasher::new();
        key.hash(&mut hasher);
        let new = || Group { label: label(), outcome, minions: Vec::new() };
        let group = self.0.entry(hasher.finish()).or_insert_with(new);
        group.minions.push(id.into());
        group.minions.len() == 1
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns the groups, the largest first.
    pub fn sorted(&self) -> Vec<&Group> {
        let mut groups = Vec::from_iter(self.0.values());
        groups.sort_by_key(|group| Reverse(group.minions.len()));
        groups
    }

    /// Joins the groups that read the same, though their details differ.
    pub fn by_label(&self) -> Self {
        let mut joined = Self::default();
        for Group { label, outcome, minions } in self.0.values() {
            for id in minions {
                joined.add(label, id, *outcome, || label.clone());
            }
        }
        joined
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::map;

    #[test]
    fn a_command_in_an_orchestration_fails_with_its_own_words() {
        let changes = map! { "retcode" => 13, "stderr" => "trying\nno permission\n" };
        let states =
            map! { "cmd_|-one_|-one_|-run" => map! { "result" => false, "changes" => changes } };
        let result = map! { "data" => map! { "master" => states }, "outputter" => "highstate" };
        let mut fold = Fold::default();
        fold.add("a", false, &result.into());
        assert_eq!(fold.failures.sorted()[0].label, "cmd.run one: exited with 13: no permission");
    }

    #[test]
    fn exceptions_are_told_apart_and_their_consequences_are_left_out() {
        let mut fold = Fold::default();
        for (id, exception) in
            [("a", "KeyError: 'x'"), ("b", "OSError: full"), ("c", "OSError: full")]
        {
            let comment = format!("Traceback (most recent call last):\n  File\n{exception}\n");
            let result = map! {
                "cmd_|-one_|-one_|-run" => map! { "result" => false, "comment" => comment },
                "cmd_|-two_|-two_|-run" => map! { "result" => false, "comment" => CONSEQUENCE },
            };
            assert_eq!(fold.add(id, false, &result.into()), id != "c");
        }
        let labels = Vec::from_iter(fold.failures.sorted().into_iter().map(|it| it.label.as_str()));
        assert_eq!(labels, ["cmd.run one: OSError: full", "cmd.run one: KeyError: 'x'"]);
    }
}
